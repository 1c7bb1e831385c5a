// Op's causal depthwise convolution, with its gradient rule.
#pragma once

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {

template <Backend B>
Tensor<B> Op<B>::causal_convolution(const Tensor& x, const Tensor& weight, const ConvolutionOptions<B>& options) const {
  static constexpr std::string_view name = "causal_convolution";
  const auto& [bias, positions] = options;
  check(name, x, weight);
  detail::require(is_float(x.dtype()) && x.rank() == 3 && weight.dtype() == x.dtype() && weight.rank() == 2 &&
                      weight.shape()[0] == x.shape()[2] && weight.shape()[1] > 0,
                  name, ": needs floats [batch, length, channels] and weights [channels, taps] of their type, not ", x,
                  " and ", weight);
  detail::require(!bias || (bias.dtype() == x.dtype() && bias.shape() == Shape{x.shape()[2]}), name, ": the bias ",
                  bias, " does not fit the channels of ", x);
  detail::require(!positions || (positions.dtype() == DType::i32 && positions.shape() == x.shape().without(2)), name,
                  ": ", x, " needs positions i32", x.shape().without(2), ", not ", positions);
  Tensor out = empty(x.shape(), x.dtype());
  run(kernel::CausalConvolution{out.array_, input(name, x), input(name, weight), optional_input(name, bias),
                                optional_input(name, positions)});
  const auto rule = [inputs = Saved(x), weights = Saved(weight), places = Saved(positions)](Backward<B>& back) {
    const Op& op = back.op;
    const DType dtype = back.gradient.dtype();
    Tensor x_gradient = back.needs(0) ? op.empty(back.gradient.shape(), dtype) : Tensor();
    Tensor weight_gradient = back.needs(1) ? op.empty((*weights).shape(), accumulator_of(dtype)) : Tensor();
    op.run(kernel::CausalConvolutionBackward{x_gradient.array_, weight_gradient.array_, op.input(name, back.gradient),
                                             op.input(name, *inputs), op.input(name, *weights),
                                             op.optional_input(name, *places)});
    back.add(0, std::move(x_gradient));
    back.add(1, std::move(weight_gradient));
    if (back.needs(2)) back.add(2, op.sum_to(back.gradient, {back.gradient.shape()[2]}));
  };
  return record(name, std::move(out), {x, weight, bias}, rule);
}

}  // namespace quern
