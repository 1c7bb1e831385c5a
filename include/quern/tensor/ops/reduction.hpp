// Op's reductions, with their gradient rules.
#pragma once

#include <algorithm>

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

template <Backend B>
Tensor<B> Op<B>::reduce(std::string_view name, ReduceKind kind, const Tensor& x, ReduceOptions options) const {
  check(name, x);
  detail::require(is_float(x.dtype()) || x.dtype() == DType::i32, name, ": takes floats or i32, not ", x);
  if (!options.axes.empty()) return reduce_axes(name, kind, x, options);
  const int axis = options.axis ? detail::resolve_axis(name, x.shape(), *options.axis) : 0;
  const Tensor source = options.axis ? x : reshape(x, {x.size()});
  const bool is_sum = kind == ReduceKind::sum;
  detail::require(is_sum || source.shape()[axis] > 0, name, ": ", x, " has no elements along axis ", axis);

  Tensor out = empty(source.shape().with(axis, 1), x.dtype());
  run(kernel::Reduce{kind, out.array_, input(name, source), axis});
  out = record(name, out, {source},
               [=, shape = source.shape(), values = Saved(is_sum ? Tensor() : source),
                extreme = Saved(is_sum ? Tensor() : out)](Backward<B>& back) {
                 const Op& op = back.op;
                 if (is_sum) return back.add(0, op.broadcast(back.gradient, shape));
                 const DType wide = accumulator_of(back.gradient.dtype());
                 const Tensor ties = op.cast(op.equal(*values, *extreme), wide);  // They share the gradient equally.
                 back.add(0, ties * (op.cast(back.gradient, wide) / op.sum(ties, {axis, true})));
               });
  if (options.axis) return options.keep_axis ? out : reshape(std::move(out), x.shape().without(axis));
  return reshape(std::move(out), detail::padded_to_rank({}, options.keep_axis ? x.rank() : 0));
}

template <Backend B>
Tensor<B> Op<B>::reduce_axes(std::string_view name, ReduceKind kind, const Tensor& x,
                             const ReduceOptions& options) const {
  detail::require(!options.axis, name, ": of ", x, ": give `axis` or `axes`, not both");
  std::array<bool, Shape::max_rank> is_reduced{};
  for (const int axis : options.axes) {
    detail::require(!std::exchange(is_reduced[detail::resolve_axis(name, x.shape(), axis)], true), name, ": axis ",
                    axis, " of ", x, " is named twice");
  }
  std::vector<int> order, reduced;
  Shape result = x.shape();
  Index count = 1;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    std::vector<int>& list = is_reduced[axis] ? reduced : order;
    list.insert(list.begin(), axis);
    if (!is_reduced[axis]) continue;
    count *= x.shape()[axis];
    result = options.keep_axis ? result.with(axis, 1) : result.without(axis);
  }
  detail::require(kind == ReduceKind::sum || count > 0, name, ": ", x, " has no elements along those axes");
  const int first = reduced.front(), end = reduced.back() + 1;
  if (end - first == std::ssize(reduced)) {
    const Shape around{x.shape().product(0, first), count, x.shape().product(end, x.rank())};
    return reshape(reduce(name, kind, reshape(x, around), {.axis = 1}), result);
  }
  if (kind == ReduceKind::sum) {
    Tensor total = as(name, x, accumulator_of(x.dtype()));
    for (const int axis : reduced) total = reduce(name, kind, total, {axis, true});
    return reshape(as(name, total, x.dtype()), result);
  }
  // In one reduction, so that all ties share the gradient equally.
  order.insert(order.end(), reduced.begin(), reduced.end());
  return reshape(reduce(name, kind, reshape(transpose(x, order), {result.size(), count}), {.axis = 1}), result);
}

template <Backend B>
Tensor<B> Op<B>::running_sum(const Tensor& x, int axis, bool from_end) const {
  check("cumsum", x);
  detail::require(is_float(x.dtype()) || x.dtype() == DType::i32, "cumsum: takes floats or i32, not ", x);
  axis = detail::resolve_axis("cumsum", x.shape(), axis);
  Tensor out = empty(x.shape(), x.dtype());
  run(kernel::CumulativeSum{out.array_, input("cumsum", x), axis, from_end});
  return record("cumsum", std::move(out), {x}, [axis, from_end](Backward<B>& back) {
    back.add(0, back.op.running_sum(back.gradient, axis, !from_end));
  });
}

template <Backend B>
Tensor<B> Op<B>::average(const Tensor& x, const ReduceOptions& options) const {
  detail::require(x && is_float(x.dtype()), "mean: takes floats, not ", x);
  Tensor total = reduce("mean", ReduceKind::sum, as("mean", x, accumulator_of(x.dtype())), options);
  const Index count = x.size() / std::max<Index>(total.size(), 1);
  return as("mean", divide(std::move(total), count), x.dtype());
}

/// Undoes a broadcast from `shape`, as a gradient must.
template <Backend B>
Tensor<B> Op<B>::sum_to(Tensor gradient, const Shape& shape) const {
  const Shape padded = detail::padded_to_rank(shape, gradient.rank());
  for (int axis = 0; axis < padded.rank(); ++axis) {
    if (padded[axis] == gradient.shape()[axis]) continue;
    gradient = sum(as("sum", gradient, accumulator_of(gradient.dtype())), {axis, true});
  }
  return reshape(std::move(gradient), shape);
}

template <Backend B>
Tensor<B> Op<B>::global_norm(const std::vector<Tensor>& tensors) const {
  kernel::GlobalNorm work;
  DType dtype = DType::f32;
  for (const Tensor& tensor : tensors) {
    check("global_norm", tensor);
    detail::require(is_float(tensor.dtype()), "global_norm: takes floats, not ", tensor);
    if (tensor.dtype() == DType::f64) dtype = DType::f64;
    work.arrays.push_back(tensor.array_);  // Order does not matter, so a column-major matrix is read as it lies.
  }
  Tensor out = empty({}, dtype);
  work.out = out.array_;
  run(work);
  return out;
}

}  // namespace quern
