// Op's members that rearrange elements in a fixed pattern, with their gradient rules.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/several_results.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

template <Backend B>
Tensor<B> Op<B>::reshape(Tensor x, const Shape& shape) const {
  check("reshape", x);
  detail::require(shape.size() == x.size(), "reshape: ", x, " does not have the ", shape.size(), " elements of ",
                  shape);
  if (shape == x.shape()) return x;
  Tensor out(*backend_, {input("reshape", x).buffer, x.dtype(), shape});
  x.array_.buffer.reset();  // A parameter may live until the caller's statement ends, and would hinder reuse.
  return record("reshape", std::move(out), {x}, [original = x.shape()](Backward<B>& back) {
    back.add(0, back.op.reshape(std::move(back.gradient), original));
  });
}

template <Backend B>
Tensor<B> Op<B>::reshape(Tensor x, std::initializer_list<Index> extents) const {
  const auto* open = std::find(extents.begin(), extents.end(), -1);
  if (open == extents.end()) return reshape(std::move(x), Shape(extents));
  check("reshape", x);
  detail::require(std::count(open, extents.end(), -1) == 1, "reshape: of ", x, ": only one extent can be -1");
  const auto axis = static_cast<int>(open - extents.begin());
  std::vector<Index> known(extents);
  known[axis] = 1;
  const Shape rest(known);
  detail::require(rest.size() > 0 && x.size() % rest.size() == 0, "reshape: no one extent beside ", rest.without(axis),
                  " gives the ", x.size(), " elements of ", x);
  const Shape shape = rest.with(axis, x.size() / rest.size());
  return reshape(std::move(x), shape);
}

template <Backend B>
Tensor<B> Op<B>::broadcast(const Tensor& x, const Shape& shape) const {
  check("broadcast", x);
  detail::require(detail::common_shape(x.shape(), shape) == shape, "broadcast: ", x, " does not broadcast to ", shape);
  Tensor out = empty(shape, x.dtype());
  run(kernel::Broadcast{out.array_, input("broadcast", x)});
  return record("broadcast", std::move(out), {x}, [original = x.shape()](Backward<B>& back) {
    back.add(0, back.op.sum_to(std::move(back.gradient), original));
  });
}

template <Backend B>
Tensor<B> Op<B>::transpose(const Tensor& x, const std::vector<int>& axes) const {
  check("transpose", x);
  detail::require(std::ssize(axes) == x.rank(), "transpose: ", x, " needs ", x.rank(), " axes, not ", axes.size());
  kernel::Transpose work;
  std::array<Index, Shape::max_rank> extents{};
  std::vector<int> inverse(axes.size(), -1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int source = work.axes[axis] = detail::resolve_axis("transpose", x.shape(), axes[axis]);
    detail::require(inverse[source] < 0, "transpose: axis ", source, " of ", x, " is named twice");
    inverse[source] = axis;
    extents[axis] = x.shape()[source];
  }
  Tensor out = empty(Shape(std::span(extents.data(), axes.size())), x.dtype());
  work.out = out.array_;
  work.x = input("transpose", x);
  run(work);
  return record("transpose", std::move(out), {x},
                [inverse](Backward<B>& back) { back.add(0, back.op.transpose(back.gradient, inverse)); });
}

template <Backend B>
Tensor<B> Op<B>::transpose(const Tensor& x) const {
  detail::require(x.rank() >= 2, "transpose: ", x, " does not have two axes to swap");
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[x.rank() - 1], axes[x.rank() - 2]);
  return transpose(x, axes);
}

template <Backend B>
Tensor<B> Op<B>::slice(const Tensor& x, int axis, Index start, Index length) const {
  return slice_at(x, axis, start, {}, length);
}

template <Backend B>
Tensor<B> Op<B>::slice(const Tensor& x, int axis, const Tensor& offset, Index length) const {
  return slice_at(x, axis, 0, as_offset("slice", offset), length);
}

template <Backend B>
Tensor<B> Op<B>::slice_at(const Tensor& x, int axis, Index start, const Tensor& offset, Index length) const {
  check("slice", x);
  axis = detail::resolve_axis("slice", x.shape(), axis);
  detail::require(start >= 0 && length >= 0 && length <= x.shape()[axis] - start, "slice: ", length, " elements from ",
                  start, " do not lie inside axis ", axis, " of ", x);
  Tensor out = empty(x.shape().with(axis, length), x.dtype());
  run(kernel::Slice{out.array_, input("slice", x), axis, start, optional_input("slice", offset)});
  return record("slice", std::move(out), {x}, [axis, start, at = Saved(offset), shape = x.shape()](Backward<B>& back) {
    Tensor padded = back.op.zeros(shape, back.gradient.dtype());
    back.op.update_slice_at(padded, back.gradient, axis, start, *at);
    back.add(0, std::move(padded));
  });
}

template <Backend B>
void Op<B>::update_slice(const Tensor& target, const Tensor& update, int axis, Index start) const {
  update_slice_at(target, update, axis, start, {});
}

template <Backend B>
void Op<B>::update_slice(const Tensor& target, const Tensor& update, int axis, const Tensor& offset) const {
  update_slice_at(target, update, axis, 0, as_offset("update_slice", offset));
}

template <Backend B>
void Op<B>::update_slice_at(const Tensor& target, const Tensor& update, int axis, Index start,
                            const Tensor& offset) const {
  constexpr std::string_view name = "update_slice";
  check(name, target, update);
  axis = detail::resolve_axis(name, target.shape(), axis);
  detail::require(update.dtype() == target.dtype() && update.rank() == target.rank() &&
                      update.shape().without(axis) == target.shape().without(axis) && start >= 0 &&
                      update.shape()[axis] <= target.shape()[axis] - start,
                  name, ": ", update, " does not fit into ", target, " from ", start, " along axis ", axis);
  const Array source = input(name, update);
  modify(name, target, [&](const Array& whole) {
    if (whole.buffer != source.buffer)
      run(kernel::UpdateSlice{whole, source, axis, start, optional_input(name, offset)});
  });
}

