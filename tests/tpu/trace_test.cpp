// What is traced, compiled, cached and donated.
#include <catch2/generators/catch_generators.hpp>
#include <fstream>
#include <iterator>

#include "quern/backend/tpu.hpp"
#include "support/block_kernels.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"

namespace quern::test::tpu_trace {

using Floats = std::vector<float>;

TEST_CASE("ops run as one program, when a result is needed") {
  Tpu tpu;
  const Op op(tpu);
  const auto x = op.upload({1.0F, 2.0F}, {2});
  const auto doubled = x + x;
  const auto total = op.sum(doubled * x);
  CHECK(x.to_vector() == Floats{1, 2});
  CHECK(tpu.statistics().executions == 0);
  CHECK(total.item() == 10);
  CHECK(doubled.to_vector() == Floats{2, 4});
  tpu.synchronize();
  CHECK(tpu.statistics().executions == 1);
}

TEST_CASE("a program is cached by its ops, shapes and constants, and not by its data or by dropped results") {
  Tpu tpu;
  const Op op(tpu);
  const auto compiles = [&](const Tensor<Tpu>& result, const Floats& expected) {
    const Index before = tpu.statistics().compilations;
    CHECK(result.to_vector() == expected);
    return tpu.statistics().compilations > before;
  };
  const auto a = op.upload({1.0F, 2.0F, 3.0F, 4.0F}, {2, 2});
  const auto b = op.upload({5.0F, 6.0F, 7.0F, 8.0F}, {2, 2});
  CHECK(compiles(a * 2, {2, 4, 6, 8}));
  CHECK_FALSE(compiles(b * 2, {10, 12, 14, 16}));
  static_cast<void>(op.exp(b));
  CHECK_FALSE(compiles(a * 2, {2, 4, 6, 8}));
  CHECK(compiles(a * 3, {3, 6, 9, 12}));
  CHECK(compiles(a + 3, {4, 5, 6, 7}));
  CHECK(compiles(a - b, {-4, -4, -4, -4}));
  CHECK_FALSE(compiles(b - a, {4, 4, 4, 4}));
  CHECK(compiles(op.subtract(a, a), {0, 0, 0, 0}));
  CHECK(compiles(op.sum(a, {.axis = 0}), {4, 6}));
  CHECK(compiles(op.sum(a, {.axis = 1}), {3, 7}));
  CHECK(compiles(op.sum(op.reshape(a, {4, 1}), {.axis = 1}), {1, 2, 3, 4}));
}

TEST_CASE("a block kernel is one program, which serves any value of a scalar in its body") {
  Tpu tpu;
  const auto x = Op(tpu).upload({1.0F, 2.0F, 3.0F, 4.0F, 5.0F, 6.0F}, {2, 3});
  CHECK(blocked_roll(x, 1, 1, 1).to_vector() == Floats{6, 4, 5, 3, 1, 2});
  CHECK(tpu.statistics().executions == 1);
  CHECK(blocked_roll(x, 1, 2, 1).to_vector() == Floats{5, 6, 4, 2, 3, 1});
  CHECK(tpu.statistics().compilations == 1);
}

TEST_CASE("each dropout draws Cpu's mask, from one program") {
  Tpu tpu;
  Cpu cpu;
  const auto mask = []<Backend B>(B& backend) {
    return Op(backend).dropout(Op(backend).full({101}, 1), 0.5).to_vector();
  };
  for (int draw = 0; draw < 3; ++draw) CHECK(mask(tpu) == mask(cpu));
  CHECK(tpu.statistics().compilations == 1);
}

TEST_CASE("the cache drops the program that has been idle longest") {
  Tpu tpu({.cached_programs = 2});
  const auto x = Op(tpu).upload({1.0F}, {});
  for (const int factor : {2, 3, 2, 4, 2}) CHECK((x * factor).item() == factor);
  CHECK(tpu.statistics().compilations == 3);
  CHECK((x * 3).item() == 3);
  CHECK(tpu.statistics().compilations == 4);
}

TEST_CASE("a tensor that changes is donated, and what read it before keeps the old values") {
  Tpu tpu;
  const Op op(tpu);
  const auto x = op.upload({1.0F, 2.0F, 3.0F, 4.0F}, {4});
  const auto copy = op.cast(x, DType::f32);
  op.update_slice(op.reshape(x, {2, 2}), op.reshape(op.slice(x, 0, 0, 2), {1, 2}), 0, 1);
  CHECK(x.to_vector() == Floats{1, 2, 1, 2});
  CHECK(copy.to_vector() == Floats{1, 2, 3, 4});
  CHECK(tpu.statistics().donated_bytes == 16);

  const auto before = x * 2;
  const Floats fresh{7, 8, 9, 10};
  tpu.write(op.input("test", x), std::as_bytes(std::span(fresh)).data());
  op.assign(x, x + before);
  CHECK(x.to_vector() == Floats{9, 12, 11, 14});
  CHECK(before.to_vector() == Floats{2, 4, 2, 4});
}

TEST_CASE("converting a large model as it is loaded does not keep all its sources on the device") {
  Tpu tpu;
  const Op op(tpu);
  const Floats weights(Index{1} << 24, 1.5F);
  std::vector<Tensor<Tpu>> rounded;
  while (rounded.size() < 5) rounded.push_back(op.cast(op.upload(weights, {std::ssize(weights)}), DType::bf16));
  CHECK(tpu.statistics().executions == 1);
  for (const auto& tensor : rounded) CHECK(op.slice(tensor, 0, 99, 1).item() == 1.5);
}

TEST_CASE("a rounding to bf16 inside a program is kept") {
  Tpu tpu;
  const Op op(tpu);
  const auto x = op.upload({1.001F}, {});
  const auto lost = x - op.cast(op.cast(x, DType::bf16), DType::f32);
  CHECK(lost.item() == 1.001F - 1);
}

TEST_CASE("each new program is dumped, and states the precision of its f32 products") {
  const TempDir folder;
  Tpu tpu({.dump = folder / "programs"});
  const Op op(tpu);
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  const auto x = op.upload({1.0F, 2.0F}, {1, 2});
  for (int round = 0; round < 2; ++round) {
    const auto product = op.matmul(op.cast(x, dtype), op.cast(x, dtype), {.transpose_b = true, .dtype = DType::f32});
    CHECK(product.item() == 5);
  }
  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder / "programs"), {});
  REQUIRE(files.size() == 1);
  std::ifstream file(files[0]);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  CHECK_THAT(text, ContainsSubstring("stablehlo.dot_general"));
  CHECK((text.find("HIGHEST") == std::string::npos) == (dtype == DType::bf16));
}

TEST_CASE("attention and the loss need memory in proportion to the length") {
  Tpu tpu({.block = 128});
  const Op op(tpu);
  const auto attention = [&](Index length) {
    const auto x = normal_tensor(op, {1, length, 1, 8}, 1).tracked();
    op.sum(op.sliding_attention_batch(x, x, x)).backward();
    tpu.synchronize();
    return tpu.statistics().scratch_bytes;
  };
  const auto loss = [&](Index length) {
    const auto x = normal_tensor(op, {length, 8}, 1).tracked();
    op.linear_cross_entropy(x, x, op.iota({length}, 0)).backward();
    tpu.synchronize();
    return tpu.statistics().scratch_bytes;
  };
  // Four times the length, and for the loss also the vocabulary. Whole matrices would take 16 times as much, 64 MiB.
  for (const auto& [small, large] : {std::pair(attention(1024), attention(4096)), std::pair(loss(1024), loss(4096))}) {
    CAPTURE(small, large);
    CHECK(small > 0);
    CHECK(large < 5 * small);
    CHECK(large < 4096 * 4096 * 4 / 8);
  }
}

}  // namespace quern::test::tpu_trace
