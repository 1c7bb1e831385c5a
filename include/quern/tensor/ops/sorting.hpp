// Op's members that order elements. Values are gathered by their indices, which gives them a gradient.
#pragma once

#include <cstdint>

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

/// The indices of the first `count` elements in that order, or of all.
template <Backend B>
Tensor<B> Op<B>::ordered(std::string_view name, const Tensor& x, int axis, bool descending,
                         std::optional<Index> count) const {
  check(name, x);
  axis = detail::resolve_axis(name, x.shape(), axis);
  const Index extent = x.shape()[axis], kept = count.value_or(extent);
  detail::require(kept >= 0 && kept <= extent, name, ": cannot take ", kept, " of the ", extent,
                  " elements along axis ", axis, " of ", x);
  detail::require(extent <= kernel::ArgSort::longest, name, ": axis ", axis, " of ", x, " is longer than ",
                  kernel::ArgSort::longest);
  Tensor keys = x.detached();
  if (x.dtype() == DType::u32) keys = bit_xor(std::move(keys), std::uint32_t{1} << 31);  // keeps the order as i32
  if (!is_float(x.dtype())) keys = as(name, keys, DType::i32);
  Tensor out = empty(x.shape().with(axis, kept), DType::i32);
  run(kernel::ArgSort{out.array_, input(name, keys), axis, descending});
  return out;
}

template <Backend B>
Tensor<B> Op<B>::argmax(const Tensor& x, int axis) const {
  Tensor first = ordered("argmax", x, axis, true, 1);
  return reshape(std::move(first), x.shape().without(axis));
}

template <Backend B>
Tensor<B> Op<B>::argsort(const Tensor& x, int axis, SortOptions options) const {
  return ordered("argsort", x, axis, options.descending, std::nullopt);
}

template <Backend B>
Sorted<B> Op<B>::sort(const Tensor& x, int axis, SortOptions options) const {
  const Tensor indices = ordered("sort", x, axis, options.descending, std::nullopt);
  return {take_along_axis(x, indices, axis, {.checked = false}), indices};
}

template <Backend B>
Sorted<B> Op<B>::top_k(const Tensor& x, Index k, int axis) const {
  const Tensor indices = ordered("top_k", x, axis, true, k);
  return {take_along_axis(x, indices, axis, {.checked = false}), indices};
}

}  // namespace quern
