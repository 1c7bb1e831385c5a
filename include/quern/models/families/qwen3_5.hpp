// Qwen3.5: the gated delta rule in three layers of four, a gate on attention, and RoPE on a quarter of each head.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<15> : FamilyDefaults {
  static constexpr std::array settings{
      FamilySetting{"linear_conv_kernel_dim", 4, "ssm.conv_kernel", false, SettingKind::size},
      FamilySetting{"linear_key_head_dim", 128, "ssm.state_size", false, SettingKind::size},
      FamilySetting{"linear_value_head_dim", 128, "", false, SettingKind::size},
      FamilySetting{"linear_num_key_heads", 16, "ssm.group_count", false, SettingKind::size},
      FamilySetting{"linear_num_value_heads", 32, "ssm.time_step_rank", false, SettingKind::size}};
  static constexpr FamilyInfo info{
      .name = "qwen3_5",
      .types = {"qwen3_5_text", "qwen3_5"},
      .class_name = "Qwen3_5ForCausalLM",
      .options = Has::rope | Has::partial_rope | Has::attention_bias | Has::recurrent_layers,
      .multimodal_type = "qwen3_5",
      .settings = settings,
      .gguf = {.architecture = "qwen35"},
      .recurrent_type = "linear_attention",
      .causal_lm_is_text_half = true,
      .mlx_type = "qwen3_5"};

  /// By default a delta layer has the heads of an attention layer.
  static void complete(DecoderConfig& config) {
    config.settings.fill("linear_value_head_dim", config.settings.fill("linear_key_head_dim", config.head_size));
    const double key_heads = config.settings.fill("linear_num_key_heads", config.heads);
    info.refuse(std::fmod(config.settings.fill("linear_num_value_heads", key_heads), key_heads) != 0,
                "linear_num_value_heads that are not a multiple of its linear_num_key_heads");
  }

  static void make_usual(DecoderConfig& config) {
    config.recurrent_layers = between_attention_layers(config.layers, 4);
    config.rotary_size = round_up(ceil_div(config.head_size, 4), 2);
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    const auto norm = [&](std::string_view name) { return NormSpec{name, NormKind::rms_plus_one, config.norm_eps}; };
    model.head.norm = norm("norm");
    model.mlx_outer_prefix = "language_model.";
    model.gguf_feed_forward_norm = "post_attention_norm";
    for (LayerSpec& layer : model.layers) {
      layer.norms = {.before_mixer = norm("input_layernorm"), .before_feed_forward = norm("post_attention_layernorm")};
      AttentionSpec& attention = attention_of(layer);
      attention.gated = true;
      attention.query_key_norm = QueryKeyNorm::each_head;
      attention.norm = norm("");
    }
    for (const Index layer : config.recurrent_layers) {
      model.layers[layer].mixer = GatedDeltaSpec{.key_heads = size_of(config, "linear_num_key_heads"),
                                                 .heads = size_of(config, "linear_num_value_heads"),
                                                 .key_size = size_of(config, "linear_key_head_dim"),
                                                 .value_size = size_of(config, "linear_value_head_dim"),
                                                 .taps = size_of(config, "linear_conv_kernel_dim"),
                                                 .activation = model.layers[layer].feed_forward.activation,
                                                 .norm_eps = config.norm_eps,
                                                 .output_gain = model.layers[layer].feed_forward.output_gain};
    }
  }

  static DecoderConfig read(const JsonField& root) {
    Json json = root.object();
    json.emplace("partial_rotary_factor", 0.25);
    // The sections of RoPE differ only for images.
    for (const char* rope : {"rope_parameters", "rope_scaling"}) {
      if (!json[rope].is_object()) continue;
      for (const char* key : {"mrope_section", "mrope_interleaved"}) json[rope].erase(key);
    }
    DecoderConfig config = read_common_keys(root.with_value(json), info,
                                            {.vocab = 248320,
                                             .layers = 32,
                                             .width = 4096,
                                             .heads = 16,
                                             .kv_heads = 4,
                                             .head_size = 256,
                                             .ffn = 12288,
                                             .context = 32768,
                                             .norm_eps = 1e-6});
    if (root["layer_types"].is_null()) {
      const Index period = size_or(root["full_attention_interval"], 4);
      config.recurrent_layers = all_layers_but(config.layers, every_nth_layer(config.layers, period));
    }
    return config;
  }

  /// The period of its attention layers, if they have one. Readers that know only this key fail on other layouts.
  static Index attention_period(const DecoderConfig& config) {
    const std::vector<Index> attending = all_layers_but(config.layers, config.recurrent_layers);
    return 1 + (attending.empty() ? config.layers : attending.front());
  }

  /// MLX reads only these keys for RoPE and the layers.
  static void write(const DecoderConfig& config, Json& json) {
    json.emplace("partial_rotary_factor", 1.0);
    json.erase("rope_scaling");
    json["rope_parameters"] = rope_parameters(config.rope_theta, config.rope_scaling);
    json["rope_parameters"]["partial_rotary_factor"] = json["partial_rotary_factor"];
    json["full_attention_interval"] = attention_period(config);
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    const Index size = size_of(config, "linear_value_head_dim");
    keys.refuse(size != size_of(config, "linear_key_head_dim"), "linear keys and values of two sizes");
    keys.refuse(size_of(config, "linear_conv_kernel_dim") == 1, "a linear_conv_kernel_dim of 1");
    keys.set_size("ssm.inner_size", size * size_of(config, "linear_num_value_heads"));
    keys.set_list("rope.dimension_sections", std::vector<std::int32_t>{11, 11, 10, 0});
    std::vector<bool> recurrent(config.layers);
    for (const Index layer : config.recurrent_layers) recurrent[layer] = true;
    keys.set_list("attention.recurrent_layers", recurrent);
    keys.set_size("full_attention_interval", attention_period(config));
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    config.settings["linear_value_head_dim"] = static_cast<double>(keys.size("ssm.state_size"));
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (keys.has_tensor(message("blk.", layer, ".ssm_a"))) config.recurrent_layers.push_back(layer);
    }
  }
};

}  // namespace quern::detail