template <Backend B>
Tensor<B> Op<B>::concat(const std::vector<Tensor>& parts, int axis) const {
  detail::require(!parts.empty(), "concat: there is nothing to join");
  const Tensor& first = parts.front();
  check("concat", first);
  kernel::Concat work;
  work.axis = detail::resolve_axis("concat", first.shape(), axis);
  std::vector<Index> bounds{0};
  for (const Tensor& part : parts) {
    check("concat", part);
    detail::require(part.dtype() == first.dtype() && part.rank() == first.rank() &&
                        part.shape().without(axis) == first.shape().without(axis),
                    "concat: ", first, " and ", part, " cannot be joined along axis ", axis);
    bounds.push_back(bounds.back() + part.shape()[axis]);
  }
  for (const Tensor& part : parts) work.parts.push_back(input("concat", part));
  Tensor out = empty(first.shape().with(axis, bounds.back()), first.dtype());
  work.out = out.array_;
  run(work);
  return record("concat", std::move(out), parts, [axis, bounds](Backward<B>& back) {
    for (int i = 0; i + 1 < std::ssize(bounds); ++i) {
      if (back.needs(i)) back.add(i, back.op.slice(back.gradient, axis, bounds[i], bounds[i + 1] - bounds[i]));
    }
  });
}

template <Backend B>
std::vector<Tensor<B>> Op<B>::split(const Tensor& x, int axis, const std::vector<Index>& sizes) const {
  check("split", x);
  axis = detail::resolve_axis("split", x.shape(), axis);
  Index left = x.shape()[axis];
  for (const Index size : sizes) left = size >= 0 && size <= left ? left - size : -1;
  detail::require(left == 0, "split: the sizes must not be negative, and must add up to axis ", axis, " of ", x);
  std::vector<Tensor> parts;
  parts.reserve(sizes.size());
  for (Index start = 0; const Index size : sizes) {
    parts.push_back(slice(x.detached(), axis, start, size));
    start += size;
  }
  // One concat, where slices would each pad their gradient to the whole shape.
  return detail::record_results(*this, "split", std::move(parts), {x},
                                [axis](Backward<B>& back, const std::vector<Tensor>& gradients) {
                                  back.add(0, back.op.concat(gradients, axis));
                                });
}

template <Backend B>
Tensor<B> Op<B>::pad(const Tensor& x, int axis, Index before, Index after, double value) const {
  check("pad", x);
  axis = detail::resolve_axis("pad", x.shape(), axis);
  detail::require(before >= 0 && after >= 0, "pad: cannot add ", before, " and ", after, " elements to ", x,
                  "; use slice to remove some");
  detail::require(detail::can_hold(x.dtype(), value), "pad: ", x, " cannot hold ", value);
  const auto margin = [&](Index count) { return full(x.shape().with(axis, count), value, x.dtype()); };
  return concat({margin(before), x, margin(after)}, axis);
}

template <Backend B>
Tensor<B> Op<B>::interleave(const Tensor& x, const Tensor& y) const {
  check("interleave", x, y);
  detail::require(x.rank() >= 2 && x.shape() == y.shape() && x.dtype() == y.dtype(), "interleave: ", x, " and ", y,
                  " must be alike, with two axes or more");
  return reshape(concat({x, y}, -1), x.shape().with(-2, 2 * x.shape()[-2]));
}

template <Backend B>
Tensor<B> Op<B>::roll(const Tensor& x, Index shift, int axis, const RollOptions& options) const {
  return roll_by(x, shift, {}, axis, options);
}

template <Backend B>
Tensor<B> Op<B>::roll(const Tensor& x, const Tensor& shift, int axis, const RollOptions& options) const {
  check("roll", x, shift);
  const Index extent = std::max<Index>(x.shape()[detail::resolve_axis("roll", x.shape(), axis)], 1);
  const bool may_pass_i32 = shift.dtype() == DType::u32 && shift.size() == 1;
  return roll_by(x, 0, as_offset("roll", may_pass_i32 ? remainder(shift, extent) : shift), axis, options);
}

template <Backend B>
Tensor<B> Op<B>::roll_by(const Tensor& x, Index shift, const Tensor& offset, int axis,
                         const RollOptions& options) const {
  check("roll", x);
  axis = detail::resolve_axis("roll", x.shape(), axis);
  detail::require(options.stride.has_value() == options.stride_axis.has_value(), "roll: of ", x,
                  ": give both stride and stride_axis, or neither");
  const int stride_axis = detail::resolve_axis("roll", x.shape(), options.stride_axis.value_or(axis));
  // Each slice along the axis itself has one element, which stays where it is.
  if (options.stride && stride_axis == axis) return cast(x, x.dtype());
  const Index extent = std::max<Index>(x.shape()[axis], 1);
  shift = detail::wrap(shift, extent);
  const Index stride = detail::wrap(options.stride.value_or(0), extent);
  Tensor out = empty(x.shape(), x.dtype());
  run(kernel::Roll{out.array_, input("roll", x), axis, shift, optional_input("roll", offset), stride, stride_axis});
  return record("roll", std::move(out), {x}, [=, by = Saved(offset)](Backward<B>& back) {
    const RollOptions reverse = stride == 0 ? RollOptions{} : RollOptions{-stride, stride_axis};
    back.add(0, back.op.roll_by(back.gradient, -shift, *by ? -back.op.remainder(*by, extent) : *by, axis, reverse));
  });
}

}  // namespace quern
