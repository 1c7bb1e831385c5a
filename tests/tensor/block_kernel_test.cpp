#include "quern/testing/primitives_only.hpp"
#include "support/block_kernels.hpp"
#include "support/tensors.hpp"

namespace quern::test::block_kernel {

using Values = std::vector<float>;
using Kernel = BlockKernel<Cpu>;

/// Small integers, whose sums and products are exact in any order.
template <Backend B>
Tensor<B> integers(const Op<B>& op, const Shape& shape, std::uint64_t seed) {
  return op.cast(op.upload(random_ids(shape.size(), 9, seed), shape), DType::f32) - 4;
}

TEMPLATE_TEST_CASE("a blocked product and its gradients equal the whole ones", "", Cpu, PrimitivesOnly<Reference>) {
  const Op<TestType> op;
  const auto results = [&](bool in_blocks) {
    const auto a = integers(op, {8, 12}, 1).tracked(), b = integers(op, {12, 16}, 2).tracked();
    const auto product = in_blocks ? blocked_product(a, b, 4) : op.matmul(a, b);
    product.backward(integers(op, {8, 16}, 3));
    return std::array{product.to_vector(), a.gradient().to_vector(), b.gradient().to_vector()};
  };
  CHECK(results(true) == results(false));
}

TEMPLATE_TEST_CASE("references are sliced, written, added to and viewed", "", Cpu, Reference) {
  using B = TestType;
  const Op<B> op;
  const auto x = op.upload({1.0F, 2.0F, 3.0F, 4.0F}, {1, 4});
  const BlockKernel<B> kernel{.outputs = {{{2, 4}}, {{1, 4}}}, .body = [](const Blocks<B>& blocks) {
                                const Ref<B>& out = blocks.outputs[0];
                                out.write(blocks.inputs[0].read());
                                const Tensor<B> before = out.read();
                                out.slice(0, 1, 1).slice(1, blocks.scalar(0), 2).add(10);
                                const Ref<B> bits = out.slice(-1, 0, 1).as(DType::u32);
                                bits.write(blocks.op.bit_or(bits.read(), 0x80000000U));
                                blocks.outputs[1].write(blocks.op.slice(before, 0, 1, 1));
                              }};
  const auto outputs = op.block_call(kernel, {x}, {9});
  CHECK(outputs[0].to_vector() == Values{-1, 2, 3, 4, -1, 2, 13, 14});
  CHECK(outputs[1].to_vector() == Values{1, 2, 3, 4});
  CHECK(x.to_vector() == Values{1, 2, 3, 4});
}

TEMPLATE_TEST_CASE("a block that is visited again keeps its sum, and one that is never visited is zero", "", Cpu,
                   Reference) {
  using B = TestType;
  const Op<B> op;
  const BlockSpec each{Shape{2, 1}, [](const GridPoint& at) { return BlockIndex{0, at[0]}; }};
  const BlockSpec by_parity{Shape{2, 1}, [](const GridPoint& at) { return BlockIndex{0, at[0] % 2}; }};
  const BlockKernel<B> kernel{.grid = {5},
                              .sequential_axes = 1,
                              .inputs = {each},
                              .outputs = {{{2, 3}, DType::i32, by_parity}},
                              .body = [](const Blocks<B>& blocks) { blocks.outputs[0].add(blocks.inputs[0].read()); }};
  CHECK(op.block_call(kernel, {op.reshape(op.iota({10}, 0), {2, 5})})[0].to_vector() == Values{6, 4, 0, 21, 14, 0});
}

TEST_CASE("a block kernel's random numbers are the same on any backend and threads, and in its gradient rule") {
  const auto dropped = []<Backend B>(B& backend) {
    const Op op(backend);
    op.seed(5);
    const Shape shape{16, 8};
    BlockKernel<B> kernel{.grid = {8},
                          .inputs = {row_blocks(2, shape)},
                          .outputs = {{shape, DType::f32, row_blocks(2, shape)}},
                          .body = [](const Blocks<B>& blocks) {
                            blocks.outputs[0].write(blocks.op.dropout(blocks.inputs[0].read(), 0.5));
                          }};
    kernel.gradient = [forward = kernel](const BlockBackward<B>& back) {
      const Tensor<B> first = back.op.block_call(forward, back.gradients)[0];
      return std::vector{(first + back.op.block_call(forward, back.gradients)[0]) / 2};
    };
    const auto x = op.full(shape, 1).tracked();
    const auto y = op.block_call(kernel, {x})[0];
    op.sum(y).backward();
    CHECK(x.gradient().to_vector() == y.to_vector());
    return y.to_vector();
  };
  Cpu one({.threads = 1}), three({.threads = 3});
  Reference reference;
  const Values values = dropped(one);
  CHECK(values == dropped(three));
  CHECK(values == dropped(reference));
  CHECK_FALSE(std::equal(values.begin(), values.begin() + 16, values.begin() + 16));
}

TEST_CASE("blocks that overrun and outputs that race are refused before anything runs") {
  const Op<Cpu> op;
  const auto x = op.zeros({6, 4});
  bool has_run = false;
  const auto call = [&](const Shape& grid, const BlockSpec& input, const BlockSpec& output, int sequential_axes = 0) {
    op.block_call({.name = "mine",
                   .grid = grid,
                   .sequential_axes = sequential_axes,
                   .inputs = {input},
                   .outputs = {{x.shape(), DType::f32, output}},
                   .body = [&](const Blocks<Cpu>&) { has_run = true; }},
                  {x});
  };
  const BlockSpec pairs = row_blocks(2, x.shape());
  CHECK_THROWS_WITH(call({2}, row_blocks(4, x.shape()), pairs),
                    ContainsSubstring("mine: blocks of [4, 4] would overrun axis 0 of input 0"));
  CHECK_THROWS_WITH(call({4}, {}, pairs), ContainsSubstring("the point (3) would overrun output 0"));
  CHECK_THROWS_WITH(call({3}, pairs, {}), ContainsSubstring("the points (0) and (1) would race"));
  CHECK_THROWS_WITH(call({3, 2}, pairs, pairs), ContainsSubstring("the points (0, 0) and (0, 1) would race"));
  CHECK_THROWS_WITH(call({3}, {Shape{2}}, pairs), ContainsSubstring("do not have the rank"));
  CHECK_THROWS_WITH(call({3}, pairs, pairs, 2), ContainsSubstring("2 sequential axes"));
  call({0}, pairs, pairs);
  CHECK_FALSE(has_run);
  call({1, 2}, pairs, pairs, 1);
  CHECK(has_run);
}

TEMPLATE_TEST_CASE("a body cannot change an input in place, whatever its blocks", "", Cpu, Reference) {
  using B = TestType;
  const Op<B> op;
  const auto x = op.zeros({2, 2});
  for (const Shape& block : {Shape{2, 2}, {1, 2}, {2, 1}}) {
    const BlockKernel<B> kernel{.inputs = {{block}}, .outputs = {{}}, .body = [&](const Blocks<B>& blocks) {
                                  blocks.op.assign(blocks.inputs[0].read(), blocks.op.full(block, 1));
                                }};
    CHECK_THROWS_WITH(op.block_call(kernel, {x}), ContainsSubstring("const memory"));
  }
  op.assign(x, x + 2);
  CHECK(x.to_vector() == Values{2, 2, 2, 2});
}

TEST_CASE("a mistake in a kernel's body is an error, after which the backend still works") {
  Cpu cpu({.threads = 2});
  const Op op(cpu);
  const auto x = op.full({4, 2}, 1);
  const auto call = [&](decltype(Kernel::body) body, const Tensor<Cpu>& input) {
    return op.block_call({.grid = {4},
                          .inputs = {row_blocks(1, x.shape())},
                          .outputs = {{x.shape(), DType::f32, row_blocks(1, x.shape())}},
                          .body = std::move(body)},
                         {input})[0];
  };
  const auto row = op.zeros({1, 2});
  const auto copy = [](const Blocks<Cpu>& b) { b.outputs[0].write(b.inputs[0].read()); };
  CHECK_THROWS_WITH(call([](const Blocks<Cpu>& b) { b.inputs[0].write(0); }, x),
                    ContainsSubstring("an input cannot be written"));
  CHECK_THROWS_WITH(call([](const Blocks<Cpu>& b) { b.outputs[0].write(b.op.zeros({3})); }, x),
                    ContainsSubstring("does not fit"));
  CHECK_THROWS_WITH(call([](const Blocks<Cpu>& b) { b.outputs[0].slice(1, 1, 2).write(0); }, x),
                    ContainsSubstring("do not lie inside"));
  CHECK_THROWS_WITH(call([](const Blocks<Cpu>& b) { b.scalar(0); }, x), ContainsSubstring("asks for scalar 0"));
  CHECK_THROWS_WITH(call([&](const Blocks<Cpu>& b) { b.outputs[0].write(row); }, x),
                    ContainsSubstring("pass it as an input"));
  CHECK_THROWS_WITH(call([&](const Blocks<Cpu>& b) { b.outputs[0].write(row + 1); }, x),
                    ContainsSubstring("from outside"));
  CHECK_THROWS_WITH(call([&](const Blocks<Cpu>&) { blocked_softmax(x, 1); }, x), ContainsSubstring("from outside"));
  CHECK_THROWS_WITH(call(copy, x.tracked()), ContainsSubstring("no gradient rule"));
  CHECK(call(copy, x).to_vector() == x.to_vector());
}

}  // namespace quern::test::block_kernel
