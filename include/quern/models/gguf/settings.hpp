// A decoder's settings as llama.cpp describes them, in both directions.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "quern/models/decoder_config.hpp"
#include "quern/models/families/lookup.hpp"
#include "quern/models/gguf/rope_keys.hpp"

namespace quern::detail {

inline GgufDialect gguf_dialect(const DecoderConfig& config) {
  const FamilyInfo& family = info_of(config.family);
  GgufDialect dialect = family.gguf;
  require(!dialect.architecture.empty(), "llama.cpp has no architecture for a ", family.name, " model");
  visit_family(config.family, [&](auto definition) { definition.choose_dialect(config, dialect); });
  return dialect;
}

/// Where llama.cpp has no sliding window, it computes the same model only up to the window's length.
inline Index gguf_context(const DecoderConfig& config) {
  const bool windowed = config.window > 0 && std::ssize(config.full_attention_layers) < config.layers;
  return windowed && gguf_dialect(config).window_period == 0 ? std::min(config.window, config.context) : config.context;
}

inline bool has_layer_norms(const DecoderConfig& config) {
  return config.architecture().head.norm.kind == NormKind::layer;
}

inline void write_gguf_windows(const DecoderConfig& config, const GgufKeyWriter& keys) {
  keys.set_size("attention.sliding_window", config.window);
  if (keys.dialect.lists_windows) {
    std::vector<bool> windowed(config.layers, true);
    for (const Index layer : config.full_attention_layers) windowed[layer] = false;
    return keys.set_list("attention.sliding_window_pattern", windowed);
  }
  keys.refuse(window_period(config) == 0, "windowed layers that follow no period");
  keys.set_size("attention.sliding_window_pattern", window_period(config));
}

inline void write_gguf_experts(const ExpertsConfig& experts, const GgufKeyWriter& keys) {
  keys.refuse(!experts.dense_layers.empty(), "layers without experts");
  keys.refuse(!experts.normalizes, "experts whose weights are not normalized");
  keys.set_size("expert_count", experts.count);
  keys.set_size("expert_used_count", experts.per_token);
  keys.set_size("expert_feed_forward_length", experts.ffn);
}

inline void write_gguf_settings(const DecoderConfig& config, GgufWriter& file) {
  const GgufKeyWriter keys{file, info_of(config.family), gguf_dialect(config)};
  keys.refuse(config.activation.has_value(), "another activation than its own");
  keys.refuse(!keys.dialect.has_biases && config.attention_bias, "attention_bias");
  keys.refuse(!keys.dialect.has_biases && config.feed_forward_bias, "feed_forward_bias");
  keys.refuse(!keys.dialect.has_any_head_size && config.heads * config.head_size != config.width,
              "a head size other than width / heads");
  file.set("general.architecture", std::string(keys.dialect.architecture));
  for (const auto& [name, size] : {std::pair("vocab_size", config.vocab),
                                   {"context_length", gguf_context(config)},
                                   {"embedding_length", config.width},
                                   {"block_count", config.layers},
                                   {"feed_forward_length", config.ffn},
                                   {"attention.head_count", config.heads},
                                   {"attention.head_count_kv", config.kv_heads},
                                   {"attention.key_length", config.head_size},
                                   {"attention.value_length", config.head_size}}) {
    keys.set_size(name, size);
  }
  keys.set_real(has_layer_norms(config) ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
                config.norm_eps);
  if (keys.family.has(Has::rope)) write_gguf_rope(config, keys);
  if (config.window > 0 && keys.dialect.window_period > 0) write_gguf_windows(config, keys);
  if (config.experts.count > 0) write_gguf_experts(config.experts, keys);
  for (const FamilySetting& setting : keys.family.settings) {
    if (setting.gguf_key.empty()) continue;
    const double value = setting_of(config, setting.key);
    if (setting.kind == SettingKind::size) keys.set_size(setting.gguf_key, static_cast<Index>(value));
    if (setting.kind == SettingKind::real && value != 0) keys.set_real(setting.gguf_key, value);
  }
  visit_family(config.family, [&](auto definition) { definition.write_gguf(config, keys); });
}

/// The pattern is a period, or a flag for each layer.
inline void read_gguf_windows(const GgufKeyReader& keys, const GgufDialect& dialect, DecoderConfig& config) {
  const Index window = keys.count_or("attention.sliding_window", 0);
  if (window == 0) return;
  const JsonField pattern = keys["attention.sliding_window_pattern"];
  std::vector<Index> full_layers;
  if (pattern.json().is_array()) {
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (!pattern.element(layer).flag_or(false)) full_layers.push_back(layer);
    }
  } else if (const Index period = keys.count_or("attention.sliding_window_pattern", dialect.window_period);
             period > 0) {
    full_layers = every_nth_layer(config.layers, period);
  }
  if (std::ssize(full_layers) == config.layers) return;
  config.window = window;
  config.full_attention_layers = std::move(full_layers);
  config.window_rope_theta = keys.real_or("rope.freq_base_swa", 0);
}

