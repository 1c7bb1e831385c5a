// Qwen3: an RMSNorm on each head of the queries and keys.
#pragma once

#include "quern/models/families/qwen2.hpp"

namespace quern::detail {

template <>
struct FamilyAt<2> : FamilyDefaults {
  static constexpr FamilyInfo info{
      .name = "qwen3",
      .types = {"qwen3"},
      .class_name = "Qwen3ForCausalLM",
      .options = Has::rope | Has::window | Has::full_attention_layers | Has::attention_bias,
      .gguf = {.architecture = "qwen3"}};

  static void describe(const DecoderConfig& /*config*/, Architecture& model) {
    for (LayerSpec& layer : model.layers) attention_of(layer).query_key_norm = QueryKeyNorm::each_head;
  }

  static DecoderConfig read(const JsonField& root) {
    DecoderConfig config =
        read_common_keys(root, info, {.kv_heads = 32, .head_size = 128, .context = 32768, .norm_eps = 1e-6});
    read_qwen_windows(root, info, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    if (config.window > 0) json["use_sliding_window"] = true;
  }
};

}  // namespace quern::detail
