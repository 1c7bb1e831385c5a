// NanoChat: norms with no gain, also after the embedding and after RoPE, ReLU squared with no gate, and capped logits.
#pragma once

#include <array>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<12> : FamilyDefaults {
  static constexpr std::array settings{
      FamilySetting{.key = "final_logit_softcapping", .absent = 15, .may_be_off = true}};
  static constexpr FamilyInfo info{.name = "nanochat",
                                   .types = {"nanochat"},
                                   .class_name = "NanoChatForCausalLM",
                                   .options = Has::rope | Has::attention_bias,
                                   .activation = Activation::relu_squared,
                                   .gated = false,
                                   .settings = settings};

  static void describe(const DecoderConfig& config, Architecture& model) {
    const NormSpec norm{.kind = NormKind::rms_without_gain, .eps = config.norm_eps};
    model.embedding.norm = model.head.norm = norm;
    model.head.cap = setting_of(config, "final_logit_softcapping");
    for (LayerSpec& layer : model.layers) {
      layer.norms = {.before_mixer = norm, .before_feed_forward = norm};
      layer.feed_forward.up_name = "fc1";
      layer.feed_forward.down_name = "fc2";
      AttentionSpec& attention = attention_of(layer);
      attention.query_key_norm = QueryKeyNorm::each_head_after_rope;
      attention.norm = norm;
      attention.rope.value().reversed = true;
    }
  }

  static DecoderConfig read(const JsonField& root) { return read_common_keys(root, info, {.norm_eps = 1e-6}); }
};

}  // namespace quern::detail
