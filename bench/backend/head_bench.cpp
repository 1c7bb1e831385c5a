// The output head of SmolLM2-135M on 2,048 tokens, forward and backward: the fused loss, and capped log-probabilities.
#include <benchmark/benchmark.h>

#include "support/measuring.hpp"

namespace quern::bench::head {

constexpr Index tokens = 2048, width = 576, vocab = 49152;

void output_head(benchmark::State& state, bool scores_tokens, bool trains) {
  Cpu cpu;
  const Op op(cpu);
  const auto x = op.random_normal({tokens, width}), weight = op.random_normal({vocab, width}) * 0.05;
  const auto labels = op.iota({tokens}, 0), upstream = op.random_normal({tokens});
  const Index operands = cpu.memory().in_use;
  const auto pass = [&] {
    const auto head = trains ? weight.tracked() : weight;
    if (!scores_tokens) return op.linear_cross_entropy(x.tracked(), head, labels).backward();
    op.linear_log_probabilities(x.tracked(), head, labels, {.temperature = 0.7, .cap = 30}).backward(upstream);
  };
  pass();
  for ([[maybe_unused]] const auto iteration : state) pass();
  state.counters["MB"] = static_cast<double>(cpu.memory().peak - operands) / 1e6;
}

BENCHMARK_CAPTURE(output_head, loss, false, true)->UseRealTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(output_head, log_probabilities, true, true)->UseRealTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(output_head, frozen_loss, false, false)->UseRealTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(output_head, frozen_log_probabilities, true, false)->UseRealTime()->Unit(benchmark::kMillisecond);

}  // namespace quern::bench::head
