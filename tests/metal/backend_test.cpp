// What the conformance suite does not see of the Metal backend: its errors, its objects, its memory and its queue.
#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "metal/emulator/machine.hpp"
#include "quern/backend/metal.hpp"
#include "quern/core/random.hpp"
#include "support/catch.hpp"
#include "support/gpu_fallbacks.hpp"

namespace quern::test::metal_backend {

using emulator::mac;

/// Every test also ends with no object left.
struct FreshMac {
  FreshMac() { mac() = {}; }
  ~FreshMac() {  // NOLINT(bugprone-exception-escape)
    mac() = {};
    CHECK(emulator::live_objects() == 0);
  }
};

Tensor<Metal> normal(const Op<Metal>& op, const Shape& shape, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values(shape.size());
  for (float& value : values) value = static_cast<float>(random.normal());
  return op.upload(values, shape);
}

/// A product, attention and a norm, with their gradients.
std::vector<float> layer_gradient(const Op<Metal>& op, Index rows = 40) {
  const Tensor<Metal> weight = normal(op, {24, 24}, 1).tracked();
  const Tensor<Metal> heads = op.reshape(op.linear(normal(op, {rows, 24}, 2), weight), {1, rows, 2, 12});
  op.sum(op.rms_norm_batch(op.sliding_attention_batch(heads, heads, heads))).backward();
  return weight.gradient().to_vector();
}

TEST_CASE("only the kernels that the manual lists run on their fallbacks") {
  CHECK(fallbacks_of<Metal>() == documented_gpu_fallbacks);
}

TEST_CASE_METHOD(FreshMac, "every kernel's name resolves, once, and no other does") {
  Metal gpu;
  const std::vector<std::string> names = Metal::kernel_names();
  CHECK(names.size() == emulator::functions().size());
  CHECK(mac().pipelines == 0);
  for (int round = 0; round < 2; ++round) {
    for (const std::string& name : names) gpu.prepare_kernel(name);
  }
  layer_gradient(Op<Metal>(gpu));
  CHECK(mac().pipelines == std::ssize(names));
  CHECK_THROWS_WITH(gpu.prepare_kernel("Nrom"), ContainsSubstring("no kernel named \"Nrom\""));
  for (const std::string& name : {std::string(), std::string("Fill\xFF"), std::string("Fill\0s", 6)}) {
    CHECK_THROWS_AS(gpu.prepare_kernel(name), InputError);
  }
}

TEST_CASE_METHOD(FreshMac, "a Mac that cannot run the backend says why") {
  CHECK_THROWS_WITH(Metal({.memory_limit = -1}), ContainsSubstring("must not be negative"));
  mac() = GENERATE(emulator::Mac{.gpus = 0}, emulator::Mac{.gpus = 2, .family = 0}, emulator::Mac{.macos = 12});
  CHECK_THROWS_AS(Metal(), NoDeviceError);
  CHECK_THROWS_WITH(Metal(), ContainsSubstring(mac().gpus == 0 ? "found none" : "found Emulated GPU") &&
                                 ContainsSubstring("an M1 or later under macOS 13"));
}

TEST_CASE_METHOD(FreshMac, "fast math is off under an older macOS too") {
  mac().macos = 13;  // The mock stops the program if it is not, or if a later method is called.
  Metal gpu;
  CHECK(Op<Metal>(gpu).full({}, 3).item() == 3);
}

TEST_CASE_METHOD(FreshMac, "whatever Metal refuses becomes an exception") {
  using Refusal = std::pair<const char*, const char*>;
  const auto [selector, text] =
      GENERATE(Refusal{"newLibraryWithSource:options:error:", "compile quern's kernels: a planted error"},
               Refusal{"newComputePipelineStateWithFunction:error:", "build the kernel Fill: a planted error"},
               Refusal{"newCommandQueue", "make a command queue"}, Refusal{"commandBuffer", "start a command buffer"},
               Refusal{"computeCommandEncoder", "start a command buffer"},
               Refusal{"newBufferWithLength:options:", "out of memory"});
  mac().refused = selector;
  std::optional<Metal> gpu;
  CHECK_THROWS_WITH(Op<Metal>(gpu.emplace()).full({3}, 1), ContainsSubstring(text));
  mac().refused.clear();
  if (gpu) CHECK(Op<Metal>(*gpu).full({}, 1).item() == 1);
}

TEST_CASE_METHOD(FreshMac, "a command buffer that fails is thrown by the next read, and by all later work") {
  Metal gpu;
  const Op<Metal> op(gpu);
  const Tensor<Metal> x = op.full({}, 1);
  const bool lacks_memory = GENERATE(false, true);
  mac().command_error = lacks_memory ? 8 : 2;
  CHECK_THROWS_WITH(x.item(), ContainsSubstring("tensors are lost: a planted error"));
  mac().command_error = 0;
  if (lacks_memory) CHECK_THROWS_AS(x.item(), OutOfMemoryError);
  if (!lacks_memory) CHECK_THROWS_AS(x.item(), SystemError);
  CHECK_THROWS_AS(x + x, Error);
  CHECK_THROWS_AS(gpu.end_step(), Error);
}

TEST_CASE_METHOD(FreshMac, "the size of a group comes from its pipeline") {
  std::vector<std::vector<float>> gradients;
  for (const int most : {1024, 140}) {
    mac().most_threads = most;
    Metal gpu;
    const Op<Metal> op(gpu);
    const Tensor<Metal> ones = op.full({5000}, 1);
    CHECK(mac().last_threads == (most == 140 ? 128 : 256));
    CHECK(ones.to_vector() == std::vector<float>(5000, 1));
    gradients.push_back(layer_gradient(op));
    if (most == 140) CHECK_THROWS_WITH(op.global_norm({ones}), ContainsSubstring("SumSquares at most 128 threads"));
  }
  CHECK(gradients[0] == gradients[1]);
  mac().simd_width = 64;
  Metal gpu;
  CHECK_THROWS_WITH(gpu.prepare_kernel("Fill"), ContainsSubstring("SIMD-groups of 64"));
}

TEST_CASE_METHOD(FreshMac, "products and attention run on matrices, but for a few rows") {
  Metal gpu;
  const Op<Metal> op(gpu);
  const Index rows = GENERATE(3, 40);
  layer_gradient(op, rows);
  for (const char* name : {"TiledAttention_32", "TiledQueryGradient_32", "TiledKeyGradient_32"}) {
    CHECK(mac().dispatches[name] == (rows == 40 ? 1 : 0));
  }
  CHECK(mac().dispatches["RowProducts"] == (rows == 40 ? 0 : 1));
  CHECK(mac().dispatches["TiledProduct"] == (rows == 40 ? 2 : 1));
}

TEST_CASE_METHOD(FreshMac, "many dispatches share a command buffer, and steps neither wait nor take memory") {
  Metal gpu;
  const Op<Metal> op(gpu);
  Tensor<Metal> sum = op.full({2000}, 0);
  std::int64_t buffers = 0;
  for (int step = 1; step <= 10; ++step) {
    // Each upload lands where the one before it was, while that one's reader is still queued.
    for (int i = 0; i < 40; ++i) sum = sum + op.upload(std::vector<float>(2000, static_cast<float>(i)), {2000});
    gpu.end_step();
    if (step == 1) buffers = mac().buffers;
  }
  CHECK(mac().waits == 0);
  CHECK(mac().commits == 20);
  CHECK(mac().buffers == buffers);
  CHECK(sum.to_vector() == std::vector<float>(2000, 10 * 780));
}

TEST_CASE_METHOD(FreshMac, "the host stays a bounded way ahead") {
  Metal gpu;
  const Op<Metal> op(gpu);
  Tensor<Metal> sum = op.full({}, 0);
  for (int step = 0; step < 100; ++step) {
    sum = sum + op.full({}, 1);
    gpu.end_step();
  }
  CHECK(mac().waits == 100 - 32);
  // Every third of these finds the staging buffer full.
  for (int i = 0; i < 7; ++i) {
    const Tensor<Metal> large = op.upload(std::vector<float>(800'001, static_cast<float>(i)), {800'001});
    sum = sum + op.sum(op.slice(large, 0, 800'000, 1));
  }
  CHECK(sum.item() == 121);
}

TEST_CASE_METHOD(FreshMac, "running out of memory names the sizes, and the backend goes on") {
  const bool capped = GENERATE(false, true);
  if (!capped) mac().memory = 24 << 20;  // of which uploads take 8
  Metal gpu({.memory_limit = capped ? 16 << 20 : 0});
  const Op<Metal> op(gpu);
  op.empty({9 << 20}, DType::u8);  // leaves a buffer that is too small, and must go
  const Tensor<Metal> held = op.empty({10 << 20}, DType::u8);
  CHECK_THROWS_AS(op.empty({7 << 20}, DType::u8), OutOfMemoryError);
  CHECK_THROWS_WITH(op.empty({7 << 20}, DType::u8),
                    ContainsSubstring(capped ? "7 MiB more were needed, with 10 MiB in use under a limit of 16 MiB"
                                             : "7 MiB more were needed, with 10 MiB in use;"));
  CHECK_THROWS_WITH(op.empty({Index{9} << 30}, DType::u8), ContainsSubstring("a buffer holds at most 8192 MiB"));
  CHECK(op.sum(op.full({1000}, 2)).item() == 2000);
  gpu.trim_memory();
  CHECK(gpu.memory().in_use == 10 << 20);
  CHECK(gpu.memory().reserved == 10 << 20);
}

TEST_CASE_METHOD(FreshMac, "tensors never overlap, and freed neighbours join") {
  Metal gpu;
  const Op<Metal> op(gpu);
  Random random(5);
  std::vector<Tensor<Metal>> held(50);
  for (int round = 0; round < 400; ++round) {
    const Index slot = static_cast<Index>(random.below(50));
    held[slot] = op.full({1 + static_cast<Index>(random.below(3000))}, static_cast<double>(slot));
  }
  for (Index slot = 0; slot < 50; ++slot) {
    const std::vector<float> values = held[slot].to_vector();
    CHECK(std::ranges::count(values, static_cast<float>(slot)) == std::ssize(values));
  }
  held.clear();
  gpu.trim_memory();
  CHECK(gpu.memory().reserved == 0);
}

TEST_CASE_METHOD(FreshMac, "guards see a write past the end") {
  Metal gpu;
  gpu.guard_memory(true);
  for (const Index written : {10, 11}) {
    gpu.run(kernel::Fill{{gpu.allocate(DType::f32, {10}), DType::f32, {written}}, 1});
    CHECK(gpu.broken_guards() == written - 10);
  }
}

TEST_CASE_METHOD(FreshMac, "a tensor may outlive its backend, whose queued work ends first") {
  Tensor<Metal> kept;
  {
    Metal gpu;
    kept = Op<Metal>(gpu).full({3}, 1);
  }
  CHECK(mac().waits == 1);
  CHECK(emulator::live_objects() == 3);  // its buffer, the queue and the device
}

TEST_CASE_METHOD(FreshMac, "the functions that Metal lacks are within OpenCL's limits at every scale") {
  std::vector<float> inputs;
  for (int i = 0; i < 20'000; ++i) {
    const auto magnitude = static_cast<float>(i % 2 == 0 ? std::exp2(-40 + i * 0.0023) : i * 0.00021);
    inputs.insert(inputs.end(), {magnitude, -magnitude});
  }
  Metal gpu;
  const Op<Metal> op(gpu);
  const Tensor<Metal> x = op.upload(inputs, {std::ssize(inputs)});
  const auto worst_roundoffs = [&](const Tensor<Metal>& result, double (*exact)(double)) {
    const std::vector<float> values = result.to_vector();
    double worst = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const double wanted = exact(inputs[i]);
      if (std::isnan(wanted) != std::isnan(values[i])) return HUGE_VAL;
      if (std::isfinite(wanted)) worst = std::max(worst, std::abs(values[i] / wanted - 1) * 0x1p24);
    }
    return worst;
  };
  CHECK(worst_roundoffs(op.expm1(x), [](double value) { return std::expm1(value); }) <= 6);
  CHECK(worst_roundoffs(op.log1p(x), [](double value) { return std::log1p(value); }) <= 4);
  CHECK(worst_roundoffs(op.erf(x), [](double value) { return std::erf(value); }) <= 32);
}

}  // namespace quern::test::metal_backend
