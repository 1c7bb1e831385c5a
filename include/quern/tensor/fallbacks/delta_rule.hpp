// The gated delta rule, composed of primitives in its chunked form, which docs/hybrid-models.md derives. The tape gives
// its gradients, and keeps one state for each chunk.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/operators.hpp"

namespace quern {
namespace detail {

/// Tensors are [chunks, batch, heads, tokens of a chunk, size] here.
template <Backend B>
class ChunkedDeltaRule {
 public:
  ChunkedDeltaRule(const Op<B>& op, const kernel::DeltaRuleInputs& sizes)
      : op_(op),
        sizes_(sizes),
        chunk_(std::min<Index>(64, std::bit_ceil(static_cast<std::uint64_t>(sizes.length())))),
        chunks_(ceil_div(sizes.length(), chunk_)),
        row_(op.iota({chunk_, chunk_}, 0)),
        column_(op.iota({chunk_, chunk_}, 1)) {}

  /// The output, from wide operands. It advances `state` [batch, heads, key size, value size].
  Tensor<B> operator()(const Tensor<B>& qkv, const Tensor<B>& log_decays, const Tensor<B>& strengths,
                       Tensor<B>& state) const {
    const Index heads = sizes_.heads(), key_width = sizes_.key_heads * sizes_.key_size;
    const std::vector<Tensor<B>> parts = op_.split(qkv, 2, {key_width, key_width, heads * sizes_.value_size()});
    const Tensor<B> queries = unit_heads(parts[0]) / std::sqrt(sizes_.key_size), keys = unit_heads(parts[1]);
    const Tensor<B> logs = in_chunks(log_decays, heads), betas = in_chunks(strengths, heads);

    const Tensor<B> document = op_.cumsum(in_chunks(starts(), 1), 3);
    const Tensor<B> sees = op_.logical_and(op_.equal(document, op_.transpose(document)), row_ >= column_);
    // Each span is a sum of its own, since a difference of two running sums would lose its low bits.
    const Tensor<B> between = op_.select(sees, op_.exp(op_.cumsum(op_.select(row_ > column_, logs, 0), 3)), 0);
    const Tensor<B> since_start = op_.select(op_.equal(document, 0), op_.exp(op_.cumsum(logs, 3)), 0);
    const Tensor<B> overlaps = op_.matmul(keys, keys, {.transpose_b = true}) * between * betas;

    const auto solvers = each_chunk(inverse_of_unit_lower(overlaps) * op_.transpose(betas));
    const auto scores = each_chunk(op_.matmul(queries, keys, {.transpose_b = true}) * between);
    const auto decayed_queries = each_chunk(queries * since_start), decayed_keys = each_chunk(keys * since_start);
    const auto final_keys = each_chunk(keys * op_.transpose(op_.slice(between, 3, chunk_ - 1, 1)));
    const auto final_decays = each_chunk(op_.slice(since_start, 3, chunk_ - 1, 1));
    const auto values = each_chunk(in_chunks(parts[2], heads));
    std::vector<Tensor<B>> outputs;
    for (Index i = 0; i < chunks_; ++i) {
      const Tensor<B> corrections = op_.matmul(solvers[i], values[i] - op_.matmul(decayed_keys[i], state));
      outputs.push_back(op_.matmul(scores[i], corrections, {.addend = op_.matmul(decayed_queries[i], state)}));
      state = op_.matmul(final_keys[i], corrections, {.transpose_a = true, .addend = state * final_decays[i]});
    }
    const Tensor<B> by_token = op_.transpose(op_.concat(outputs, 2), {0, 2, 1, 3});
    return op_.reshape(op_.slice(by_token, 1, 0, sizes_.length()), parts[2].shape());
  }

  /// i32 [batch, length, 1]: 1 where a document starts.
  Tensor<B> starts() const {
    const Shape shape{sizes_.batch(), sizes_.length(), 1};
    if (!sizes_.positions) return op_.zeros(shape, DType::i32);
    return op_.reshape(op_.cast(tensor_of(op_, sizes_.positions) <= 0, DType::i32), shape);
  }

  Tensor<B> zero_state() const {
    return op_.zeros({sizes_.batch(), sizes_.heads(), sizes_.key_size, sizes_.value_size()}, sizes_.log_decays.dtype);
  }

 private:
  /// Tokens of zeros fill the last chunk, and change no state.
  Tensor<B> in_chunks(const Tensor<B>& rows, Index heads) const {
    const Tensor<B> padded = op_.pad(rows, 1, 0, chunks_ * chunk_ - sizes_.length());
    return op_.transpose(op_.reshape(padded, {sizes_.batch(), chunks_, chunk_, heads, rows.shape()[2] / heads}),
                         {1, 0, 3, 2, 4});
  }

