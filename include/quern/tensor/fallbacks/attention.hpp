// Attention composed of primitives. It holds the whole score matrix, so a backend overrides it for long sequences.
#pragma once

#include <limits>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern {
namespace detail {

/// The position that each row of a ring holds when `lengths` tokens have been written; negative if it holds none.
template <Backend B>
Tensor<B> ring_positions(const Op<B>& op, const Tensor<B>& rows, const Tensor<B>& lengths, Index capacity) {
  return (lengths - 1) - op.remainder((lengths - 1) - rows, capacity);
}

/// The operands of an Attention as [batch, kv_heads, group, rows, size], with padding zeroed, and its masked scores.
template <Backend B>
class AttentionScores {
 public:
  AttentionScores(const Op<B>& op, const kernel::Attention& work)
      : op_(op), shape_(work.queries.shape), kv_heads_(work.keys.shape[2]), wide_(accumulator_of(work.queries.dtype)) {
    const kernel::AttentionMask& mask = work.mask;
    const Index rows = shape_[1];
    const Index capacity = work.keys.shape[1];
    const Shape per_sequence{shape_[0], 1, 1, 1, 1};
    const Tensor<B> lengths = mask.lengths ? op.reshape(tensor_of(op, mask.lengths), per_sequence)
                                           : op.full(per_sequence, static_cast<double>(rows), DType::i32);
    Tensor<B> query_at = op.iota({1, 1, 1, rows, 1}, 3);
    if (mask.cached) query_at = query_at + (lengths - rows);
    const Tensor<B> key_at = ring_positions(op, op.iota({1, 1, 1, 1, capacity}, 4), lengths, capacity);
    const Tensor<B> real_keys = op.greater_equal(key_at, 0);
    real_queries = op.logical_and(op.greater_equal(query_at, 0), op.less(query_at, lengths));

    const Tensor<B> distance = query_at - key_at;
    Tensor<B> visible = op.logical_and(op.logical_and(real_queries, real_keys), op.greater_equal(distance, 0));
    if (mask.window > 0) visible = op.logical_and(visible, op.less(distance, mask.window));
    if (mask.positions) {
      const Tensor<B> reach = op.maximum(op.reshape(tensor_of(op, mask.positions), per_sequence.with(3, rows)), 0);
      visible = op.logical_and(visible, op.less_equal(distance, reach));
    }

    queries = like_queries(work.queries);
    keys = op.select(op.transpose(real_keys), by_head(rings_in_use(work.keys, mask.slots)), 0);
    values = op.select(op.transpose(real_keys), by_head(rings_in_use(work.values, mask.slots)), 0);
    scores = op.select(visible, op.matmul(queries, keys, {.transpose_b = true}) * work.scale,
                       -std::numeric_limits<double>::infinity());
  }

  Tensor<B> like_queries(const Array& array) const {
    return op_.select(real_queries, by_head(tensor_of(op_, array)), 0);
  }

  void store_by_token(const Array& out, const Tensor<B>& result) const {
    store(op_, out, op_.transpose(result, {0, 3, 1, 2, 4}));
  }

  Tensor<B> real_queries, queries, keys, values, scores;

 private:
  Tensor<B> rings_in_use(const Array& rings, const Array& slots) const {
    if (!slots) return tensor_of(op_, rings);
    return op_.take_along_axis(tensor_of(op_, rings), op_.reshape(tensor_of(op_, slots), {shape_[0], 1, 1, 1}), 0);
  }

  Tensor<B> by_head(const Tensor<B>& x) const {
    const Shape& shape = x.shape();
    const Shape grouped{shape[0], shape[1], kv_heads_, shape[2] / kv_heads_, shape[3]};
    return op_.cast(op_.transpose(op_.reshape(x, grouped), {0, 2, 3, 1, 4}), wide_);
  }

  Op<B> op_;
  Shape shape_;
  Index kv_heads_;
  DType wide_;
};

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const Attention& work) {
  if (work.queries.size() == 0) return;
  const detail::AttentionScores<B> parts(op, work);
  const Tensor<B> sums = op.select(parts.real_queries, detail::log_sum_exp(op, parts.scores), 0);
  parts.store_by_token(work.out, op.matmul(op.exp(parts.scores - sums), parts.values));
  if (work.log_sum_exp) detail::store(op, work.log_sum_exp, sums);
}

