// Granite 3: Llama with multipliers on the embedding, the scores, each branch and the logits.
#pragma once

#include <array>
#include <cmath>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<5> : FamilyDefaults {
  static constexpr std::array settings{FamilySetting{"embedding_multiplier", 1, "embedding_scale"},
                                       FamilySetting{"attention_multiplier", 1, "attention.scale"},
                                       FamilySetting{"residual_multiplier", 1, "residual_scale"},
                                       FamilySetting{"logits_scaling", 1, "logit_scale"}};
  static constexpr FamilyInfo info{
      .name = "granite",
      .types = {"granite"},
      .class_name = "GraniteForCausalLM",
      .options = Has::rope | Has::attention_bias | Has::feed_forward_bias,
      .settings = settings,
      .gguf = {.architecture = "granite", .pairs_neighbours = true, .has_rope_factors = true, .has_biases = true}};

  static void complete(DecoderConfig& config) {
    config.settings.fill("attention_multiplier", 1 / std::sqrt(config.head_size));
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    model.embedding.scale = setting_of(config, "embedding_multiplier");
    model.head.scale = 1 / setting_of(config, "logits_scaling");
    for (LayerSpec& layer : model.layers) {
      attention_of(layer).scale = setting_of(config, "attention_multiplier");
      layer.residual_scale = setting_of(config, "residual_multiplier");
    }
  }

  static DecoderConfig read(const JsonField& root) { return read_common_keys(root, info, {.norm_eps = 1e-6}); }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& /*config*/) {
    require_setting(keys["rope.scaling.finetuned"], true);  // which turns RoPE on or off here
  }
};

}  // namespace quern::detail
