// Phi-3, Phi-4 and Phi-4-mini: fused projections, RoPE on a part of each head, and LongRoPE.
#pragma once

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<8> : FamilyDefaults {
  static constexpr FamilyInfo info{
      .name = "phi3",
      .types = {"phi3"},
      .class_name = "Phi3ForCausalLM",
      .options = Has::rope | Has::window | Has::partial_rope,
      .gguf = {.architecture = "phi3", .has_rope_factors = true, .has_any_head_size = false}};

  static void complete(DecoderConfig& config) {
    info.refuse(config.rope_scaling && config.rope_scaling->kind != RopeScalingKind::longrope,
                "other RoPE scaling than LongRoPE");
  }

  static void describe(const DecoderConfig& /*config*/, Architecture& model) {
    for (LayerSpec& layer : model.layers) {
      attention_of(layer).fused_name = "qkv_proj";
      layer.feed_forward.gate_name = "";
      layer.feed_forward.up_name = "gate_up_proj";
    }
  }

  static DecoderConfig read(const JsonField& root) {
    Json json = root.object();
    json.emplace("original_max_position_embeddings", 4096U);
    // Its first checkpoints gave LongRoPE other names.
    for (const char* rope : {"/rope_scaling/type", "/rope_scaling/rope_type", "/rope_parameters/rope_type"}) {
      const Json::json_pointer type(rope);
      if (json.contains(type) && (json[type] == "su" || json[type] == "yarn")) json[type] = "longrope";
    }
    DecoderConfig config = read_common_keys(root.with_value(json), info, {.context = 4096});
    read_windows(root, info, size_or(root["sliding_window"], 0), {}, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    json["original_max_position_embeddings"] =
        config.rope_scaling ? config.rope_scaling->original_context : config.context;
  }

  /// llama.cpp keeps the window in the file, but does not apply it.
  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.set_size("attention.sliding_window", config.window);
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    config.window = keys.count_or("attention.sliding_window", 0);
  }
};

}  // namespace quern::detail