  /// Queries or keys of length 1, repeated for the heads that share them.
  Tensor<B> unit_heads(const Tensor<B>& rows) const {
    const Tensor<B> x = in_chunks(rows, sizes_.key_heads);
    const Tensor<B> unit = x * op_.rsqrt(op_.sum(x * x, along_rows) + kernel::DeltaRuleInputs::eps);
    const Shape apart = x.shape().inserting(3, 1);
    return op_.reshape(op_.broadcast(op_.reshape(unit, apart), apart.with(3, sizes_.heads() / sizes_.key_heads)),
                       x.shape().with(2, sizes_.heads()));
  }

  /// The inverse of the identity plus the strict lower triangle of x. It doubles the size of the diagonal blocks that
  /// are inverted, which is stable where a series in powers of x is not.
  Tensor<B> inverse_of_unit_lower(const Tensor<B>& x) const {
    Tensor<B> inverse = op_.broadcast(op_.cast(op_.equal(row_, column_), x.dtype()), x.shape());
    for (int level = 0; Index{1} << level < chunk_; ++level) {
      const Tensor<B> joins_two_blocks = op_.equal(op_.shift_right_logical(op_.bit_xor(row_, column_), level), 1);
      const Tensor<B> corners = op_.select(op_.logical_and(joins_two_blocks, row_ > column_), x, 0);
      inverse = inverse - op_.matmul(op_.matmul(inverse, corners), inverse);
    }
    return inverse;
  }

  std::vector<Tensor<B>> each_chunk(const Tensor<B>& x) const {
    std::vector<Tensor<B>> parts = op_.split(x, 0, std::vector<Index>(chunks_, 1));
    for (Tensor<B>& part : parts) part = op_.reshape(std::move(part), x.shape().without(0));
    return parts;
  }

  Op<B> op_;
  const kernel::DeltaRuleInputs& sizes_;
  Index chunk_, chunks_;
  Tensor<B> row_, column_;
};

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const GatedDeltaRule& work) {
  if (work.out.size() == 0) return;
  const DeltaRuleInputs& inputs = work.inputs;
  const detail::ChunkedDeltaRule<B> rule(op, inputs);
  Tensor<B> state = rule.zero_state();
  const Index batch = inputs.batch(), size = state.size() / batch;
  if (work.states) {
    Tensor<B> held = op.reshape(detail::tensor_of(op, work.states), {work.states.shape[0], size});
    if (work.slots) held = op.embedding(held, detail::tensor_of(op, work.slots));
    // A slot that starts anew may hold anything.
    state = op.reshape(op.select(op.reshape(op.slice(rule.starts(), 1, 0, 1), {batch, 1}), 0, held), state.shape());
  }
  detail::store(op, work.out,
                rule(detail::widened(op, inputs.qkv), detail::tensor_of(op, inputs.log_decays),
                     detail::tensor_of(op, inputs.strengths), state));
  if (!work.states) return;
  // A slot is a ring with room for one token.
  op.run(UpdateCache{{work.states.buffer, work.states.dtype, {work.states.shape[0], 1, 1, size}},
                     op.input(work.name, op.reshape(state, {batch, 1, 1, size})),
                     op.input(work.name, op.full({batch}, 1, DType::i32)),
                     work.slots});
}

template <Backend B>
void fallback(const Op<B>& op, const GatedDeltaRuleBackward& work) {
  if (work.gradient.size() == 0) return;
  const detail::Replaced recording(op.backend().tape_state().recording, true);
  const detail::ChunkedDeltaRule<B> rule(op, work.inputs);
  const Tensor<B> qkv = detail::widened(op, work.inputs.qkv).tracked();
  const Tensor<B> log_decays = detail::tensor_of(op, work.inputs.log_decays).tracked();
  const Tensor<B> strengths = detail::tensor_of(op, work.inputs.strengths).tracked();
  Tensor<B> state = rule.zero_state();
  detail::Tape<B>::backward_within_rule(rule(qkv, log_decays, strengths, state), detail::widened(op, work.gradient));
  detail::store(op, work.qkv_gradient, qkv.gradient());
  detail::store(op, work.log_decay_gradient, log_decays.gradient());
  detail::store(op, work.strength_gradient, strengths.gradient());
}

}  // namespace kernel
}  // namespace quern
