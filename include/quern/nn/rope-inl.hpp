// The definitions for rope.hpp. Each stage is rounded as transformers rounds it, since a position multiplies any
// difference.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "quern/core/compiled.hpp"
#include "quern/core/error.hpp"
#include "quern/nn/rope.hpp"

namespace quern {
namespace detail {

/// The share of frequency i that YaRN leaves unscaled.
inline float yarn_kept_share(const RopeScaling& scaling, Index head_size, double theta, Index i) {
  const auto size = static_cast<double>(head_size);
  const auto index_of = [&](double turns) {
    const double wavelength = static_cast<double>(scaling.original_context) / turns;
    return size * std::log(wavelength / (2 * std::numbers::pi)) / (2 * std::log(theta));
  };
  const double fast = index_of(scaling.high_turns), slow = index_of(scaling.low_turns);
  const double first = std::max(scaling.rounds_blend ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.rounds_blend ? std::ceil(slow) : slow, size - 1);
  const auto width = static_cast<float>(first == last ? 0.001 : last - first);
  return 1 - std::clamp((static_cast<float>(i) - static_cast<float>(first)) / width, 0.0F, 1.0F);
}

inline double dynamic_theta(const RopeScaling& scaling, Index head_size, double theta, Index length) {
  const auto factor = static_cast<float>(scaling.factor);
  const float stretch = factor * static_cast<float>(length) / static_cast<float>(scaling.original_context);
  const double exponent = static_cast<double>(head_size) / static_cast<double>(std::max<Index>(head_size - 2, 1));
  return static_cast<float>(theta) * static_cast<float>(std::pow(stretch - (factor - 1), exponent));
}

}  // namespace detail

QUERN_INLINE double RopeScaling::multiplier(double frequency) const {
  const double turns = static_cast<double>(original_context) * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low_turns) / (high_turns - low_turns), 0.0, 1.0);
  return kept + (1 - kept) / factor;
}

QUERN_INLINE std::vector<float> rope_frequencies(Index head_size, double theta,
                                                 const std::optional<RopeScaling>& scaling, Index length) {
  using enum RopeScalingKind;
  const bool is_long = scaling && length > scaling->original_context;
  if (is_long && scaling->kind == dynamic) theta = detail::dynamic_theta(*scaling, head_size, theta, length);
  std::vector<float> frequencies(head_size / 2);
  for (Index i = 0; i < head_size / 2; ++i) {
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(head_size);
    const auto period = static_cast<float>(std::pow(theta, double{exponent}));
    const float plain = frequencies[i] = 1 / period;
    if (!scaling) continue;
    const auto factor = static_cast<float>(scaling->factor);
    if (scaling->kind == llama3) {
      frequencies[i] = static_cast<float>(plain * scaling->multiplier(plain));
    } else if (scaling->kind == linear) {
      frequencies[i] = plain / factor;
    } else if (scaling->kind == yarn) {
      const float kept = detail::yarn_kept_share(*scaling, head_size, theta, i);
      frequencies[i] = 1 / (factor * period) * (1 - kept) + plain * kept;
    } else if (scaling->kind == longrope) {
      const std::vector<float>& divisors = is_long ? scaling->long_divisors : scaling->short_divisors;
      detail::require(std::ssize(divisors) == head_size / 2, "LongRoPE needs ", head_size / 2, " divisors, not ",
                      divisors.size());
      frequencies[i] = 1 / (divisors[i] * period);
    }
  }
  return frequencies;
}

QUERN_INLINE std::vector<float> RopeSpec::frequencies(Index length) const {
  std::vector<float> values = rope_frequencies(size, theta, scaling, length);
  for (float& value : values) value = reversed ? -value : value;
  std::fill(values.end() - std::clamp<Index>(still_pairs, 0, std::ssize(values)), values.end(), 0.0F);
  return values;
}

QUERN_INLINE bool RopeSpec::is_stretched_at(Index length) const {
  return scaling && length > scaling->original_context &&
         (scaling->kind == RopeScalingKind::dynamic || scaling->short_divisors != scaling->long_divisors);
}

QUERN_INLINE bool RopeSpec::keys_hold(Index before, Index now) const {
  if (!scaling || scaling->kind != RopeScalingKind::dynamic) return is_stretched_at(before) == is_stretched_at(now);
  // Every token changes the frequencies, so decoding goes on with the old keys, as in transformers.
  return now == before || now == before + 1 || !is_stretched_at(std::max(before, now));
}

}  // namespace quern
