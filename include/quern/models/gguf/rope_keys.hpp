// RoPE's keys and tensors in a GGUF file, in both directions.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/models/gguf/keys.hpp"
#include "quern/models/hugging_face/rope_keys.hpp"

namespace quern::detail {

inline constexpr const char* gguf_rope_factors = "rope_freqs.weight";
inline constexpr const char* gguf_short_factors = "rope_factors_short.weight";
inline constexpr const char* gguf_long_factors = "rope_factors_long.weight";

inline Index rotated_size(const DecoderConfig& config) {
  return config.rotary_size > 0 ? config.rotary_size : config.head_size;
}

/// What a scaling divides each frequency by.
inline std::vector<float> rope_divisors(const DecoderConfig& config, const RopeScaling& scaling) {
  std::vector<float> divisors = rope_frequencies(rotated_size(config), config.rope_theta);
  const std::vector<float> scaled = rope_frequencies(rotated_size(config), config.rope_theta, scaling);
  for (std::size_t i = 0; i < divisors.size(); ++i) divisors[i] /= scaled[i];
  return divisors;
}

inline void add_gguf_divisors(GgufWriter& file, const char* name, const std::vector<float>& divisors) {
  file.add(name, GgufType::f32, {std::ssize(divisors)}, [divisors] {
    const auto bytes = std::as_bytes(std::span(divisors));
    return std::vector(bytes.begin(), bytes.end());
  });
}

inline void write_gguf_rope(const DecoderConfig& config, const GgufKeyWriter& keys) {
  using enum RopeScalingKind;
  keys.set_size("rope.dimension_count", rotated_size(config));
  keys.set_real("rope.freq_base", config.rope_theta);
  if (config.window_rope_theta > 0) keys.set_real("rope.freq_base_swa", config.window_rope_theta);
  keys.refuse(config.window_rope_scaling.has_value(), "RoPE scaling in its windows");
  if (!config.rope_scaling || config.rope_scaling->kind == dynamic) return;  // which changes nothing within the context

  const RopeScaling& scaling = *config.rope_scaling;
  double implied_magnitude = 1;
  keys.refuse(needs_rope_factors(config, keys.dialect) && !keys.dialect.has_rope_factors, "this RoPE scaling");
  if (scaling.kind == longrope) {
    keys.set_text("rope.scaling.type", "longrope");
    keys.set_size("rope.scaling.original_context_length", scaling.original_context);
    add_gguf_divisors(keys.file, gguf_short_factors, scaling.short_divisors);
    add_gguf_divisors(keys.file, gguf_long_factors, scaling.long_divisors);
  } else if (needs_rope_factors(config, keys.dialect)) {
    add_gguf_divisors(keys.file, gguf_rope_factors, rope_divisors(config, scaling));
  } else {
    keys.set_text("rope.scaling.type", scaling.kind == yarn ? "yarn" : "linear");
    keys.set_real("rope.scaling.factor", scaling.factor);
    if (scaling.kind != yarn) return;
    keys.set_size("rope.scaling.original_context_length", scaling.original_context);
    keys.set_real("rope.scaling.yarn_beta_slow", scaling.low_turns);
    keys.set_real("rope.scaling.yarn_beta_fast", scaling.high_turns);
    implied_magnitude = yarn_magnitude(scaling.factor);
  }
  if (scaling.magnitude != implied_magnitude)
    keys.set_real("rope.scaling.attn_factor", scaling.magnitude / implied_magnitude);
}

/// Empty if the file has no such tensor.
inline std::vector<float> read_gguf_divisors(const GgufFile& file, const char* name, Index count) {
  const GgufFile::Tensor* tensor = file.find(name);
  if (tensor == nullptr) return {};
  require(tensor->type_name == "F32" && tensor->shape == std::vector{count}, file.name(), ": tensor ", name,
          " must be ", count, " numbers in F32");
  std::vector<float> divisors(count);
  std::ranges::copy(file.bytes_of(*tensor), std::as_writable_bytes(std::span(divisors)).begin());
  return divisors;
}

/// The file has only the result of Llama 3's scaling. If the published settings give it they are kept, and if not
/// LongRoPE can say the same.
inline RopeScaling scaling_with_divisors(const DecoderConfig& config, const std::vector<float>& divisors) {
  RopeScaling llama3{.factor = as_written(divisors.empty() ? 1 : divisors.back())};
  const auto is_near = [](float a, float b) { return std::abs(a - b) <= 0x1p-20F * b; };  // a few roundings
  if (std::ranges::equal(rope_divisors(config, llama3), divisors, is_near)) return llama3;
  return {.factor = 1,
          .original_context = config.context,
          .kind = RopeScalingKind::longrope,
          .short_divisors = divisors,
          .long_divisors = divisors};
}

inline RopeScaling read_gguf_yarn(const GgufKeyReader& keys, double factor, Index original) {
  const double weight = keys.real_or("rope.scaling.yarn_log_multiplier", 0);
  const double implied = yarn_magnitude(factor) / (weight != 0 ? yarn_magnitude(factor, weight) : 1);
  require_setting(keys["rope.scaling.yarn_ext_factor"], 1);
  return {.factor = factor,
          .low_turns = keys.real_or("rope.scaling.yarn_beta_slow", 1),
          .high_turns = keys.real_or("rope.scaling.yarn_beta_fast", 32),
          .original_context = original,
          .kind = RopeScalingKind::yarn,
          .magnitude = keys.real_or("rope.scaling.yarn_attn_factor", implied)};
}

inline void read_gguf_rope(const GgufKeyReader& keys, DecoderConfig& config) {
  config.rope_theta = keys.real_or("rope.freq_base", 10000);
  config.rotary_size = size_or(keys["rope.dimension_count"], 0);
  const Index count = rotated_size(config) / 2;
  const Index original = size_or(keys["rope.scaling.original_context_length"], config.context);
  const JsonField type = keys["rope.scaling.type"];
  const std::string name = type.text_or("linear");
  if (name != "none" && name != "linear" && name != "yarn" && name != "longrope") refuse_setting(type);
  const double factor = name == "none" ? 0 : keys.real_or("rope.scaling.factor", keys.real_or("rope.scale_linear", 0));
  const bool has_factor = factor != 0 && factor != 1;

  const std::vector<float> divisors = read_gguf_divisors(keys.file(), gguf_rope_factors, count);
  const std::vector<float> short_divisors = read_gguf_divisors(keys.file(), gguf_short_factors, count);
  const std::vector<float> long_divisors = read_gguf_divisors(keys.file(), gguf_long_factors, count);
  const bool is_longrope = !short_divisors.empty() || !long_divisors.empty();
  require(int{has_factor} + int{is_longrope} + int{!divisors.empty()} <= 1, keys.file().name(),
          " scales RoPE in two ways at once, which quern does not support");
  const double magnitude = keys.real_or("rope.scaling.attn_factor", 1);
  std::optional<RopeScaling>& scaling = config.rope_scaling;
  if (is_longrope) {
    scaling = {.factor = static_cast<double>(config.context) / static_cast<double>(original),
               .original_context = original,
               .kind = RopeScalingKind::longrope,
               .short_divisors = short_divisors,
               .long_divisors = long_divisors};
  } else if (!divisors.empty()) {
    scaling = scaling_with_divisors(config, divisors);
  } else if (has_factor && name == "yarn") {
    scaling = read_gguf_yarn(keys, factor, original);
  } else if (has_factor) {
    scaling = {.factor = factor, .original_context = config.context, .kind = RopeScalingKind::linear};
  }
  if (magnitude == 1) return;
  if (!scaling || (scaling->kind != RopeScalingKind::yarn && scaling->kind != RopeScalingKind::longrope))
    refuse_setting(keys["rope.scaling.attn_factor"]);
  scaling->magnitude *= magnitude;
}

}  // namespace quern::detail
