// What the fallbacks share. Each computes its kernel with ops, in the accumulator type, and assigns the outputs last,
// since an output may be the buffer of an input.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "quern/tensor/ops/interface.hpp"

namespace quern::detail {

template <Backend B>
Tensor<B> tensor_of(const Op<B>& op, const Array& array) {
  return {op.backend(), array};
}

/// A float operand in its accumulator type.
template <Backend B>
Tensor<B> widened(const Op<B>& op, const Array& array) {
  const DType wide = accumulator_of(array.dtype);
  return array.dtype == wide ? tensor_of(op, array) : op.cast(tensor_of(op, array), wide);
}

/// Writes a result with as many elements into an output.
template <Backend B>
void store(const Op<B>& op, const Array& out, const Tensor<B>& result) {
  op.run(kernel::Cast{out, op.input("fallback", op.reshape(result, out.shape))});
}

/// x moved so many places toward the end of an axis, or toward its start if that is negative, with zeros moving in.
template <Backend B>
Tensor<B> delayed(const Op<B>& op, const Tensor<B>& x, int axis, Index places) {
  if (places == 0) return x;
  const Index extent = x.shape()[axis], gap = std::min(std::abs(places), extent);
  const Tensor<B> kept = op.slice(x, axis, places > 0 ? 0 : gap, extent - gap);
  return places > 0 ? op.pad(kept, axis, gap, 0) : op.pad(kept, axis, 0, gap);
}

inline constexpr ReduceOptions along_rows{.axis = -1, .keep_axis = true};

/// log(sum(exp(x))) along the last axis, which is kept.
template <Backend B>
Tensor<B> log_sum_exp(const Op<B>& op, const Tensor<B>& x) {
  const Tensor<B> largest = op.max(x, along_rows);
  return largest + op.log(op.sum(op.exp(x - largest), along_rows));
}

}  // namespace quern::detail
