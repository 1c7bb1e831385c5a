// Op's activation functions and softmax, with their gradient rules.
#pragma once

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

template <Backend B>
Tensor<B> Op<B>::activate(std::string_view name, ActivateKind kind, Tensor x) const {
  check(name, x);
  detail::require(is_float(x.dtype()), name, ": takes floats, not ", x);
  Tensor out = records(x) ? empty(x.shape(), x.dtype()) : reuse(x, x.shape(), x.dtype());
  run(kernel::Activate{kind, out.array_, input(name, x)});
  if (!records(x)) return out;
  out = record(name, std::move(out), {x}, [name, kind, saved = Saved(x)](Backward<B>& back) mutable {
    const Op& op = back.op;
    const Tensor kept = saved.release();
    Tensor gradient = op.reuse(kept, kept.shape(), kept.dtype());
    op.run(kernel::ActivateBackward{kind, gradient.array_, op.input(name, back.gradient), op.input(name, kept)});
    back.add(0, std::move(gradient));
  });
  // The input is kept anyway, so the next op need not keep the result.
  out.node_->recompute = [op = *this, name, kind, saved = Saved(x)] { return op.activate(name, kind, *saved); };
  return out;
}

template <Backend B>
Tensor<B> Op<B>::softmax_along(std::string_view name, Tensor x, int axis, bool log) const {
  check(name, x);
  detail::require(is_float(x.dtype()), name, ": takes floats, not ", x);
  axis = detail::resolve_axis(name, x.shape(), axis);
  Tensor out = reuse(x, x.shape(), x.dtype());
  run(kernel::Softmax{out.array_, input(name, x), axis, log});
  return record(name, out, {x}, [name, axis, log, result = Saved(out)](Backward<B>& back) {
    const Op& op = back.op;
    Tensor gradient = op.empty((*result).shape(), (*result).dtype());
    op.run(kernel::SoftmaxBackward{gradient.array_, op.input(name, back.gradient), op.input(name, *result), axis, log});
    back.add(0, std::move(gradient));
  });
}

}  // namespace quern
