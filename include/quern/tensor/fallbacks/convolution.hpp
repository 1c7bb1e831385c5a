// The causal depthwise convolution, composed of primitives: a shifted copy of the input for each tap.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern {
namespace detail {

/// The weights [channels] for the token that lies `distance` back.
template <Backend B>
Tensor<B> tap_at(const Op<B>& op, const Tensor<B>& weight, Index distance) {
  return op.reshape(op.slice(weight, 1, weight.shape()[1] - 1 - distance, 1), {weight.shape()[0]});
}

/// Zeros for the tokens whose document starts less than `distance` before them.
template <Backend B>
Tensor<B> within_document(const Op<B>& op, const Tensor<B>& terms, const Array& positions, Index distance) {
  if (!positions || distance == 0) return terms;
  return op.select(op.reshape(tensor_of(op, positions), positions.shape.inserting(-1, 1)) >= distance, terms, 0);
}

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const CausalConvolution& work) {
  const Tensor<B> x = detail::widened(op, work.x), weight = detail::widened(op, work.weight);
  Tensor<B> total = x * detail::tap_at(op, weight, 0);
  for (Index distance = 1; distance < std::min(weight.shape()[1], x.shape()[1]); ++distance) {
    const Tensor<B> terms = detail::delayed(op, x * detail::tap_at(op, weight, distance), 1, distance);
    total += detail::within_document(op, terms, work.positions, distance);
  }
  detail::store(op, work.out, work.bias ? total + detail::widened(op, work.bias) : total);
}

template <Backend B>
void fallback(const Op<B>& op, const CausalConvolutionBackward& work) {
  const Tensor<B> x = detail::widened(op, work.x), weight = detail::widened(op, work.weight);
  const Tensor<B> gradient = detail::widened(op, work.gradient);
  Tensor<B> x_gradient = op.zeros(x.shape(), x.dtype());
  std::vector<Tensor<B>> taps;
  for (Index distance = weight.shape()[1] - 1; distance >= 0; --distance) {
    const auto reaching = [&](const Tensor<B>& terms) {
      return detail::within_document(op, terms, work.positions, distance);
    };
    if (work.x_gradient)
      x_gradient += detail::delayed(op, reaching(gradient * detail::tap_at(op, weight, distance)), 1, -distance);
    if (!work.weight_gradient) continue;
    const Tensor<B> terms = reaching(gradient * detail::delayed(op, x, 1, distance));
    taps.push_back(op.reshape(op.sum(terms, {.axes = {0, 1}}), {x.shape()[2], 1}));
  }
  if (work.x_gradient) detail::store(op, work.x_gradient, x_gradient);
  if (work.weight_gradient) detail::store(op, work.weight_gradient, op.concat(taps, 1));
}

}  // namespace kernel
}  // namespace quern
