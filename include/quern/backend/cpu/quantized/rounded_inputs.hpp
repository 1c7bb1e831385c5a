// Rounding the activations to 8 bits, in the same way for any number of rows.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <utility>

#include "quern/backend/cpu/quantized/weights.hpp"

namespace QUERN_CPU_NAMESPACE::quantized {

/// Uninitialised memory from the pool for `count` plain objects.
template <std::semiregular T>
class ScratchOf {
 public:
  ScratchOf(Context& context, Index count) : array_(context.temporary(DType::u8, {count, Index{sizeof(T)}})) {}
  T* data() const { return host_data<T>(array_); }

 private:
  Array array_;
};

/// A run of inputs as a step times levels in [-127, 127].
struct RoundedRun {
  std::int8_t levels[run_length];  ///< for 4-bit weights the even inputs and then the odd ones, as nibbles unpack
  float step;                      ///< not finite if an input is not
  float total;         ///< in a group's first run, the sum of the group's rounded inputs, which multiplies an offset
  std::int32_t start;  ///< what a ByteDot starts from, to take the code of zero off
};

/// Each lane plus the one that a dot product pairs it with.
template <int Partner, int... Lane>
Floats pair_sums(Floats x, std::integer_sequence<int, Lane...> /*lanes*/) {
  return x + Floats(__builtin_shufflevector(x.data, x.data, (Lane ^ Partner)...));
}

/// The magnitude that becomes the level 127, for `count` inputs.
template <int Bits, DotOfBytes Dot = ByteDot<Bits>>
  requires CodeWidth<Bits>
[[gnu::always_inline]] inline float largest_of(const float* x, Index count = run_length) {
  Ints magnitudes = 0;  // Compared as integers, NaN is the largest of all, and so is not lost.
#pragma GCC unroll 4
  for (Index at = 0; at < count; at += lanes) {
    magnitudes = xsimd::max(magnitudes, load_bytes(x + at) & 0x7FFFFFFF);
    if constexpr (requires { Dot::needs_small_pairs; }) {
      const Floats sums = pair_sums<8 / Bits>(Floats::load_unaligned(x + at), std::make_integer_sequence<int, lanes>());
      magnitudes = xsimd::max(magnitudes, xsimd::bitwise_cast<std::int32_t>(sums) & 0x7FFFFFFF);
    }
  }
  return std::bit_cast<float>(xsimd::reduce_max(magnitudes));
}

template <int Bits, DotOfBytes Dot = ByteDot<Bits>>
  requires CodeWidth<Bits>
void round_run(const float* x, float largest, int zero_code, RoundedRun& run) {
  const float inverse = largest > 0x1p-120F ? 127 / largest : 0;

  alignas(Ints) std::int32_t levels[run_length];
  Ints sums = 0;
#pragma GCC unroll 8
  for (Index at = 0; at < run_length; at += lanes) {
    // Adding 1.5 * 2^23 rounds to a whole number, which is then in the low bits.
    const Floats shifted = xsimd::fma(Floats::load_unaligned(x + at), Floats(inverse), Floats(0x1.8p23F));
    const Ints level = (xsimd::bitwise_cast<std::int32_t>(shifted) << 24) >> 24;
    level.store_aligned(levels + at);
    sums += level;
  }
  narrow_bytes(levels, Bits == 4, run.levels);
  const std::int32_t sum = xsimd::reduce_add(sums);
  run.step = largest / 127;
  run.total = run.step * static_cast<float>(sum);
  run.start = ((Dot::code_bias - zero_code) * sum) & Dot::start_bits;
}

/// Rounds `count` rows from `first` into [runs, count]. Rows past the product's last are zeros. Each `SharingRuns`
/// neighbouring runs get one step, and the first of them holds the sum of their starts.
template <int Bits, DotOfBytes Dot = ByteDot<Bits>, Index SharingRuns = 1>
  requires CodeWidth<Bits>
void round_rows(const QuantizedProduct& product, Index first, Index count, RoundedRun* runs) {
  const int zero_code = product.weights.zero_code;
  const Index within_group = (Index{1} << product.weights.run_shift()) - 1;
  for (Index row = first; row < first + count; ++row, ++runs) {
    float largest = 0;
    for (Index run = 0; run < product.inputs / run_length; ++run) {
      RoundedRun& target = runs[run * count];
      if (row >= product.rows) {
        target = {};
        continue;
      }
      const float* x = product.x + row * product.inputs + run * run_length;
      if (run % SharingRuns == 0) largest = largest_of<Bits, Dot>(x, SharingRuns * run_length);
      round_run<Bits, Dot>(x, largest, zero_code, target);
      if (run % SharingRuns != 0) runs[(run - run % SharingRuns) * count].start += target.start;
      if ((run & within_group) != 0) runs[(run & ~within_group) * count].total += target.total;
    }
  }
}

}  // namespace QUERN_CPU_NAMESPACE::quantized
