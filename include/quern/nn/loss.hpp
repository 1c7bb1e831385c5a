// A loss as a sum and a count, and the cross-entropy of an output head.
#pragma once

#include <algorithm>
#include <utility>

#include "quern/nn/weight_matrix.hpp"

namespace quern {

/// The loss of some tokens. It stays a sum until the optimizer's step, which divides once by the tokens of all the
/// micro-batches: a mean of their means would weight the tokens unequally.
template <Backend B>
struct Loss {
  Tensor<B> sum{};
  Index count = 0;

  /// Adds the sum's gradients to the parameters, and tells their optimizer the count.
  void backward() const {
    detail::require(count >= 0, "a loss cannot be over ", count, " tokens");
    detail::Tape<B>::backward(sum, {}, count);
  }

  /// Waits for the backend. It is 0 if no token counts.
  double mean() const { return sum.item() / static_cast<double>(std::max<Index>(count, 1)); }
};

namespace detail {

/// cap * tanh(logits / cap), or the logits if the cap is 0.
template <Backend B>
Tensor<B> capped(Tensor<B> logits, double cap) {
  const Op<B> op(logits.backend());
  return cap == 0 ? logits : op.multiply(op.tanh(op.divide(std::move(logits), cap)), cap);
}

}  // namespace detail

/// The summed cross-entropy of rows [tokens, width] times a head, against i32 labels [tokens]. A negative label carries
/// no weight. All the logits never exist at once. A `cap` above 0 first turns each into cap * tanh(logit / cap).
template <Backend B>
Tensor<B> cross_entropy(const WeightMatrix<B>& head, const Tensor<B>& x, const Tensor<B>& labels, double cap = 0) {
  const Op<B> op(x.backend());
  if (cap == 0 && !head.is_adapted()) {
    if (head.multiplies_in_int8()) return detail::MatrixAccess<B>::loss_in_int8(head, x, labels);
    if (head.parameter()) return op.linear_cross_entropy(x, head.parameter()->value(), labels);
  }

  detail::require(x.rank() == 2 && labels.shape() == Shape{x.shape()[0]}, "cross_entropy: ", x,
                  " does not fit the labels ", labels);
  const DType wide = accumulator_of(x.dtype());
  const Index chunk = std::clamp<Index>((Index{1} << 23) / head.shape()[0], 64, 512);
  Tensor<B> sum = op.zeros({}, wide);
  for (Index first = 0; first < labels.size(); first += chunk) {
    const Index count = std::min(chunk, labels.size() - first);
    const auto loss_of = [op, head, wide, cap,
                          truth = op.reshape(op.slice(labels, 0, first, count), {count, 1})](const Tensor<B>& rows) {
      Tensor<B> logits = head.multiply(rows);
      if (logits.dtype() != wide) logits = op.cast(logits, wide);
      logits = detail::capped(std::move(logits), cap);
      const Tensor<B> largest = op.max(logits.detached(), detail::along_rows);
      logits = op.subtract(std::move(logits), largest);
      const Tensor<B> picked = op.take_along_axis(logits, op.maximum(truth, 0), 1);
      const Tensor<B> losses = op.log(op.sum(op.exp(std::move(logits)), detail::along_rows)) - picked;
      return op.sum(op.select(op.greater_equal(truth, 0), losses, 0));
    };
    sum = sum + recomputed(op.slice(x, 0, first, count), loss_of);
  }
  return sum;
}

}  // namespace quern
