// The causal depthwise convolution. Vectors lie along the channels, and the few rows that a token sees stay in the
// cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/backend/cpu/array/transpose.hpp"
#include "quern/backend/cpu/floats.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace QUERN_CPU_NAMESPACE {

class Convolution {
 public:
  Convolution(Context& context, const Array& x, const Array& weight, const Array& positions)
      : length(x.shape[1]),
        channels(x.shape[2]),
        tokens(x.shape[0] * length),
        taps(weight.shape[1]),
        positions_(host_data<std::int32_t>(positions)),
        by_tap_(arrays::transposed(context, WideInput(context, weight).array(), 1, channels, taps)) {}

  /// How far back a token sees.
  Index reach(Index token) const {
    return std::min({taps - 1, token % length, positions_ != nullptr ? std::max<Index>(positions_[token], 0) : length});
  }

  /// Each token's row of `out` is the optional bias, plus weighted rows of `x`: those that it sees or, `backward`,
  /// those that see it.
  void mix(Context& context, const Array& out, const Array& x, const float* bias, bool backward) const {
    for_each_range_of(x.dtype, context, tokens, items_per_task(channels),
                      [&]<StoredFloat T>(T, Index first, Index last, int) {
                        std::vector<Term<T>> terms;
                        for (Index token = first; token < last; ++token) {
                          terms.clear();
                          for (Index distance = 0; distance < taps; ++distance) {
                            const Index later = backward ? token + distance : token;
                            if (later >= tokens || reach(later) < distance) continue;
                            terms.push_back({host_data<T>(x) + (backward ? later : token - distance) * channels,
                                             host_data<float>(by_tap_) + (taps - 1 - distance) * channels});
                          }
                          sum_terms<T>(terms, bias, host_data<T>(out) + token * channels);
                        }
                      });
  }

  const Index length, channels, tokens, taps;

 private:
  template <StoredFloat T>
  struct Term {
    const T* row;
    const float* weights;
  };

  template <StoredFloat T>
  void sum_terms(std::span<const Term<T>> terms, const float* bias, T* out) const {
    for_each_vector(channels, [=](auto vector) {
      Floats sum = bias != nullptr ? vector.load(bias) : Floats(0.0F);
      for (const auto& [row, weights] : terms) sum = xsimd::fma(load(vector, row), vector.load(weights), sum);
      store(vector, out, sum);
    });
  }

  const std::int32_t* positions_;
  Array by_tap_;
};

inline void execute(Context& context, const kernel::CausalConvolution& work) {
  if (work.x.size() == 0) return;
  const WideInput bias(context, work.bias);
  Convolution(context, work.x, work.weight, work.positions).mix(context, work.out, work.x, bias.data(), false);
}

inline void execute(Context& context, const kernel::CausalConvolutionBackward& work) {
  if (work.weight_gradient) std::fill_n(host_data<float>(work.weight_gradient), work.weight.size(), 0.0F);
  if (work.x.size() == 0) return;
  const Convolution shape(context, work.x, work.weight, work.positions);
  if (work.x_gradient) shape.mix(context, work.x_gradient, work.gradient, nullptr, true);
  if (!work.weight_gradient) return;

  // A sum for each fixed run of tokens, so that the order of addition does not depend on the threads.
  const Index channels = shape.channels, taps = shape.taps, run = std::max<Index>(128, 16 * taps);
  const Scratch partial(context, taps * channels, ceil_div(shape.tokens, run));
  for_each_range_of(work.x.dtype, context, shape.tokens, run, [&]<StoredFloat T>(T, Index first, Index last, int) {
    std::fill_n(partial[first / run], taps * channels, 0.0F);
    for (Index token = first; token < last; ++token) {
      const T* gradient = host_data<T>(work.gradient) + token * channels;
      for (Index distance = shape.reach(token); distance >= 0; --distance) {
        const T* x = host_data<T>(work.x) + (token - distance) * channels;
        float* sums = partial[first / run] + (taps - 1 - distance) * channels;
        for_each_vector(channels, [=](auto vector) {
          vector.store(sums, xsimd::fma(load(vector, gradient), load(vector, x), vector.load(sums)));
        });
      }
    }
  });
  float* total = partial[0];
  for (Index part = 1; part < ceil_div(shape.tokens, run); ++part) {
    for_each_vector(taps * channels, [=, sums = partial[part]](auto vector) {
      vector.store(total, vector.load(total) + vector.load(sums));
    });
  }
  for (Index at = 0; at < taps * channels; ++at)
    host_data<float>(work.weight_gradient)[at % channels * taps + at / channels] = total[at];
}

}  // namespace QUERN_CPU_NAMESPACE