inline ModelFamily find_gguf_family(const GgufKeyReader& keys) {
  const std::optional<ModelFamily> found = find_family_if([&](ModelFamily family) {
    bool claims = false;
    visit_family(family, [&](auto definition) { claims = definition.claims_gguf(keys, definition.info); });
    return claims && !keys.architecture().empty();
  });
  if (found) return *found;
  std::string known;
  for (const FamilyInfo* family : family_infos) {
    if (known.find(family->gguf.architecture) == std::string::npos)
      known.append(known.empty() ? "" : ", ").append(family->gguf.architecture);
  }
  fail(keys.file().name(), ": general.architecture is \"", keys.architecture().substr(0, 200), "\", but quern reads ",
       known);
}

inline DecoderConfig read_gguf_settings(const GgufFile& file) {
  const GgufKeyReader keys(file);
  const JsonField root(file.metadata, file.name());
  require(root["split.count"].is_null() || root["split.count"].number() <= 1, file.name(),
          " is one part of a model; join the parts with llama-gguf-split --merge");
  require_setting(root["general.type"], "model");
  const ModelFamily family = find_gguf_family(keys);
  const FamilyInfo& info = info_of(family);
  for (const char* key : {"attn_logit_softcapping", "attention.max_alibi_bias", "attention.clamp_kqv"})
    require_setting(keys[key], 0);
  if (!info.has(Has::experts)) require_setting(keys["expert_count"], 0);
  require_setting(keys["attention.causal"], true);
  const Index layers = keys.size("block_count") - keys.count_or("nextn_predict_layers", 0);
  if (layers < 1 || layers > most_layers)
    keys["block_count"].refuse("must be from 1 to ", most_layers, ", not ", layers);
  const auto layer_size = [&](const char* key) {
    return info.gguf.sizes_vary ? keys.first_size(key, layers) : keys.size(key);
  };

  const GgufFile::Tensor* embedding = file.find("token_embd.weight");
  require(embedding != nullptr && embedding->shape.size() == 2, file.name(), " has no matrix token_embd.weight");
  DecoderConfig config{
      .vocab = embedding->shape[0],
      .layers = layers,
      .width = keys.size("embedding_length"),
      .heads = keys.size("attention.head_count"),
      .kv_heads = keys["attention.head_count_kv"].is_null() ? 0 : layer_size("attention.head_count_kv"),
      .ffn = layer_size("feed_forward_length"),
      .tie_embeddings = !keys.has_tensor("output.weight"),
      .context = keys.size("context_length"),
      .norm_eps = keys.real_or("attention.layer_norm_rms_epsilon", keys.real_or("attention.layer_norm_epsilon", 0)),
      .family = family,
      .attention_bias = info.has(Has::attention_bias) && keys.has_tensor("blk.0.attn_output.bias"),
      .feed_forward_bias = info.has(Has::feed_forward_bias) && keys.has_tensor("blk.0.ffn_up.bias")};
  if (const Index experts = keys.count_or("expert_count", 0); experts > 0)
    config.experts = {experts, keys.size("expert_used_count"), keys.size("expert_feed_forward_length")};
  config.head_size = size_or(keys["attention.key_length"], config.width / config.heads);
  require_setting(keys["attention.value_length"], config.head_size);
  if (info.has(Has::rope)) read_gguf_rope(keys, config);
  if (info.gguf.window_period > 0) read_gguf_windows(keys, info.gguf, config);
  for (const FamilySetting& setting : info.settings) {
    if (setting.gguf_key.empty()) continue;
    const double value = setting.kind == SettingKind::size ? static_cast<double>(keys.count_or(setting.gguf_key, 0))
                                                           : keys.real_or(setting.gguf_key, 0);
    if (value != 0) config.settings.fill(setting.key, value);
  }
  visit_family(family, [&](auto definition) { definition.read_gguf(keys, config); });
  try {
    return config.resolved();
  } catch (const InputError& error) {
    fail(file.name(), ": ", error.what());
  }
}

}  // namespace quern::detail
