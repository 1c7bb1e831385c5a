// Qwen2 and 2.5: biases on the queries, keys and values, and a window that is off unless asked for.
#pragma once

#include <numeric>
#include <vector>

#include "quern/models/families/llama.hpp"

namespace quern::detail {

inline void read_qwen_windows(const JsonField& root, const FamilyInfo& info, DecoderConfig& config) {
  const Index window = root["use_sliding_window"].flag_or(false) ? nullable_size(root, "sliding_window", 4096) : 0;
  const Index first_windowed = root["max_window_layers"].is_null() ? 28 : root["max_window_layers"].number();
  std::vector<Index> full_layers(std::min(first_windowed, config.layers));
  std::iota(full_layers.begin(), full_layers.end(), 0);
  read_windows(root, info, window, full_layers, config);
}

template <>
struct FamilyAt<1> : FamilyDefaults {
  static constexpr FamilyInfo info{.name = "qwen2",
                                   .types = {"qwen2"},
                                   .class_name = "Qwen2ForCausalLM",
                                   .options = Has::rope | Has::window | Has::full_attention_layers,
                                   .gguf = {.architecture = "qwen2"}};

  static void describe(const DecoderConfig& /*config*/, Architecture& model) {
    for (LayerSpec& layer : model.layers) attention_of(layer).input_bias = true;
  }

  static DecoderConfig read(const JsonField& root) {
    DecoderConfig config = read_common_keys(root, info, {.kv_heads = 32, .context = 32768, .norm_eps = 1e-6});
    read_qwen_windows(root, info, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    if (config.window > 0) json["use_sliding_window"] = true;
  }

  /// llama.cpp's Qwen2 has no factors for RoPE and no other head size, but its Llama has both, and takes the biases.
  static void choose_dialect(const DecoderConfig& config, GgufDialect& dialect) {
    if (needs_rope_factors(config, dialect) || config.heads * config.head_size != config.width)
      dialect = FamilyAt<0>::info.gguf;
  }

  static bool claims_gguf(const GgufKeyReader& keys, const FamilyInfo& /*info*/) {
    return keys.architecture() == "qwen2" || keys.architecture() == "llama";
  }
};

}  // namespace quern::detail
