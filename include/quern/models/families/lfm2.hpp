// LFM2 and LFM2.5: gated short convolutions, with attention in about every third layer.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<14> : FamilyDefaults {
  static constexpr std::array settings{
      FamilySetting{.key = "conv_L_cache", .absent = 3, .gguf_key = "shortconv.l_cache", .kind = SettingKind::size},
      FamilySetting{.key = "conv_bias", .absent = 0, .may_be_off = true, .kind = SettingKind::flag}};
  static constexpr FamilyInfo info{.name = "lfm2",
                                   .types = {"lfm2"},
                                   .class_name = "Lfm2ForCausalLM",
                                   .options = Has::rope | Has::recurrent_layers,
                                   .multimodal_type = "lfm2_vl",
                                   .settings = settings,
                                   .gguf = {.architecture = "lfm2", .has_any_head_size = false, .sizes_vary = true},
                                   .recurrent_type = "conv"};

  static void complete(DecoderConfig& config) { info.refuse(config.activation.has_value(), "another activation"); }

  static void make_usual(DecoderConfig& config) {
    config.recurrent_layers = between_attention_layers(config.layers, 3);
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    model.head.norm.name = "embedding_norm";
    model.gguf_final_norm = "token_embd_norm";
    for (LayerSpec& layer : model.layers) {
      layer.norms = {.before_mixer = NormSpec{"operator_norm", NormKind::rms, config.norm_eps},
                     .before_feed_forward = NormSpec{"ffn_norm", NormKind::rms, config.norm_eps}};
      layer.feed_forward.name = "feed_forward";
      layer.feed_forward.gate_name = "w1";
      layer.feed_forward.up_name = "w3";
      layer.feed_forward.down_name = "w2";
      AttentionSpec& attention = attention_of(layer);
      attention.query_key_norm = QueryKeyNorm::each_head;
      attention.output_name = "out_proj";
      attention.query_norm_name = "q_layernorm";
      attention.key_norm_name = "k_layernorm";
    }
    for (const Index layer : config.recurrent_layers) {
      model.layers[layer].mixer =
          ShortConvolutionSpec{size_of(config, "conv_L_cache"), size_of(config, "conv_bias") != 0,
                               model.layers[layer].feed_forward.output_gain};
    }
  }

  static Index read_ffn(const JsonField& root, Index given) {
    const Index size = size_or(root["block_ff_dim"], given);
    if (!root["block_auto_adjust_ff_dim"].flag_or(true)) return size;
    const Index gated_size = 2 * size / 3;
    const JsonField multiplier = root["block_ffn_dim_multiplier"];
    if (multiplier.is_null() && root.object().contains("block_ffn_dim_multiplier")) return gated_size;
    const double scaled = real_or(multiplier, 1) * static_cast<double>(gated_size);
    if (scaled < 1 || scaled > 1e9) multiplier.refuse("leaves a feed-forward size of ", scaled);
    return round_up(static_cast<Index>(scaled), size_or(root["block_multiple_of"], 256));
  }

  static DecoderConfig read(const JsonField& root) {
    Json json = root.object();
    for (const char* unread : {"hidden_act", "rms_norm_eps"}) json.erase(unread);
    DecoderConfig config = read_common_keys(root.with_value(json), info,
                                            {.vocab = 65536,
                                             .layers = 32,
                                             .width = 2560,
                                             .heads = 32,
                                             .kv_heads = 8,
                                             .ffn = 12288,
                                             .tie_embeddings = true,
                                             .context = 128000,
                                             .rope_theta = 1e6,
                                             .norm_eps = real_or(root["norm_eps"], 1e-5)});
    config.ffn = read_ffn(root, config.ffn);
    config.tie_embeddings = root["tie_embedding"].flag_or(config.tie_embeddings);
    if (root["layer_types"].is_null() && !root["full_attn_idxs"].is_null())
      config.recurrent_layers = all_layers_but(config.layers, layer_list(root["full_attn_idxs"]));
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    rename_key(json, "rms_norm_eps", "norm_eps");
    json.erase("hidden_act");
    json["block_auto_adjust_ff_dim"] = false;
    json.update({{"block_dim", config.width}, {"block_multiple_of", 1}, {"block_ffn_dim_multiplier", 1.0}});  // for MLX
  }

  /// A convolution is a layer with no key heads.
  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(size_of(config, "conv_bias") != 0, "conv_bias");
    keys.refuse(size_of(config, "conv_L_cache") == 1, "a conv_L_cache of 1");
    std::vector<std::int32_t> kv_heads(config.layers, static_cast<std::int32_t>(config.kv_heads));
    for (const Index layer : config.recurrent_layers) kv_heads[layer] = 0;
    keys.set_list("attention.head_count_kv", kv_heads);
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    require_setting(keys["attention.sliding_window"], 0);
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (keys.count_at("attention.head_count_kv", layer) == 0) config.recurrent_layers.push_back(layer);
    }
  }
};

}  // namespace quern::detail
