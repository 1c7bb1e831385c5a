// Op's members that expand and multiply by weights in GGUF's blocks, with the product's gradient rule.
#pragma once

#include <string_view>
#include <utility>

#include "quern/tensor/fallbacks/blocks.hpp"
#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {
namespace detail {

/// The matrix as a kernel's operand, checked.
template <Backend B>
kernel::BlockWeights weights_input(std::string_view name, const Op<B>& op, const BlockMatrix<B>& matrix) {
  kernel::BlockWeights weights{op.input(name, matrix.blocks), matrix.type};
  const BlockLayout& layout = weights.layout();
  require(
      matrix.blocks.dtype() == DType::u8 && matrix.blocks.rank() == 2 && matrix.blocks.shape()[1] % layout.bytes == 0,
      name, ": ", layout.name, " needs u8 rows of whole blocks of ", layout.bytes, " bytes, not ", matrix.blocks);
  return weights;
}

}  // namespace detail

template <Backend B>
Tensor<B> Op<B>::dequantize_blocks(const BlockMatrix<B>& weights, DType dtype) const {
  constexpr std::string_view name = "dequantize_blocks";
  const kernel::BlockWeights source = detail::weights_input(name, *this, weights);
  detail::require(is_float(dtype), name, ": gives floats, not ", dtype);
  Tensor out = empty({source.outputs(), source.inputs()}, dtype);
  if (Runs<B, kernel::ExpandBlocks> && dtype == accumulator_of(dtype)) {
    run(kernel::ExpandBlocks{out.array_, source});
    return out;
  }
  detail::for_each_expanded_chunk(*this, source, accumulator_of(dtype), [&](Index first, const Tensor& rows) {
    update_slice(out, as(name, rows, dtype), 0, first);
  });
  return out;
}

template <Backend B>
Tensor<B> Op<B>::block_matmul(const Tensor& x, const BlockMatrix<B>& weights,
                              const QuantizedMatmulOptions<B>& options) const {
  static constexpr std::string_view name = "block_matmul";
  check(name, x);
  const kernel::BlockWeights matrix = detail::weights_input(name, *this, weights);
  const Index outputs = matrix.outputs();
  detail::require(is_float(x.dtype()) && x.rank() >= 1 && x.shape()[-1] == matrix.inputs(), name, ": the input ", x,
                  " must be floats as wide as the weights ", Shape{outputs, matrix.inputs()},
                  ", which are [outputs, inputs]");
  const Tensor rows = reshape(x, detail::as_rows(x.shape()));
  Tensor out = empty(rows.shape().with(1, outputs), x.dtype());
  run(kernel::BlockMatmul{out.array_, input(name, rows), matrix, options.int8_activations});
  // The rounding of the activations counts as the identity.
  const auto rule = [blocks = Saved(weights.blocks), type = weights.type, shape = rows.shape()](Backward<B>& back) {
    const Op& op = back.op;
    const Tensor gradient = op.as(name, back.gradient, accumulator_of(back.gradient.dtype()));
    Tensor sum = gradient.size() == 0 ? op.zeros(shape, gradient.dtype()) : Tensor();
    const auto add_chunk = [&](Index first, const Tensor& chunk) {
      const Index count = chunk.shape()[0];
      sum = op.matmul(count == gradient.shape()[1] ? gradient : op.slice(gradient, 1, first, count), chunk,
                      {.addend = std::move(sum)});
    };
    detail::for_each_expanded_chunk(op, {op.input(name, *blocks), type}, gradient.dtype(), add_chunk);
    back.add(0, op.as(name, sum, back.gradient.dtype()));
  };
  out = reshape(record(name, std::move(out), {rows}, rule), x.shape().with(-1, outputs));
  return options.bias ? add(std::move(out), options.bias) : out;
}

}  // namespace quern
