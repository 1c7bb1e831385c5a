// OLMo 3: OLMo 2 with three windowed layers to each full one. Only the full ones scale their RoPE.
#pragma once

#include "quern/models/families/olmo2.hpp"

namespace quern::detail {

template <>
struct FamilyAt<10> : FamilyDefaults {
  using Olmo2 = FamilyAt<9>;
  static constexpr FamilyInfo info{
      .name = "olmo3",
      .types = {"olmo3"},
      .class_name = "Olmo3ForCausalLM",
      .options = Has::rope | Has::window | Has::full_attention_layers | Has::attention_bias | Has::window_rope,
      .gguf = Olmo2::info.gguf};

  static void make_usual(DecoderConfig& config) {
    if (config.window > 0) config.full_attention_layers = every_nth_layer(config.layers, 4);
  }

  static void describe(const DecoderConfig& config, Architecture& model) { Olmo2::describe(config, model); }

  /// As in transformers, a plain `rope_theta` does not reach the windowed layers.
  static DecoderConfig read(const JsonField& root) {
    DecoderConfig config = read_common_keys(root, info, {.rope_theta = 5e5, .window_rope_theta = 5e5});
    read_windows(root, info, nullable_size(root, "sliding_window", 4096), every_nth_layer(config.layers, 4), config);
    return config;
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(config.window > 0 && config.window_rope_theta != config.rope_theta, "two bases for RoPE");
  }
};

}  // namespace quern::detail
