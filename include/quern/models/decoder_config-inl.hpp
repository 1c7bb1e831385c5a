// The definitions for decoder_config.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "quern/core/compiled.hpp"
#include "quern/models/decoder_config.hpp"
#include "quern/models/families/lookup.hpp"

namespace quern {
namespace detail {

/// Heads of the given size, or else of the smallest even size from 64 on that divides the width.
inline Index default_heads(Index width, Index size) {
  Index count = std::max<Index>(width / (size > 0 ? size : 64), 1);
  while (size == 0 && count > 1 && width % (2 * count) != 0) --count;
  return count;
}

inline bool is_positive(double value) { return value > 0 && std::isfinite(value); }

inline void resolve_sizes(DecoderConfig& config, const FamilyInfo& family) {
  constexpr Index any = std::numeric_limits<std::int32_t>::max();
  constexpr Index widest = Index{1} << 24;
  const auto fill = [](const char* name, Index& size, Index fallback, Index most) {
    if (size == 0) size = fallback;
    require(size >= 1 && size <= most, "the model's ", name, " must be from 1 to ", most, ", not ", size);
  };
  fill("vocabulary", config.vocab, 0, any);
  fill("layers", config.layers, 0, most_layers);
  fill("width", config.width, 64 * config.layers, widest);
  fill("heads", config.heads, default_heads(config.width, config.head_size), widest);
  fill("key and value heads", config.kv_heads, config.heads, widest);
  require(config.heads % config.kv_heads == 0, "the model's ", config.heads,
          " heads cannot be shared out evenly among ", config.kv_heads, " key and value heads");
  require(config.head_size != 0 || config.width % config.heads == 0, "the model's width of ", config.width,
          " is not a multiple of its ", config.heads, " heads");
  fill("head size", config.head_size, config.width / config.heads, widest);
  fill("feed-forward size", config.ffn, family.gated ? round_up(8 * config.width / 3, 64) : 4 * config.width, any);
  fill("context", config.context, 0, any);
  if (config.window != 0) fill("window", config.window, 0, any);
  require(is_positive(config.norm_eps), "the model's norm_eps must be positive, not ", config.norm_eps);
  for (const Index layer : config.full_attention_layers)
    require(layer >= 0 && layer < config.layers, "the model has no layer ", layer, " to give full attention");
  for (const Index layer : config.unrotated_layers)
    require(layer >= 0 && layer < config.layers, "the model has no layer ", layer, " to leave without RoPE");
}

/// Sorts a list of layers, and drops what it repeats.
inline void resolve_layers(std::vector<Index>& list, Index layers, const char* purpose) {
  std::ranges::sort(list);
  list.erase(std::unique(list.begin(), list.end()), list.end());
  for (const Index layer : list)
    require(layer >= 0 && layer < layers, "the model has no layer ", layer, " to ", purpose);
}

inline void resolve_experts(DecoderConfig& config) {
  ExpertsConfig& experts = config.experts;
  if (experts.count == 0)
    return require(experts == ExpertsConfig(), "the model has settings for experts, but no experts");
  constexpr Index most = 1 << 12;
  require(experts.count >= 2 && experts.count <= most, "the model's experts must be from 2 to ", most, ", not ",
          experts.count);
  if (experts.per_token == 0) experts.per_token = 2;
  require(experts.per_token >= 1 && experts.per_token <= experts.count, "a token cannot go to ", experts.per_token,
          " of ", experts.count, " experts");
  if (experts.ffn == 0) experts.ffn = round_up(ceil_div(config.ffn, experts.per_token), 32);
  require(experts.ffn >= 1 && experts.ffn <= 1 << 24, "an expert's feed-forward size cannot be ", experts.ffn);
  require(experts.balancing == 0 || is_positive(experts.balancing),
          "the experts' balancing loss cannot have a weight of ", experts.balancing);
  resolve_layers(experts.dense_layers, config.layers, "leave without experts");
  require(std::ssize(experts.dense_layers) < config.layers, "the model has experts, but in no layer");
}

inline void check_rope(double theta, const std::optional<RopeScaling>& scaling, Index size, Index context) {
  require(is_positive(theta), "the model's rope_theta must be positive, not ", theta);
  if (!scaling) return;
  require(is_positive(scaling->factor) && is_positive(scaling->magnitude) && is_positive(scaling->low_turns) &&
              is_positive(scaling->high_turns - scaling->low_turns) && scaling->original_context > 0,
          "the model's RoPE scaling needs positive settings, and a high frequency factor above the low one");
  require(scaling->kind != RopeScalingKind::yarn || theta > 1, "YaRN needs a rope_theta above 1");
  require(scaling->kind != RopeScalingKind::dynamic || scaling->original_context == context,
          "dynamic RoPE scaling starts at the model's context of ", context, ", not at ", scaling->original_context);
  const Index wanted = scaling->kind == RopeScalingKind::longrope ? size / 2 : 0;
  for (const std::vector<float>* divisors : {&scaling->short_divisors, &scaling->long_divisors}) {
    require(std::ssize(*divisors) == wanted && std::ranges::all_of(*divisors, is_positive),
            "the model's RoPE scaling needs ", wanted, " positive short and long factors");
  }
}

inline void resolve_rope(DecoderConfig& config, const FamilyInfo& family) {
  if (config.rotary_size == config.head_size) config.rotary_size = 0;
  const Index size = config.rotary_size == 0 ? config.head_size : config.rotary_size;
  require(config.rotary_size >= 0 && size <= config.head_size && config.rotary_size % 2 == 0, "RoPE cannot rotate ",
          size, " elements of a head of ", config.head_size);
  require(size % 2 == 0 || !family.has(Has::rope), "rotary positions need an even head size, but a width of ",
          config.width, " with ", config.heads, " heads has ", config.head_size);
  check_rope(config.rope_theta, config.rope_scaling, size, config.context);
  if (!family.has(Has::window_rope)) return;
  if (config.window == 0) {
    config.window_rope_theta = 0;
    config.window_rope_scaling.reset();
    return;
  }
  if (config.window_rope_theta == 0) config.window_rope_theta = config.rope_theta;
  check_rope(config.window_rope_theta, config.window_rope_scaling, size, config.context);
}

inline void check_options(const DecoderConfig& config, const FamilyInfo& family) {
  const auto needs = [&](unsigned option, bool used, const char* what) {
    family.refuse(used && !family.has(option), what);
  };
  needs(Has::window, config.window > 0, "a window");
  needs(Has::full_attention_layers, !config.full_attention_layers.empty(), "full_attention_layers");
  needs(Has::attention_bias, config.attention_bias, "attention_bias");
  needs(Has::feed_forward_bias, config.feed_forward_bias, "feed_forward_bias");
  needs(Has::rope, config.rope_scaling.has_value(), "RoPE scaling");
  needs(Has::partial_rope, config.rotary_size != 0, "RoPE on a part of each head");
  needs(Has::window_rope, config.window_rope_theta != 0 || config.window_rope_scaling, "another RoPE in its windows");
  needs(Has::unrotated_layers, !config.unrotated_layers.empty(), "unrotated_layers");
  needs(Has::recurrent_layers, !config.recurrent_layers.empty(), "recurrent_layers");
  needs(Has::experts, config.experts != ExpertsConfig(), "experts");
}

inline void resolve_settings(DecoderConfig& config, const FamilyInfo& family) {
  for (const FamilySetting& setting : family.settings) {
    const double value = config.settings.fill(setting.key, setting.absent);
    require(is_positive(value) || (value == 0 && setting.may_be_off), "the model's ", setting.key,
            " must be positive, not ", value);
    const double most = setting.kind == SettingKind::flag ? 1 : 1 << 16;
    require(setting.kind == SettingKind::real || (value == std::floor(value) && value <= most), "the model's ",
            setting.key, " must be a whole number up to ", most, ", not ", value);
  }
  for (const auto& [key, value] : config.settings)
    family.refuse(std::ranges::count(family.settings, key, &FamilySetting::key) == 0, key.c_str());
}

}  // namespace detail

QUERN_INLINE ModelFamily family_named(std::string_view name) {
  const std::optional<ModelFamily> found = detail::find_family(name);
  if (!found) detail::fail("there is no family named \"", name, "\"; quern has ", detail::listed_families());
  return *found;
}

QUERN_INLINE std::string_view name_of(ModelFamily family) { return detail::info_of(family).name; }

QUERN_INLINE std::vector<std::string> family_names() {
  std::vector<std::string> names;
  names.reserve(detail::family_infos.size());
  for (const detail::FamilyInfo* family : detail::family_infos) names.emplace_back(family->name);
  return names;
}

QUERN_INLINE Index DecoderConfig::window_of(Index layer) const {
  return std::count(full_attention_layers.begin(), full_attention_layers.end(), layer) > 0 ? 0 : window;
}

QUERN_INLINE Index DecoderConfig::usable_context() const {
  if (!rope_scaling || rope_scaling->kind != RopeScalingKind::dynamic) return context;
  return std::max(context,
                  static_cast<Index>(std::min(rope_scaling->factor * static_cast<double>(context), 0x1p31 - 1)));
}

QUERN_INLINE DecoderConfig DecoderConfig::resolved() const {
  const detail::FamilyInfo& info = detail::info_of(family);
  DecoderConfig config = *this;
  if (activation == info.activation) config.activation.reset();
  detail::resolve_sizes(config, info);
  detail::resolve_rope(config, info);
  detail::check_options(config, info);
  detail::visit_family(family, [&](auto definition) { definition.complete(config); });
  detail::resolve_settings(config, info);
  detail::resolve_layers(config.recurrent_layers, config.layers, "make recurrent");
  detail::resolve_experts(config);
  detail::visit_family(family, [&](auto definition) { definition.check(config); });
  return config;
}

QUERN_INLINE DecoderConfig DecoderConfig::usual() const {
  DecoderConfig config = resolved();
  detail::visit_family(family, [&](auto definition) { definition.make_usual(config); });
  if (config.experts.count > 0 && config.experts.balancing == 0) config.experts.balancing = 0.01;
  return config.resolved();
}

QUERN_INLINE Architecture DecoderConfig::architecture() const {
  const DecoderConfig config = resolved();
  Architecture model = detail::llama_architecture(config, detail::info_of(family));
  detail::visit_family(family, [&](auto definition) { definition.describe(config, model); });
  return model;
}

QUERN_INLINE double DecoderConfig::weights() const {
  double total = 0;
  for (const TensorSpec& tensor : architecture().tensors()) total += tensor.size();
  return total;
}

}  // namespace quern
