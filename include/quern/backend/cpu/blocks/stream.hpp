// Streaming GGUF's blocks past a few rows of inputs that are rounded to 8 bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "quern/backend/cpu/blocks/unpack.hpp"
#include "quern/backend/cpu/quantized/rounded_inputs.hpp"

namespace QUERN_CPU_NAMESPACE::blocks {

/// One row of rounded inputs. `steps` and `totals` have an entry for each group of weights.
struct RoundedRow {
  std::int8_t* levels;
  float *steps, *totals;

  static Index floats_for(Index inputs) { return round_up(inputs / 4 + inputs / 8, line_floats); }

  /// Rounds `x` into `space`.
  static RoundedRow of(const float* x, Index inputs, Index group, float* space) {
    const RoundedRow row{reinterpret_cast<std::int8_t*>(space), space + inputs / 4, space + inputs / 4 + inputs / 16};
    for (Index first = 0; first < inputs; first += quantized::run_length) {
      quantized::RoundedRun run;
      quantized::round_run<8>(x + first, quantized::largest_of<8>(x + first), 0, run);
      std::memcpy(row.levels + first, run.levels, sizeof run.levels);
      for (Index at = 0; at < quantized::run_length; at += group) {
        row.steps[(first + at) / group] = run.step;
        row.totals[(first + at) / group] =
            group == quantized::run_length
                ? run.total
                : run.step * static_cast<float>(std::accumulate(run.levels + at, run.levels + at + 16, 0));
      }
    }
    return row;
  }
};

/// In each lane, the sum of four products of a code and an input. Unsigned codes are below 64.
template <bool Signed>
[[gnu::always_inline]] inline Sums dot(Words codes, Words inputs) {
#ifdef __AVX2__
  const __m256i pairs =
      Signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes)), _mm256_sign_epi8(__m256i(inputs), __m256i(codes)))
             : _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
  return Sums(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Sums(vdotq_s32(vdupq_n_s32(0), int8x16_t(codes), int8x16_t(inputs)));
#else
  using Shorts [[gnu::vector_size(step)]] = std::int16_t;
  const auto even = [](Words bytes) { return Shorts(bytes << 8) >> 8; };
  const auto pairs = Words(even(codes) * even(inputs) + (Shorts(codes) >> 8) * (Shorts(inputs) >> 8));
  return (Sums(pairs << 16) >> 16) + (Sums(pairs) >> 16);
#endif
}

/// One row of inputs' running product with one row of weights.
template <int Layout>
  requires LayoutIndex<Layout>
struct RowProduct {
  static constexpr BlockLayout layout = block_layouts[Layout];
  static constexpr bool is_signed = layout.unsigned_zero() == 128;
  static constexpr float zero = is_signed ? 0 : layout.unsigned_zero();

  static constexpr int groups = layout.groups();

  using Factors = float[groups];

  /// Finds each group's factor, and adds what the offsets and the code of zero contribute.
  [[gnu::always_inline]] void start_block(const float* scales, const float* offsets, const float* steps,
                                          const float* totals, Factors& factors) {
    constexpr bool has_bias = layout.offset_sign != 0 || zero != 0;
    if constexpr (groups == 1) {
      factors[0] = *scales * *steps;
      if (has_bias) scalar_sum += (*offsets - *scales * zero) * *totals;
    } else {
#pragma GCC unroll 4
      for (int at = 0; at < groups; at += step_lanes) {
        const auto some_scales = load_vector<Reals>(scales + at);
        const Reals some_factors = some_scales * load_vector<Reals>(steps + at);
        std::memcpy(factors + at, &some_factors, step);
        if (has_bias)
          sums[1] += (load_vector<Reals>(offsets + at) - some_scales * zero) * load_vector<Reals>(totals + at);
      }
      asm("" : "+m"(factors));  // Broadcasts from memory are free, and those from a register are shuffles.
    }
  }

  template <int Part>
  [[gnu::always_inline]] void add(Words codes, const std::int8_t* levels, const Factors& factors) {
    constexpr int group = Part * step / layout.group;
    Reals factor = factors[group] - Reals{};
#ifdef __AVX2__
    if constexpr (layout.group < step) factor = _mm256_blend_ps(factor, _mm256_set1_ps(factors[group + 1]), 0xF0);
#endif
    const Sums products = dot<is_signed>(codes, load_vector<Words>(levels + Part * step));
    sums[Part % 2] += __builtin_convertvector(products, Reals) * factor;
  }

  float total() const {
    const Reals both = sums[0] + sums[1];
    float sum = scalar_sum;
#pragma GCC unroll 8
    for (int lane = 0; lane < step_lanes; ++lane) sum += both[lane];
    return sum;
  }

  Reals sums[2]{};  // Two hide the latency of an addition.
  float scalar_sum = 0;
};

/// Multiplies one row of weights by `Rows` rows of inputs. Their results are `stride` apart.
template <int Layout, int Rows>
  requires LayoutIndex<Layout>
[[gnu::flatten]] void stream_row(const std::uint8_t* block, Index inputs, const RoundedRow* x, float* out,
                                 Index stride) {
  constexpr BlockLayout layout = block_layouts[Layout];
  RowProduct<Layout> products[Rows];
  for (Index at = 0, group = 0; at < inputs; at += layout.size, group += layout.groups(), block += layout.bytes) {
#pragma GCC unroll 4
    for (int line = 0; line < layout.bytes; line += 64) __builtin_prefetch(block + 2048 + line);
    float scales[layout.groups()], offsets[layout.groups()], factors[Rows][layout.groups()];
    load_groups<Layout>(block, scales, offsets);
    unrolled<Rows>([&](auto row) {
      products[row].start_block(scales, offsets, x[row].steps + group, x[row].totals + group, factors[row]);
    });
    unrolled<layout.size / step>([&](auto part) {
      const Words codes = load_codes<Layout, part * step>(block);
      unrolled<Rows>([&](auto row) {
        products[row].template add<decltype(part)::value>(codes, x[row].levels + at, factors[row]);
      });
    });
  }
  unrolled<Rows>([&](auto row) { out[row * stride] = products[row].total(); });
}

}  // namespace QUERN_CPU_NAMESPACE::blocks
