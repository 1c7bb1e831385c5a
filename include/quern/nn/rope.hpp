// The frequencies of rotary positions, and the ways to stretch them over a longer context.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "quern/core/index.hpp"

namespace quern {

/// The values of transformers' `rope_type`.
enum class RopeScalingKind : std::uint8_t {
  llama3,    ///< blends by how often a frequency turns
  linear,    ///< divides every frequency by the factor
  dynamic,   ///< raises the base for a sequence that is longer than the original context
  yarn,      ///< blends by a frequency's index
  longrope,  ///< divides each frequency by its own number
};

/// The stretching of a context. In Llama 3's and YaRN's, a frequency that turns fewer than `low_turns` times over the
/// original context is divided by `factor`, one that turns more than `high_turns` times is kept, and those between are
/// blended.
struct RopeScaling {
  double factor = 8;
  double low_turns = 1;
  double high_turns = 4;
  Index original_context = 8192;
  RopeScalingKind kind = RopeScalingKind::llama3;
  double magnitude = 1;      ///< YaRN and LongRoPE multiply the rotated queries and keys by this
  bool rounds_blend = true;  ///< YaRN's blend starts and ends at whole indices
  /// LongRoPE's divisors, for a sequence within the original context and for a longer one.
  std::vector<float> short_divisors{}, long_divisors{};

  friend bool operator==(const RopeScaling&, const RopeScaling&) = default;

  /// What Llama 3's scaling multiplies a frequency by.
  double multiplier(double frequency) const;
};

/// theta^(-2i / head_size), for i below head_size / 2, scaled as for a sequence of `length` tokens.
std::vector<float> rope_frequencies(Index head_size, double theta, const std::optional<RopeScaling>& scaling = {},
                                    Index length = 0);

/// How one attention layer rotates its queries and keys.
struct RopeSpec {
  Index size = 0;  ///< how many elements of a head are rotated; the rest pass through
  double theta = 10000;
  std::optional<RopeScaling> scaling{};
  bool reversed = false;  ///< turns the other way
  /// Queries are multiplied by 1 + query_growth * log(1 + floor(position / query_period)).
  double query_growth = 0;
  Index query_period = 1;
  Index still_pairs = 0;  ///< how many of the lowest frequencies are 0

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;

  std::vector<float> frequencies(Index length) const;

  /// Whether a sequence of this length has other frequencies than a short one.
  bool is_stretched_at(Index length) const;

  /// Whether keys that were cached for a sequence of `before` tokens can serve one of `now`.
  bool keys_hold(Index before, Index now) const;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/nn/rope-inl.hpp"
#endif
