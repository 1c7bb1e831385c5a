// The experts of Qwen3-30B-A3B beside a dense layer of their active size, and the recurrent layers of Qwen3.5-0.8B and
// LFM2-350M at two lengths.
#include <benchmark/benchmark.h>

#include <concepts>
#include <cstdint>
#include <vector>

#include "quern/nn/experts.hpp"
#include "quern/nn/mixers/gated_delta.hpp"
#include "quern/nn/mixers/short_convolution.hpp"
#include "support/measuring.hpp"

namespace quern::bench::hybrid_layers {

/// Calls layer(x, pass) for rows [tokens, width], and goes backward too if it trains.
template <std::invocable<const Tensor<Cpu>&, Index> Layer>
void time_passes(benchmark::State& state, ParameterFactory<Cpu>& make, Index width, bool trains, const Layer& layer) {
  const Op op(make.backend());
  const Index tokens = state.range(0);
  std::vector<Tensor<Cpu>> inputs(tokens == 1 ? 64 : 1);  // so that decoding does not find its experts in the cache
  for (Tensor<Cpu>& x : inputs) x = op.random_normal({tokens, width});
  Index passes = 0;
  const auto pass = [&] {
    const Tensor<Cpu>& x = inputs[++passes % std::ssize(inputs)];
    if (!trains) return benchmark::DoNotOptimize(layer(x, passes));
    layer(x.tracked(), passes).backward(x);
    for (const Parameter<Cpu>& parameter : make.parameters()) parameter.clear_gradient();
  };
  pass();
  for ([[maybe_unused]] const auto iteration : state) pass();
}

/// The arguments are the tokens, the bits (0 for f32), and whether it trains.
void feed_forward(benchmark::State& state, bool is_sparse) {
  constexpr Index width = 2048, hidden = 768, per_token = 8;
  const auto bits = static_cast<int>(state.range(1));
  const bool trains = state.range(2) != 0;
  Cpu cpu;
  const Op op(cpu);
  ModelOptions<Cpu> options{.frozen = !trains || bits > 0};
  options.weights = [&](const std::string&, const Shape& shape) { return op.multiply(op.random_normal(shape), 0.02); };
  options.quantized_weights = [&](const std::string& name, const Shape& shape) {
    if (bits == 0 || name == "mlp.gate") return QuantizedMatrix<Cpu>();
    const Tensor<Cpu> codes = op.cast(op.random_bits(shape.with(1, shape[1] * bits / 8)), DType::u8);
    return QuantizedMatrix<Cpu>{codes, op.full(shape.with(1, shape[1] / 64), 0.001, DType::f16), {}, bits, 64};
  };
  ParameterFactory<Cpu> make(options, cpu);
  if (is_sparse) {
    const Experts<Cpu> experts(make, "", width, {.count = 128, .per_token = per_token, .hidden = hidden});
    return time_passes(state, make, width, trains,
                       [&](const Tensor<Cpu>& x, Index) { return experts(x, experts.route(x)); });
  }
  // In decoding, as many dense layers take turns as have the experts' bytes.
  std::vector<FeedForward<Cpu>> layers;
  while (std::ssize(layers) < (state.range(0) == 1 ? 16 : 1))
    layers.emplace_back(make, "mlp", width, FeedForwardSpec{per_token * hidden});
  time_passes(state, make, width, trains,
              [&](const Tensor<Cpu>& x, Index pass) { return layers[pass % std::ssize(layers)](x); });
}

/// The arguments are the tokens of one sequence, and whether it trains.
template <std::derived_from<detail::Mixer<Cpu>> Mixer, class Spec>
  requires std::convertible_to<Spec, MixerSpec>
void time_mixer(benchmark::State& state, const Spec& spec) {
  constexpr Index width = 1024;
  const bool trains = state.range(1) != 0;
  Cpu cpu;
  ParameterFactory<Cpu> make({.frozen = !trains}, cpu);
  const Mixer mixer(make, "mixer", width, spec, 0);
  time_passes(state, make, width, trains, [&](const Tensor<Cpu>& x, Index) {
    return mixer.output(mixer.mix(x, {.sequences = 1, .length = state.range(0)}), {});
  });
}

void gated_delta(benchmark::State& state) { time_mixer<GatedDelta<Cpu>>(state, GatedDeltaSpec{16, 16, 128, 128}); }
void short_convolution(benchmark::State& state) { time_mixer<ShortConvolution<Cpu>>(state, ShortConvolutionSpec{}); }

const std::vector<std::vector<std::int64_t>> reading{{1, 256, 1024, 4096}, {0, 4}, {0}},
    training{{1024, 4096}, {0, 4}, {1}};
const std::vector<std::vector<std::int64_t>> lengths{{1000, 10000}, {0, 1}};

BENCHMARK_CAPTURE(feed_forward, experts, true)->ArgsProduct(reading)->ArgsProduct(training)->UseRealTime();
BENCHMARK_CAPTURE(feed_forward, dense, false)->ArgsProduct(reading)->ArgsProduct(training)->UseRealTime();
BENCHMARK(gated_delta)->ArgsProduct(lengths)->UseRealTime();
BENCHMARK(short_convolution)->ArgsProduct(lengths)->UseRealTime();

}  // namespace quern::bench::hybrid_layers
