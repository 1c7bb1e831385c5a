// A chain of eight elementwise ops on arrays of 128 MiB, op by op and as a block kernel.
#include <benchmark/benchmark.h>

#include "support/measuring.hpp"

namespace quern::bench::block_kernel {

using Array = Tensor<Cpu>;

constexpr Index elements = Index{1} << 25;

/// Each op but the first writes over the last result, so op by op it allocates once.
Array chain(const Op<Cpu>& op, const Array& x, const Array& y) {
  return op.maximum((op.abs(x * y + 1) * x - y) * 0.5 + x, 0);
}

void chain_unfused(benchmark::State& state) {
  const Op<Cpu> op;
  const Array x = op.random_uniform({elements}), y = op.random_uniform({elements});
  chain(op, x, y);
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(chain(op, x, y));
}

void chain_in_blocks(benchmark::State& state) {
  const Op<Cpu> op;
  const Array x = op.random_uniform({elements}), y = op.random_uniform({elements});
  const BlockSpec runs{Shape{state.range(0)}, [](const GridPoint& at) { return BlockIndex{at[0]}; }};
  const BlockKernel<Cpu> kernel{
      .grid = {elements / state.range(0)},
      .inputs = {runs, runs},
      .outputs = {{x.shape(), DType::f32, runs}},
      .body = [](const Blocks<Cpu>& blocks) {
        blocks.outputs[0].write(chain(blocks.op, blocks.inputs[0].read(), blocks.inputs[1].read()));
      }};
  op.block_call(kernel, {x, y});
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(op.block_call(kernel, {x, y}));
}

BENCHMARK(chain_unfused)->UseRealTime()->Unit(benchmark::kMillisecond);
BENCHMARK(chain_in_blocks)->RangeMultiplier(2)->Range(4096, 131072)->UseRealTime()->Unit(benchmark::kMillisecond);

}  // namespace quern::bench::block_kernel
