// A kernel that is written once, over blocks, and runs on any backend: the entropy of each row of logits. On Cpu a
// block stays in the cache from the first op to the last, so the logits are read from memory once.
#include <iostream>
#include <quern/backend/cpu.hpp>

/// Takes [rows, vocab], with a multiple of 4 rows, and gives [rows, 1].
template <quern::Backend B>
quern::Tensor<B> entropy(const quern::Tensor<B>& logits) {
  const quern::Index rows = logits.shape()[0], vocab = logits.shape()[1];
  const auto four_rows = [](quern::Index columns) {
    return quern::BlockSpec{quern::Shape{4, columns},
                            [](const quern::GridPoint& at) { return quern::BlockIndex{at[0], 0}; }};
  };
  const auto body = [](const quern::Blocks<B>& blocks) {
    const quern::Op<B>& op = blocks.op;
    const auto logs = op.log_softmax(blocks.inputs[0].read(), 1);
    blocks.outputs[0].write(-op.sum(op.exp(logs) * logs, {.axis = 1, .keep_axis = true}));
  };
  // The rule gets whole arrays. It could call a block kernel too.
  const auto gradient = [](const quern::BlockBackward<B>& back) {
    const auto logs = back.op.log_softmax(back.inputs[0], 1);
    return std::vector{-back.gradients[0] * back.op.exp(logs) * (logs + back.outputs[0])};
  };
  const quern::BlockKernel<B> kernel{.name = "entropy",
                                     .grid = {rows / 4},
                                     .inputs = {four_rows(vocab)},
                                     .outputs = {{{rows, 1}, logits.dtype(), four_rows(1)}},
                                     .body = body,
                                     .gradient = gradient};
  return quern::Op<B>(logits.backend()).block_call(kernel, {logits})[0];
}

int main() try {
  const quern::Op<quern::Cpu> op;
  const auto logits = (op.iota({8, 3}, 0, quern::DType::f32) * op.iota({8, 3}, 1, quern::DType::f32)).tracked();
  const auto entropies = entropy(logits);
  op.sum(entropies).backward();
  std::cout << "entropies " << op.reshape(entropies, {-1}).to_string() << "\ngradients\n"
            << logits.gradient().to_string() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
