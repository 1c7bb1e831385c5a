// OLMo 2: norms after each branch instead of before it, and one over all the heads of the queries and keys.
#pragma once

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<9> : FamilyDefaults {
  static constexpr FamilyInfo info{
      .name = "olmo2",
      .types = {"olmo2"},
      .class_name = "Olmo2ForCausalLM",
      .options = Has::rope | Has::attention_bias,
      .gguf = {.architecture = "olmo2", .has_any_head_size = false, .ties_embeddings = false, .window_period = 4}};

  static void describe(const DecoderConfig& config, Architecture& model) {
    for (LayerSpec& layer : model.layers) {
      layer.norms = {.after_mixer = NormSpec{"post_attention_layernorm", NormKind::rms, config.norm_eps},
                     .after_feed_forward = NormSpec{"post_feedforward_layernorm", NormKind::rms, config.norm_eps}};
      attention_of(layer).query_key_norm = QueryKeyNorm::all_heads;
    }
  }

  static DecoderConfig read(const JsonField& root) { return read_common_keys(root, info, {}); }

  /// A file with a window is an OLMo 3.
  static bool claims_gguf(const GgufKeyReader& keys, const FamilyInfo& /*info*/) {
    return keys.architecture() == "olmo2" && keys.count_or("attention.sliding_window", 0) == 0;
  }
};

}  // namespace quern::detail
