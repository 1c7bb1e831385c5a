// Block kernels that the unit tests run on each backend, and the parity tests compare with Pallas.
#pragma once

#include <cstdint>

#include "quern/tensor/op.hpp"

namespace quern::test {

/// Blocks of so many whole rows of a matrix, one for each point of the grid's first axis.
inline BlockSpec row_blocks(Index rows, const Shape& matrix) {
  return {matrix.with(0, rows), [](const GridPoint& at) { return BlockIndex{at[0], 0}; }};
}

/// The product of two matrices, in square blocks. The sum over the last axis of the grid is kept in scratch.
template <Backend B>
Tensor<B> blocked_product(const Tensor<B>& a, const Tensor<B>& b, Index side) {
  const Index rows = a.shape()[0], depth = a.shape()[1], columns = b.shape()[1];
  const auto squares = [side](int down, int across) {
    return BlockSpec{Shape{side, side}, [=](const GridPoint& at) { return BlockIndex{at[down], at[across]}; }};
  };
  const BlockKernel<B> kernel{
      .name = "blocked_product",
      .grid = {rows / side, columns / side, depth / side},
      .sequential_axes = 1,
      .inputs = {squares(0, 2), squares(2, 1)},
      .outputs = {{{rows, columns}, a.dtype(), squares(0, 1)}},
      .scratch = {{{side, side}, a.dtype()}},
      .body =
          [](const Blocks<B>& blocks) {
            blocks.scratch[0].add(blocks.op.matmul(blocks.inputs[0].read(), blocks.inputs[1].read()));
            if (blocks.at[2] + 1 == blocks.at.grid()[2]) blocks.outputs[0].write(blocks.scratch[0].read());
          },
      .gradient =
          [side](const BlockBackward<B>& back) {
            return std::vector{blocked_product(back.gradients[0], back.op.transpose(back.inputs[1]), side),
                               blocked_product(back.op.transpose(back.inputs[0]), back.gradients[0], side)};
          }};
  return Op(a.backend()).block_call(kernel, {a, b})[0];
}

template <Backend B>
Tensor<B> blocked_softmax(const Tensor<B>& x, Index rows) {
  const BlockKernel<B> kernel{.grid = {x.shape()[0] / rows},
                              .inputs = {row_blocks(rows, x.shape())},
                              .outputs = {{x.shape(), x.dtype(), row_blocks(rows, x.shape())}},
                              .body = [](const Blocks<B>& blocks) {
                                const Op<B>& op = blocks.op;
                                const Tensor<B> scores = blocks.inputs[0].read();
                                const Tensor<B> weights =
                                    op.exp(scores - op.max(scores, {.axis = 1, .keep_axis = true}));
                                blocks.outputs[0].write(weights / op.sum(weights, {.axis = 1, .keep_axis = true}));
                              }};
  return Op(x.backend()).block_call(kernel, {x})[0];
}

/// Rolls each row by `shift`, and the blocks of rows by `block_shift`. Both are scalar arguments.
template <Backend B>
Tensor<B> blocked_roll(const Tensor<B>& x, Index rows, std::int32_t shift, std::int32_t block_shift) {
  const BlockSpec moved{x.shape().with(0, rows),
                        [](const GridPoint& at) { return BlockIndex{(at[0] + at.scalar(1)) % at.grid()[0], 0}; }};
  const BlockKernel<B> kernel{.grid = {x.shape()[0] / rows},
                              .inputs = {row_blocks(rows, x.shape())},
                              .outputs = {{x.shape(), x.dtype(), moved}},
                              .body = [](const Blocks<B>& blocks) {
                                blocks.outputs[0].write(blocks.op.roll(blocks.inputs[0].read(), blocks.scalar(0), 1));
                              }};
  return Op(x.backend()).block_call(kernel, {x}, {shift, block_shift})[0];
}

/// Reads each block as u32 and writes those words, with their lowest bits flipped, through a view of the output.
template <Backend B>
Tensor<B> blocked_bit_flip(const Tensor<B>& x, Index rows) {
  const BlockKernel<B> kernel{.grid = {x.shape()[0] / rows},
                              .inputs = {row_blocks(rows, x.shape())},
                              .outputs = {{x.shape(), x.dtype(), row_blocks(rows, x.shape())}},
                              .body = [](const Blocks<B>& blocks) {
                                const Tensor<B> words = blocks.inputs[0].as(DType::u32).read();
                                blocks.outputs[0].as(DType::u32).write(blocks.op.bit_xor(words, 1));
                              }};
  return Op(x.backend()).block_call(kernel, {x})[0];
}

}  // namespace quern::test
