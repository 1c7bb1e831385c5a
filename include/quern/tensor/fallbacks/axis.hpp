// Softmax, sorting and running sums, composed of primitives.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern {
namespace detail {

/// Lines [outer, extent, inner] in a total order: by rising key, and then by rising rank. A rank is the element's index
/// modulo the extent, and puts NaN beyond the infinity that stands in for it.
template <Backend B>
class SortKeys {
 public:
  SortKeys(const Op<B>& op, const kernel::ArgSort& work) : op_(op), extent_(work.x.shape[work.axis]) {
    const Shape& shape = work.x.shape;
    keys_ = op.reshape(widened(op, work.x),
                       {shape.product(0, work.axis), extent_, shape.product(work.axis + 1, shape.rank())});
    ranks_ = op.iota(keys_.shape(), 1);
    if (is_float(keys_.dtype())) {
      const Tensor<B> is_number = op.equal(keys_, keys_);
      keys_ = op.select(is_number, keys_, last_key());
      ranks_ = op.select(is_number, ranks_, ranks_ + (work.descending ? -extent_ : extent_));
    }
    if (work.descending) keys_ = is_float(keys_.dtype()) ? -keys_ : op.bit_not(keys_);
  }

  /// Takes the least element `count` times.
  Tensor<B> select_first(Index count) {
    constexpr ReduceOptions along{.axis = 1, .keep_axis = true};
    std::vector<Tensor<B>> picks;
    for (Index taken = 0; taken < count; ++taken) {
      if (taken > 0) {
        const Tensor<B> is_taken = ranks_ == picks.back();
        keys_ = op_.select(is_taken, last_key(), keys_);
        ranks_ = op_.select(is_taken, last_rank, ranks_);
      }
      picks.push_back(op_.min(op_.select(keys_ == op_.min(keys_, along), ranks_, last_rank), along));
    }
    return op_.remainder(op_.concat(picks, 1), extent_);
  }

  /// Batcher's bitonic network, whose comparisons do not depend on the data.
  Tensor<B> sort(Index count) {
    const auto padded = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(extent_)));
    keys_ = op_.pad(keys_, 1, 0, padded - extent_, last_key());
    ranks_ = op_.pad(ranks_, 1, 0, padded - extent_, last_rank);
    const Tensor<B> places = op_.iota({1, padded, 1}, 1);
    for (Index run = 2; run <= padded; run *= 2) {
      for (Index gap = run / 2; gap > 0; gap /= 2) {
        const Tensor<B> partners = op_.bit_xor(places, gap);
        const Tensor<B> keys = op_.take_along_axis(keys_, partners, 1, {.checked = false});
        const Tensor<B> ranks = op_.take_along_axis(ranks_, partners, 1, {.checked = false});
        const Tensor<B> is_less = op_.logical_or(keys < keys_, op_.logical_and(keys == keys_, ranks < ranks_));
        const Tensor<B> keeps_greater = op_.logical_xor(op_.bit_and(places, gap), op_.bit_and(places, run));
        const Tensor<B> swaps = op_.logical_xor(is_less, keeps_greater);
        keys_ = op_.select(swaps, keys, keys_);
        ranks_ = op_.select(swaps, ranks, ranks_);
      }
    }
    return op_.remainder(op_.slice(ranks_, 1, 0, count), extent_);
  }

 private:
  static constexpr std::int32_t last_rank = std::numeric_limits<std::int32_t>::max();

  double last_key() const { return is_float(keys_.dtype()) ? std::numeric_limits<double>::infinity() : last_rank; }

  Op<B> op_;
  Index extent_;
  Tensor<B> keys_, ranks_;
};

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const Softmax& work) {
  if (work.x.size() == 0) return;
  const ReduceOptions along{.axis = work.axis, .keep_axis = true};
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> shifted = x - op.max(x, along);
  const Tensor<B> powers = op.exp(shifted);
  const Tensor<B> total = op.sum(powers, along);
  detail::store(op, work.out, work.log ? shifted - op.log(total) : powers / total);
}

template <Backend B>
void fallback(const Op<B>& op, const SoftmaxBackward& work) {
  const ReduceOptions along{.axis = work.axis, .keep_axis = true};
  const Tensor<B> y = detail::widened(op, work.y), gradient = detail::widened(op, work.gradient);
  detail::store(
      op, work.x_gradient,
      work.log ? gradient - op.exp(y) * op.sum(gradient, along) : y * (gradient - op.sum(gradient * y, along)));
}

template <Backend B>
void fallback(const Op<B>& op, const ArgSort& work) {
  if (work.out.size() == 0) return;
  const Index count = work.out.shape[work.axis];
  const Index levels = std::bit_width(static_cast<std::uint64_t>(work.x.shape[work.axis]));
  detail::SortKeys<B> keys(op, work);
  // A selection costs about as much as one of the network's stages.
  detail::store(op, work.out, count <= levels * (levels + 1) / 2 ? keys.select_first(count) : keys.sort(count));
}

/// After each round, an element is the sum of twice as many.
template <Backend B>
void fallback(const Op<B>& op, const CumulativeSum& work) {
  const Index extent = work.x.shape[work.axis];
  Tensor<B> sums = detail::widened(op, work.x);
  for (Index gap = 1; gap < extent; gap *= 2)
    sums = sums + detail::delayed(op, sums, work.axis, work.from_end ? -gap : gap);
  detail::store(op, work.out, sums);
}

}  // namespace kernel
}  // namespace quern
