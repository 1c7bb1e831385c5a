// Roll and the fused layers other than attention and the head, composed of primitives.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern::kernel {

template <Backend B>
void fallback(const Op<B>& op, const Roll& work) {
  if (work.x.size() == 0) return;
  const Shape& shape = work.x.shape;
  const Shape ones = detail::padded_to_rank({}, shape.rank());
  const Index extent = shape[work.axis];
  // The constant part is reduced on the host, where index * stride cannot overflow.
  std::vector<std::int32_t> shifts{static_cast<std::int32_t>(work.shift)};
  while (work.stride != 0 && std::ssize(shifts) < shape[work.stride_axis]) {
    shifts.push_back(static_cast<std::int32_t>((shifts.back() + work.stride) % extent));
  }
  Tensor<B> sources = op.iota(ones.with(work.axis, extent), work.axis) -
                      op.upload(shifts, ones.with(work.stride_axis, std::ssize(shifts)));
  if (work.offset) sources = op.remainder(sources, extent) - op.remainder(detail::tensor_of(op, work.offset), extent);
  op.run(Gather{work.out, work.x, op.input("roll", op.remainder(sources, extent)), work.axis, false});
}

template <Backend B>
void fallback(const Op<B>& op, const RmsNorm& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> normed = x * op.rsqrt(op.mean(x * x, detail::along_rows) + work.eps);
  detail::store(op, work.out, work.gain ? normed * detail::widened(op, work.gain) : normed);
}

template <Backend B>
void fallback(const Op<B>& op, const RmsNormBackward& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> gradient = detail::widened(op, work.gradient);
  const Tensor<B> scale = op.rsqrt(op.mean(x * x, detail::along_rows) + work.eps);
  const Tensor<B> normed = x * scale;
  const Tensor<B> pulled = work.gain ? gradient * detail::widened(op, work.gain) : gradient;
  const Tensor<B> x_gradient = scale * (pulled - normed * op.mean(pulled * normed, detail::along_rows));
  if (work.gain_gradient) {
    const Tensor<B> terms = op.reshape(gradient * normed, detail::as_rows(x.shape()));
    detail::store(op, work.gain_gradient, op.sum(terms, {.axis = 0}));
  }
  detail::store(op, work.x_gradient, work.addend ? x_gradient + detail::widened(op, work.addend) : x_gradient);
}

template <Backend B>
void fallback(const Op<B>& op, const LayerNorm& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> centred = x - op.mean(x, detail::along_rows);
  const Tensor<B> normed = centred * op.rsqrt(op.mean(centred * centred, detail::along_rows) + work.eps);
  detail::store(op, work.out, normed * detail::widened(op, work.gain) + detail::widened(op, work.bias));
}

template <Backend B>
void fallback(const Op<B>& op, const LayerNormBackward& work) {
  const auto mean = [&](const Tensor<B>& rows) { return op.mean(rows, detail::along_rows); };
  const auto store_sum = [&](const Array& out, const Tensor<B>& terms) {
    detail::store(op, out, op.sum(op.reshape(terms, detail::as_rows(terms.shape())), {.axis = 0}));
  };
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> gradient = detail::widened(op, work.gradient);
  const Tensor<B> centred = x - mean(x);
  const Tensor<B> scale = op.rsqrt(mean(centred * centred) + work.eps);
  const Tensor<B> normed = centred * scale;
  const Tensor<B> pulled = gradient * detail::widened(op, work.gain);
  const Tensor<B> x_gradient = scale * (pulled - mean(pulled) - normed * mean(pulled * normed));
  if (work.gain_gradient) store_sum(work.gain_gradient, gradient * normed);
  if (work.bias_gradient) store_sum(work.bias_gradient, gradient);
  detail::store(op, work.x_gradient, work.addend ? x_gradient + detail::widened(op, work.addend) : x_gradient);
}

template <Backend B>
void fallback(const Op<B>& op, const Rope& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Index half = x.shape()[3] / 2;
  const Shape across_heads = work.cos.shape.inserting(2, 1);
  const Tensor<B> cos = op.reshape(detail::tensor_of(op, work.cos), across_heads);
  const Tensor<B> sin = op.reshape(detail::tensor_of(op, work.sin), across_heads) * (work.inverse ? -1 : 1);
  const Tensor<B> low = op.slice(x, 3, 0, half);
  const Tensor<B> high = op.slice(x, 3, half, half);
  detail::store(op, work.out, op.concat({low * cos - high * sin, high * cos + low * sin}, 3));
}

template <Backend B>
void fallback(const Op<B>& op, const Swiglu& work) {
  const Tensor<B> gate = detail::widened(op, work.gate);
  detail::store(op, work.out, gate * op.sigmoid(gate) * detail::widened(op, work.up));
}

template <Backend B>
void fallback(const Op<B>& op, const SwigluBackward& work) {
  const Tensor<B> gate = detail::widened(op, work.gate);
  const Tensor<B> sigmoid = op.sigmoid(gate);
  const Tensor<B> shared = detail::widened(op, work.gradient) * sigmoid;
  const Tensor<B> gate_gradient = shared * detail::widened(op, work.up) * (1 + gate * (1 - sigmoid));
  detail::store(op, work.up_gradient, shared * gate);
  detail::store(op, work.gate_gradient, gate_gradient);
}

template <Backend B>
void fallback(const Op<B>& op, const Gelu& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  detail::store(op, work.out, x * op.sigmoid(x * (x * x * (Gelu::slope * Gelu::cubic) + Gelu::slope)));
}

template <Backend B>
void fallback(const Op<B>& op, const GeluBackward& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> bend = x * x * (Gelu::slope * Gelu::cubic);
  const Tensor<B> sigmoid = op.sigmoid(x * (bend + Gelu::slope));
  const Tensor<B> derivative = sigmoid + sigmoid * (1 - sigmoid) * x * (3 * bend + Gelu::slope);
  detail::store(op, work.x_gradient, detail::widened(op, work.gradient) * derivative);
}

}  // namespace quern::kernel
