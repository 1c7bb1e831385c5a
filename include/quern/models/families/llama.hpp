// Llama 2 and 3, SmolLM2 and TinyLlama. With a window it is Mistral, and with one on some layers Ministral.
#pragma once

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<0> : FamilyDefaults {
  static constexpr FamilyInfo info{
      .name = "llama",
      .types = {"llama", "mistral", "ministral"},
      .class_name = "LlamaForCausalLM",
      .options = Has::rope | Has::window | Has::full_attention_layers | Has::attention_bias | Has::feed_forward_bias,
      .multimodal_type = "mistral3",
      .multimodal_text_type = "mistral",
      .gguf = {.architecture = "llama", .pairs_neighbours = true, .has_rope_factors = true, .has_biases = true}};

  static void complete(DecoderConfig& config) {
    info.refuse(config.window > 0 && (config.attention_bias || config.feed_forward_bias), "both biases and a window");
  }

  static DecoderConfig read(const JsonField& root) {
    const bool is_llama = root["model_type"].json() == "llama";
    DecoderConfig config = read_common_keys(
        root, info, {.kv_heads = is_llama ? 0 : 8, .context = is_llama ? 2048 : 131072, .norm_eps = 1e-6});
    // Mistral ignores these keys, and a bias that is stored all the same is refused as a tensor.
    if (!is_llama) config.attention_bias = config.feed_forward_bias = false;
    read_windows(root, info, is_llama ? 0 : nullable_size(root, "sliding_window", 4096), {}, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    if (config.window == 0) return;
    const bool is_mixed = !config.full_attention_layers.empty();
    json["model_type"] = is_mixed ? "ministral" : "mistral";
    json["architectures"][0] = is_mixed ? "MinistralForCausalLM" : "MistralForCausalLM";
    if (!is_mixed) json.erase("layer_types");
  }

  /// A file with biases on the inputs of attention alone is a Qwen2.
  static bool claims_gguf(const GgufKeyReader& keys, const FamilyInfo& /*info*/) {
    return keys.architecture() == "llama" &&
           (!keys.has_tensor("blk.0.attn_q.bias") || keys.has_tensor("blk.0.attn_output.bias"));
  }
};

}  // namespace quern::detail
