// Gemma 3: norms before and after each branch with gains of 1 + w, GeGLU, a scaled embedding, and five windowed
// layers to each full one, with a RoPE of their own.
#pragma once

#include <array>
#include <cmath>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<4> : FamilyDefaults {
  static constexpr std::array settings{FamilySetting{"query_pre_attn_scalar", 256},
                                       FamilySetting{"final_logit_softcapping", 0, "final_logit_softcapping", true}};
  static constexpr FamilyInfo info{
      .name = "gemma3",
      .types = {"gemma3_text"},
      .class_name = "Gemma3ForCausalLM",
      .options = Has::rope | Has::window | Has::full_attention_layers | Has::attention_bias | Has::window_rope,
      .multimodal_type = "gemma3",
      .activation = Activation::gelu_tanh,
      .activation_key = "hidden_activation",
      .settings = settings,
      .gguf = {.architecture = "gemma3", .window_period = 6}};

  static void complete(DecoderConfig& config) {
    const double scalar = config.settings.fill("query_pre_attn_scalar", config.head_size);
    info.refuse(scalar != std::floor(scalar) || scalar > 1e9,
                "a query_pre_attn_scalar that is not a small whole number");
  }

  static void make_usual(DecoderConfig& config) {
    config.rope_theta = 1e6;
    config.window_rope_theta = 1e4;
    if (config.window > 0) config.full_attention_layers = every_nth_layer(config.layers, 6);
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    const auto norm = [&](std::string_view name) { return NormSpec{name, NormKind::rms_plus_one, config.norm_eps}; };
    model.embedding.scale = std::sqrt(config.width);
    model.head.norm = norm("norm");
    model.head.cap = setting_of(config, "final_logit_softcapping");
    for (LayerSpec& layer : model.layers) {
      layer.norms = {norm("input_layernorm"), norm("post_attention_layernorm"), norm("pre_feedforward_layernorm"),
                     norm("post_feedforward_layernorm")};
      AttentionSpec& attention = attention_of(layer);
      attention.scale = 1 / std::sqrt(setting_of(config, "query_pre_attn_scalar"));
      attention.query_key_norm = QueryKeyNorm::each_head;
      attention.norm = norm("");
    }
  }

  /// A multimodal model's config.json leaves out each size that has its default.
  static DecoderConfig read(const JsonField& root) {
    require_setting(root["attn_logit_softcapping"], nullptr);
    require_setting(root["use_bidirectional_attention"], false);
    DecoderConfig config = read_common_keys(root, info,
                                            {.vocab = 262208,
                                             .layers = 26,
                                             .width = 2304,
                                             .heads = 8,
                                             .kv_heads = 4,
                                             .head_size = 256,
                                             .ffn = 9216,
                                             .tie_embeddings = true,
                                             .context = 131072,
                                             .rope_theta = 1e6,
                                             .norm_eps = 1e-6,
                                             .window_rope_theta = real_or(root["rope_local_base_freq"], 1e4)});
    read_windows(root, info, nullable_size(root, "sliding_window", 4096),
                 every_nth_layer(config.layers, size_or(root["sliding_window_pattern"], 6)), config);
    return config;
  }

  /// With the older keys too, which are all that some readers know.
  static void write(const DecoderConfig& config, Json& json) {
    json["query_pre_attn_scalar"] = std::llround(setting_of(config, "query_pre_attn_scalar"));
    if (config.window > 0) json["rope_local_base_freq"] = config.window_rope_theta;
    if (const Index period = window_period(config); period > 0) json["sliding_window_pattern"] = period;
  }

  /// llama.cpp has no key for it, and takes a model of 62 layers for the one of 27B.
  static double scalar_in_gguf(const DecoderConfig& config) {
    return static_cast<double>(config.layers == 62 ? config.width / config.heads : config.head_size);
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(setting_of(config, "query_pre_attn_scalar") != scalar_in_gguf(config), "this query_pre_attn_scalar");
    keys.refuse(config.window > 0 && config.rope_scaling && config.rope_scaling->kind == RopeScalingKind::yarn,
                "YaRN beside a window");
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    config.settings["query_pre_attn_scalar"] = scalar_in_gguf(config);
    config.window_rope_theta = keys.real_or("rope.freq_base_swa", 1e4);
  }
};

}  // namespace quern::detail
