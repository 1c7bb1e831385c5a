// Reading config.json. An absent key takes transformers' default for the family.
#pragma once

#include <algorithm>
#include <string>

#include "quern/models/decoder_config.hpp"
#include "quern/models/hugging_face/settings.hpp"

namespace quern::detail {

inline void read_rope(const JsonField& root, DecoderConfig& config) {
  require_setting(root["partial_rotary_factor"], 1);
  require_setting(root["rope_interleaved"], false);
  require_setting(root["rope_traditional"], false);  // MLX's name for the same
  config.rope_theta = real_or(root["rope_theta"], 10000);
  // As in transformers, the older key replaces the newer one whole.
  const JsonField rope = root[root["rope_scaling"].json().empty() ? "rope_parameters" : "rope_scaling"];
  if (rope.is_null()) return;
  config.rope_theta = real_or(rope["rope_theta"], config.rope_theta);
  const JsonField type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  std::vector<std::string> known{"rope_theta", "rope_type", "type"};
  if (type.json() == "llama3") {
    known.insert(known.end(), {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"});
    config.rope_scaling = {required_real(rope["factor"]), required_real(rope["low_freq_factor"]),
                           required_real(rope["high_freq_factor"]),
                           size_or(root[known.back()], size_or(rope[known.back()], config.context))};
  } else {
    require_setting(type, "default");
  }
  for (const auto& [name, value] : rope.object().items()) {
    if (std::count(known.begin(), known.end(), name) == 0) require_setting(rope[name], 1);
  }
}

/// Qwen's window is off unless asked for, and then only on some layers.
inline void read_qwen_window(const JsonField& root, DecoderConfig& config) {
  if (root["use_sliding_window"].flag_or(false)) config.window = nullable_size(root, "sliding_window", 4096);
  const JsonField types = root["layer_types"];
  if (!types.is_null() && std::ssize(types.list()) != config.layers) {
    types.refuse("has ", types.list().size(), " entries for ", config.layers, " layers");
  }
  const Index first_windowed = root["max_window_layers"].is_null() ? 28 : root["max_window_layers"].number();
  for (Index layer = 0; layer < config.layers; ++layer) {
    const bool full = types.is_null() ? layer < first_windowed : types.element(layer).text() == "full_attention";
    if (full && config.window > 0) config.full_attention_layers.push_back(layer);
  }
  if (std::ssize(config.full_attention_layers) < config.layers) return;
  config.window = 0;
  config.full_attention_layers.clear();
}

inline DecoderConfig read_rotary_config(const JsonField& root, ModelFamily family, bool mistral) {
  const bool qwen = family != ModelFamily::llama;
  require_setting(root["hidden_act"], "silu");
  DecoderConfig config{.vocab = required_size(root["vocab_size"]),
                       .layers = required_size(root["num_hidden_layers"]),
                       .width = required_size(root["hidden_size"]),
                       .heads = required_size(root["num_attention_heads"]),
                       .kv_heads = nullable_size(root, "num_key_value_heads",
                                                 qwen      ? 32
                                                 : mistral ? 8
                                                           : 0),
                       .head_size = size_or(root["head_dim"], family == ModelFamily::qwen3 ? 128 : 0),
                       .ffn = required_size(root["intermediate_size"]),
                       .window = mistral ? nullable_size(root, "sliding_window", 4096) : 0,
                       .tie_embeddings = root["tie_word_embeddings"].flag_or(false),
                       .context = size_or(root["max_position_embeddings"], qwen      ? 32768
                                                                           : mistral ? 131072
                                                                                     : 2048),
                       .norm_eps = real_or(root["rms_norm_eps"], 1e-6),
                       .family = family};
  if (config.layers > most_layers)
    root["num_hidden_layers"].refuse("must be from 1 to ", most_layers, ", not ", config.layers);
  // The other families ignore these keys, and a bias that is stored all the same is refused as a tensor.
  if (family != ModelFamily::qwen2 && !mistral) config.attention_bias = root["attention_bias"].flag_or(false);
  if (!qwen && !mistral) config.feed_forward_bias = root["mlp_bias"].flag_or(false);
  read_rope(root, config);
  if (qwen) read_qwen_window(root, config);
  Index layer = 0;
  root["layer_types"].for_each([&](const JsonField& type) {
    require_setting(type, config.window_of(layer++) > 0 ? "sliding_attention" : "full_attention");
  });
  return config;
}

inline DecoderConfig read_gpt2_config(const JsonField& root) {
  const JsonField activation = root["activation_function"];
  if (activation.json() != "gelu_pytorch_tanh") require_setting(activation, "gelu_new");
  require_setting(root["scale_attn_weights"], true);
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) require_setting(root[key], false);
  // transformers lets the other families' keys override GPT-2's own.
  const auto size = [&](const char* own, const char* common, Index absent) {
    return size_or(root[common], size_or(root[own], absent));
  };
  return {.vocab = size_or(root["vocab_size"], 50257),
          .layers = size("n_layer", "num_hidden_layers", 12),
          .width = size("n_embd", "hidden_size", 768),
          .heads = size("n_head", "num_attention_heads", 12),
          .ffn = size_or(root["n_inner"], 0),
          .tie_embeddings = root["tie_word_embeddings"].flag_or(true),
          .context = size("n_positions", "max_position_embeddings", 1024),
          .norm_eps = real_or(root["layer_norm_epsilon"], 1e-5),
          .family = ModelFamily::gpt2};
}

inline DecoderConfig read_hugging_face_config(const Json& json, const std::string& file) {
  const JsonField root(json, file);
  const std::string type = root["model_type"].text();
  const bool mistral = type == "mistral";
  const auto traits =
      std::ranges::find_if(families, [&](const auto& each) { return each.type == (mistral ? "llama" : type); });
  if (traits == families.end()) {
    root["model_type"].refuse("is \"", type, "\", but quern reads llama, mistral, qwen2, qwen3 and gpt2");
  }
  root["architectures"].for_each(
      [&](const JsonField& name) { require_setting(name, mistral ? "MistralForCausalLM" : traits->architecture); });
  for (const char* key : {"auto_map", "per_layer_config"}) require_setting(root[key], nullptr);
  require_setting(root["is_causal"], true);

  const auto family = static_cast<ModelFamily>(traits - families.begin());
  const DecoderConfig config =
      family == ModelFamily::gpt2 ? read_gpt2_config(root) : read_rotary_config(root, family, mistral);
  try {
    return config.resolved();
  } catch (const InputError& error) {
    fail(file, ": ", error.what());
  }
}

}  // namespace quern::detail