template <Backend B>
void fallback(const Op<B>& op, const AttentionBackward& work) {
  if (work.key_gradient.size() == 0) return;
  const detail::AttentionScores<B> parts(op, work.forward);
  const Tensor<B> sums = op.reshape(detail::tensor_of(op, work.forward.log_sum_exp), parts.scores.shape().with(4, 1));
  const Tensor<B> weights = op.exp(parts.scores - sums);
  const Tensor<B> gradient = parts.like_queries(work.gradient);
  const Tensor<B> pull = op.matmul(gradient, parts.values, {.transpose_b = true});
  const Tensor<B> score_gradient = weights * (pull - op.sum(weights * pull, detail::along_rows)) * work.forward.scale;
  const auto summed_over_group = [&](const Tensor<B>& left, const Tensor<B>& right) {
    return op.sum(op.matmul(left, right, {.transpose_a = true}), {.axis = 2, .keep_axis = true});
  };
  parts.store_by_token(work.query_gradient, op.matmul(score_gradient, parts.keys));
  parts.store_by_token(work.key_gradient, summed_over_group(score_gradient, parts.queries));
  parts.store_by_token(work.value_gradient, summed_over_group(weights, gradient));
}

template <Backend B>
void fallback(const Op<B>& op, const UpdateCache& work) {
  if (work.update.size() == 0) return;
  const Index capacity = work.cache.shape[1];
  const Index batch = work.update.shape[0];
  Tensor<B> lengths = op.reshape(detail::tensor_of(op, work.lengths), {batch, 1, 1, 1});
  Tensor<B> update = op.cast(detail::tensor_of(op, work.update), work.cache.dtype);
  if (work.slots) {
    // Each ring finds its sequence. One that has none counts as empty, so nothing in it is new.
    const Tensor<B> uses = op.equal(op.iota({work.cache.shape[0], 1, 1, 1}, 0), detail::tensor_of(op, work.slots));
    const Tensor<B> user = op.max(op.select(uses, op.iota({batch}, 0), -1), detail::along_rows);
    lengths = op.select(op.less(user, 0), 0, op.take_along_axis(lengths, user, 0));
    update = op.take_along_axis(update, user, 0);
  }
  const Tensor<B> held = detail::ring_positions(op, op.iota({1, capacity, 1, 1}, 1), lengths, capacity);
  const Tensor<B> source = held - (lengths - work.update.shape[1]);
  const Tensor<B> is_new = op.greater_equal(op.minimum(held, source), 0);
  detail::store(op, work.cache,
                op.select(is_new, op.take_along_axis(update, source, 1), detail::tensor_of(op, work.cache)));
}

template <Backend B>
void fallback(const Op<B>& op, const PagedAttention& work) {
  if (work.attention.out.size() == 0) return;
  Attention plain = work.attention;
  const Tensor<B> pages = op.reshape(detail::tensor_of(op, work.pages), {work.pages.size(), 1, 1, 1});
  for (Array* array : {&plain.keys, &plain.values}) {
    const Shape rings = array->shape.with(0, work.pages.shape[0]).with(1, work.pages.shape[1] * array->shape[1]);
    *array =
        op.input(PagedAttention::name, op.reshape(op.take_along_axis(detail::tensor_of(op, *array), pages, 0), rings));
  }
  op.run(plain);
}

/// Each row of the pool is a ring of one token, and each new token a sequence. Padding has a length of 0.
template <Backend B>
void fallback(const Op<B>& op, const UpdatePages& work) {
  if (work.update.size() == 0) return;
  const Index batch = work.update.shape[0], rows = work.update.shape[1], page_tokens = work.pool.shape[1];
  const Tensor<B> positions =
      op.reshape(detail::tensor_of(op, work.lengths), {batch, 1}) - rows + op.iota({1, rows}, 1);
  const Tensor<B> in_ring = op.remainder(op.maximum(positions, 0), work.pages.shape[1] * page_tokens);
  const Tensor<B> pool_rows =
      op.reshape(detail::tensor_of(op, work.pages), work.pages.shape.inserting(-1, 1)) * page_tokens +
      op.iota({1, 1, page_tokens}, 2);
  const Tensor<B> is_real = op.greater_equal(positions, 0);
  const Tensor<B> places = op.select(is_real, op.take_along_axis(op.reshape(pool_rows, {batch, -1}), in_ring, 1), -1);
  const auto by_token = [](const Array& array) {
    return Array{array.buffer, array.dtype, array.shape.with(0, array.shape[0] * array.shape[1]).with(1, 1)};
  };
  const auto list = [&](const Tensor<B>& x) { return op.input(UpdatePages::name, op.reshape(x, {batch * rows})); };
  op.run(UpdateCache{by_token(work.pool), by_token(work.update), list(op.cast(is_real, DType::i32)), list(places)});
}

}  // namespace kernel
}  // namespace quern
