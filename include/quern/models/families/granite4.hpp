// The dense models of Granite 4, which transformers keeps in its hybrid class: Granite with one projection for the
// gate and the up, and with or without RoPE.
#pragma once

#include "quern/models/families/granite.hpp"

namespace quern::detail {

template <>
struct FamilyAt<6> : FamilyDefaults {
  using Granite = FamilyAt<5>;
  static constexpr FamilyInfo info{.name = "granite4",
                                   .types = {"granitemoehybrid"},
                                   .class_name = "GraniteMoeHybridForCausalLM",
                                   .options = Has::rope | Has::attention_bias | Has::unrotated_layers,
                                   .settings = Granite::settings,
                                   .gguf = Granite::info.gguf};

  static void complete(DecoderConfig& config) {
    Granite::complete(config);
    info.refuse(!config.unrotated_layers.empty() && config.unrotated_layers != every_nth_layer(config.layers, 1),
                "RoPE in some layers only");
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    Granite::describe(config, model);
    model.splits_gate_in_gguf = true;
    for (LayerSpec& layer : model.layers) {
      layer.feed_forward.name = "shared_mlp";
      layer.feed_forward.gate_name = "";
      layer.feed_forward.up_name = "input_linear";
      layer.feed_forward.down_name = "output_linear";
    }
  }

  static DecoderConfig read(const JsonField& root) {
    if (root["layer_types"].is_null()) root["layer_types"].refuse("is missing, which makes every layer a Mamba layer");
    if (root["num_local_experts"].number() != 0) refuse_setting(root["num_local_experts"]);
    DecoderConfig config = read_common_keys(root, info, {.ffn = 1024, .norm_eps = 1e-6});
    config.ffn = size_or(root["shared_intermediate_size"], 1024);
    if (root["position_embedding_type"].json() != "rope") config.unrotated_layers = every_nth_layer(config.layers, 1);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    json["shared_intermediate_size"] = config.ffn;
    json["layer_types"] = Json(config.layers, "attention");
    json["position_embedding_type"] = config.unrotated_layers.empty() ? "rope" : "nope";
    json["num_local_experts"] = json["num_experts_per_tok"] = 0;
    json["mamba_n_heads"] = 1;  // It is not used, but must divide the width.
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(!config.unrotated_layers.empty(), "no RoPE");
  }
};

}  // namespace quern::detail
