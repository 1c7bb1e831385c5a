// The keys of config.json that most families spell as Llama does, in both directions.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/models/families/info.hpp"
#include "quern/models/families/layer_patterns.hpp"
#include "quern/models/hugging_face/rope_keys.hpp"

namespace quern::detail {

/// The first name of each is the one that is written.
inline constexpr std::array<std::pair<std::string_view, Activation>, 7> activation_names{
    {{"silu", Activation::silu},
     {"swish", Activation::silu},
     {"gelu_pytorch_tanh", Activation::gelu_tanh},
     {"gelu_new", Activation::gelu_tanh},
     {"gelu_fast", Activation::gelu_tanh},
     {"gelu_python_tanh", Activation::gelu_tanh},
     {"relu2", Activation::relu_squared}}};

inline std::optional<Activation> read_activation(const JsonField& root, const FamilyInfo& family) {
  const JsonField field = root[std::string(family.activation_key)];
  if (field.is_null()) return std::nullopt;
  for (const auto& [name, activation] : activation_names) {
    if (field.text() == name) return activation;
  }
  refuse_setting(field);
}

inline void read_rotary_size(const JsonField& share, const FamilyInfo& family, DecoderConfig& config) {
  if (!family.has(Has::partial_rope)) require_setting(share, 1);
  const double value = real_or(share, 1);
  if (value == 1) return;
  const Index head_size = config.head_size > 0 ? config.head_size : config.width / config.heads;
  if (value > 0 && value < 1) config.rotary_size = static_cast<Index>(static_cast<double>(head_size) * value);
  if (config.rotary_size == 0) refuse_setting(share);
}

/// Where windowed layers have a RoPE of their own, `rope_parameters` has an entry for each type of layer, and the older
/// keys speak of the full layers.
inline void read_rope_by_layer_type(const JsonField& root, DecoderConfig& config) {
  const JsonField types = root["rope_parameters"].or_empty();
  for (const auto& [name, value] : types.object().items()) {
    if (name != "full_attention" && name != "sliding_attention") refuse_setting(types[name]);
  }
  const JsonField older = root["rope_scaling"], windowed = types["sliding_attention"].or_empty();
  Json merged = types["full_attention"].is_null() ? Json{{"rope_type", "default"}} : types["full_attention"].object();
  if (!older.is_null()) merged.update(older.object());
  const JsonField full = (older.is_null() ? types["full_attention"] : older).with_value(merged);
  for (const JsonField* rope : {&full, &windowed}) {
    require_setting((*rope)["partial_rotary_factor"], 1);
    // transformers misreads these two here: it ignores the first, and takes the second for no scaling at all.
    require_setting((*rope)["truncate"], true);
    if ((*rope)["rope_type"].json() == "default") require_setting((*rope)["type"], "default");
  }
  config.rope_theta = real_or(full["rope_theta"], config.rope_theta);
  config.rope_scaling = read_rope_scaling(full, config.context);
  config.window_rope_theta = real_or(windowed["rope_theta"], config.window_rope_theta);
  config.window_rope_scaling = read_rope_scaling(windowed, config.context);
}

inline void read_rope(const JsonField& root, const FamilyInfo& family, DecoderConfig& config) {
  require_setting(root["rope_interleaved"], false);
  require_setting(root["rope_traditional"], false);  // MLX's name for the same
  config.rope_theta = real_or(root["rope_theta"], config.rope_theta);
  const JsonField rope = root[rope_key(root)].or_empty();
  read_rotary_size((rope["partial_rotary_factor"].is_null() ? root : rope)["partial_rotary_factor"], family, config);
  if (family.has(Has::window_rope)) return read_rope_by_layer_type(root, config);
  config.rope_theta = real_or(rope["rope_theta"], config.rope_theta);
  config.rope_scaling = read_rope_scaling(rope, config.context, size_or(root["original_max_position_embeddings"], 0));
}

/// `layer_types` says which layers have the window, and which recur. Without it, all but `full_layers` have the window.
inline void read_windows(const JsonField& root, const FamilyInfo& family, Index window,
                         const std::vector<Index>& full_layers, DecoderConfig& config) {
  const JsonField types = root["layer_types"];
  if (!types.is_null() && std::ssize(types.list()) != config.layers)
    types.refuse("has ", types.list().size(), " entries for ", config.layers, " layers");
  std::vector<Index> full = types.is_null() ? full_layers : std::vector<Index>();
  for (Index layer = 0; layer < config.layers && !types.is_null(); ++layer) {
    const std::string type = types.element(layer).text();
    if (!type.empty() && type == family.recurrent_type) {
      config.recurrent_layers.push_back(layer);
      continue;
    }
    const bool is_full = type == "full_attention" || type == "attention";
    const bool is_possible =
        is_full ? window == 0 || family.has(Has::full_attention_layers) : window > 0 && type == "sliding_attention";
    if (!is_possible) refuse_setting(types.element(layer));
    if (is_full) full.push_back(layer);
  }
  if (window == 0 || std::ssize(full) == config.layers) return;
  config.window = window;
  config.full_attention_layers = std::move(full);
}

/// Null is 0.
inline double read_setting(const JsonField& field, SettingKind kind) {
  if (kind == SettingKind::flag) return field.flag_or(false) ? 1 : 0;
  return kind == SettingKind::size && !field.is_null() ? field.number() : real_or(field, 0);
}

inline Json setting_json(double value, SettingKind kind) {
  if (kind == SettingKind::real) return value == 0 ? Json() : Json(value);
  return kind == SettingKind::flag ? Json(value != 0) : Json(static_cast<std::uint64_t>(value));
}

/// `absent` has transformers' defaults for the family. The vocabulary, layers, width, heads and feed-forward size must
/// be given if it has none. A family with windows goes on with `read_windows`.
inline DecoderConfig read_common_keys(const JsonField& root, const FamilyInfo& family, DecoderConfig absent) {
  DecoderConfig config = std::move(absent);
  const auto read_size = [&](const char* key, Index& size) {
    size = size == 0 ? required_size(root[key]) : size_or(root[key], size);
  };
  read_size("vocab_size", config.vocab);
  read_size("num_hidden_layers", config.layers);
  read_size("hidden_size", config.width);
  read_size("num_attention_heads", config.heads);
  read_size("intermediate_size", config.ffn);
  read_size("max_position_embeddings", config.context);
  if (config.layers > most_layers)
    root["num_hidden_layers"].refuse("must be from 1 to ", most_layers, ", not ", config.layers);
  config.kv_heads = nullable_size(root, "num_key_value_heads", config.kv_heads);
  config.head_size = size_or(root["head_dim"], config.head_size);
  config.tie_embeddings = root["tie_word_embeddings"].flag_or(config.tie_embeddings);
  config.norm_eps = real_or(root["rms_norm_eps"], config.norm_eps);
  config.activation = read_activation(root, family);
  // The other families ignore these keys, and a bias that is stored all the same is refused as a tensor.
  if (family.has(Has::attention_bias)) config.attention_bias = root["attention_bias"].flag_or(false);
  if (family.has(Has::feed_forward_bias)) config.feed_forward_bias = root["mlp_bias"].flag_or(false);
  for (const FamilySetting& setting : family.settings) {
    const std::string key(setting.key);
    config.settings[key] = root.object().contains(key) ? read_setting(root[key], setting.kind) : setting.absent;
  }
  read_rope(root, family, config);
  if (!family.has(Has::window)) read_windows(root, family, 0, {}, config);
  return config;
}

inline void rename_key(Json& json, const char* from, const char* to) {
  json[to] = json[from];
  json.erase(from);
}

inline void write_rope(const DecoderConfig& config, Json& json) {
  json["rope_theta"] = config.rope_theta;
  if (config.rope_scaling) json["rope_scaling"] = rope_scaling_json(*config.rope_scaling);
  if (config.rotary_size > 0) {
    const auto head_size = static_cast<double>(config.head_size),
               share = static_cast<double>(config.rotary_size) / head_size;
    const bool falls_short = static_cast<Index>(head_size * share) < config.rotary_size;  // Readers round down.
    json["partial_rotary_factor"] = falls_short ? std::nextafter(share, 1.0) : share;
  }
  if (config.window_rope_theta == 0) return;
  json["rope_parameters"]["full_attention"] = rope_parameters(config.rope_theta, config.rope_scaling);
  json["rope_parameters"]["sliding_attention"] = rope_parameters(config.window_rope_theta, config.window_rope_scaling);
}

inline Json write_common_keys(const DecoderConfig& config, const FamilyInfo& family) {
  Json json;
  json["architectures"][0] = family.class_name;
  json["model_type"] = family.types[0];
  // Left out, these would default to ordinary tokens, at which generation would stop.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) json[key] = nullptr;
  for (const auto& [key, size] : {std::pair("vocab_size", config.vocab),
                                  {"num_hidden_layers", config.layers},
                                  {"hidden_size", config.width},
                                  {"num_attention_heads", config.heads},
                                  {"num_key_value_heads", config.kv_heads},
                                  {"head_dim", config.head_size},
                                  {"intermediate_size", config.ffn},
                                  {"max_position_embeddings", config.context}}) {
    json[key] = size;
  }
  json["tie_word_embeddings"] = config.tie_embeddings;
  json["rms_norm_eps"] = config.norm_eps;
  json[std::string(family.activation_key)] =
      std::ranges::find(activation_names, config.activation.value_or(family.activation), [](const auto& entry) {
        return entry.second;
      })->first;
  if (config.attention_bias) json["attention_bias"] = true;
  if (config.feed_forward_bias) json["mlp_bias"] = true;
  for (const FamilySetting& setting : family.settings)
    json[std::string(setting.key)] =
        setting_json(config.settings.find(setting.key).value_or(setting.absent), setting.kind);
  if (family.has(Has::rope)) write_rope(config, json);
  if (config.window > 0) json["sliding_window"] = config.window;
  // Some families have windowed layers unless they are told otherwise.
  const bool lists_types = family.has(Has::window_rope | Has::recurrent_layers) ||
                           (config.window > 0 && family.has(Has::full_attention_layers));
  for (Index layer = 0; layer < config.layers && lists_types; ++layer)
    json["layer_types"].push_back(config.window_of(layer) > 0 ? "sliding_attention" : "full_attention");
  for (const Index layer : config.recurrent_layers) json["layer_types"][layer] = family.recurrent_type;
  return json;
}

}  // namespace quern::detail
