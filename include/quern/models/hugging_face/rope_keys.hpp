// RoPE's entry in config.json, in both directions.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/models/hugging_face/settings.hpp"
#include "quern/nn/rope.hpp"

namespace quern::detail {

/// In the order of RopeScalingKind.
inline constexpr std::array<std::string_view, 5> rope_types{"llama3", "linear", "dynamic", "yarn", "longrope"};

/// As in transformers, the older key replaces the newer one whole.
inline const char* rope_key(const JsonField& root) {
  return root["rope_scaling"].json().empty() ? "rope_parameters" : "rope_scaling";
}

/// YaRN's magnitude where nothing else is said of it.
inline double yarn_magnitude(double factor, double weight = 1) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

inline void read_yarn(const JsonField& rope, RopeScaling& scaling) {
  const auto nonzero_or = [&](const char* key, double absent) {
    return real_or(rope[key], 0) != 0 ? real_or(rope[key], 0) : absent;
  };
  scaling.low_turns = nonzero_or("beta_slow", 1);
  scaling.high_turns = nonzero_or("beta_fast", 32);
  scaling.rounds_blend = rope["truncate"].flag_or(true);
  const double above = nonzero_or("mscale", 0), below = nonzero_or("mscale_all_dim", 0);
  const double implied = above != 0 && below != 0
                             ? yarn_magnitude(scaling.factor, above) / yarn_magnitude(scaling.factor, below)
                             : yarn_magnitude(scaling.factor);
  scaling.magnitude = real_or(rope["attention_factor"], implied);
}

inline void read_longrope(const JsonField& rope, RopeScaling& scaling) {
  const auto divisors = [&](const char* key) {
    std::vector<float> values;
    rope[key].for_each([&](const JsonField& value) { values.push_back(static_cast<float>(required_real(value))); });
    return values;
  };
  scaling.short_divisors = divisors("short_factor");
  scaling.long_divisors = divisors("long_factor");
  const double growth = std::log(scaling.factor) / std::log(scaling.original_context);
  scaling.magnitude = real_or(rope["attention_factor"], scaling.factor <= 1 ? 1 : std::sqrt(1 + growth));
}

/// `original` is the context before the scaling if config.json has that at its top level, where it wins, or else 0.
inline std::optional<RopeScaling> read_rope_scaling(const JsonField& rope, Index context, Index original = 0) {
  // transformers would pass over an unknown key, but the code that a model was trained with did not.
  // clang-format off
  constexpr std::array<std::string_view, 18> known{
      "rope_theta", "rope_type", "type", "partial_rotary_factor", "factor", "low_freq_factor", "high_freq_factor",
      "original_max_position_embeddings", "max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
      "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor", "finetuned"};
  // clang-format on
  for (const auto& [name, value] : rope.object().items()) {
    if (std::ranges::count(known, name) == 0) require_setting(rope[name], 1);
  }
  const JsonField type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  if (type.text_or("default") == "default") return std::nullopt;
  const auto found = std::ranges::find(rope_types, type.text());
  if (found == rope_types.end()) refuse_setting(type);

  using enum RopeScalingKind;
  RopeScaling scaling{.kind = static_cast<RopeScalingKind>(found - rope_types.begin())};
  if (scaling.kind == linear || scaling.kind == dynamic) {
    scaling.factor = required_real(rope["factor"]);
    scaling.original_context = context;
    return scaling;
  }
  scaling.original_context = original > 0 ? original : size_or(rope["original_max_position_embeddings"], context);
  if (scaling.kind == llama3) {
    scaling.factor = required_real(rope["factor"]);
    scaling.low_turns = required_real(rope["low_freq_factor"]);
    scaling.high_turns = required_real(rope["high_freq_factor"]);
    return scaling;
  }
  scaling.factor =
      real_or(rope["factor"], static_cast<double>(context) / static_cast<double>(scaling.original_context));
  (scaling.kind == yarn ? read_yarn : read_longrope)(rope, scaling);
  return scaling;
}

/// The value of `rope_scaling`.
inline Json rope_scaling_json(const RopeScaling& scaling) {
  using enum RopeScalingKind;
  Json json;
  json["rope_type"] = rope_types[static_cast<std::size_t>(scaling.kind)];
  json["factor"] = scaling.factor;
  if (scaling.kind == linear || scaling.kind == dynamic) return json;
  json["original_max_position_embeddings"] = scaling.original_context;
  if (scaling.kind != llama3) json["attention_factor"] = scaling.magnitude;
  if (scaling.kind == longrope) {
    json["short_factor"] = scaling.short_divisors;
    json["long_factor"] = scaling.long_divisors;
    return json;
  }
  json[scaling.kind == yarn ? "beta_slow" : "low_freq_factor"] = scaling.low_turns;
  json[scaling.kind == yarn ? "beta_fast" : "high_freq_factor"] = scaling.high_turns;
  if (!scaling.rounds_blend) json["truncate"] = false;
  return json;
}

/// The value of `rope_parameters`.
inline Json rope_parameters(double theta, const std::optional<RopeScaling>& scaling) {
  Json json = scaling ? rope_scaling_json(*scaling) : Json();
  json.emplace("rope_type", "default");
  json["rope_theta"] = theta;
  return json;
}

}  // namespace quern::detail
