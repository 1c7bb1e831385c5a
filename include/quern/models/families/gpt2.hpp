// GPT-2: LayerNorm, learned positions, biases, GELU with no gate, and names of its own.
#pragma once

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<3> : FamilyDefaults {
  static constexpr FamilyInfo info{.name = "gpt2",
                                   .types = {"gpt2"},
                                   .class_name = "GPT2LMHeadModel",
                                   .activation = Activation::gelu_tanh,
                                   .activation_key = "activation_function",
                                   .gated = false,
                                   .gguf = {.architecture = "gpt2"}};

  static void complete(DecoderConfig& config) {
    info.refuse(config.kv_heads != config.heads, "fewer key and value heads than heads");
    info.refuse(config.heads * config.head_size != config.width, "a head size other than width / heads");
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    model.base_name = "transformer";
    model.layers_name = "h";
    model.stores_layers_transposed = true;
    model.embedding = {.vocab = config.vocab, .positions = config.context, .name = "wte", .positions_name = "wpe"};
    model.head.norm = {"ln_f", NormKind::layer, config.norm_eps};
    for (LayerSpec& layer : model.layers) {
      AttentionSpec& attention = attention_of(layer);
      attention.input_bias = attention.output_bias = layer.feed_forward.bias = true;
      attention.name = "attn";
      attention.fused_name = "c_attn";
      attention.output_name = layer.feed_forward.down_name = "c_proj";
      layer.feed_forward.up_name = "c_fc";
      layer.norms.before_mixer = {"ln_1", NormKind::layer, config.norm_eps};
      layer.norms.before_feed_forward = {"ln_2", NormKind::layer, config.norm_eps};
    }
  }

  static DecoderConfig read(const JsonField& root) {
    require_setting(root["scale_attn_weights"], true);
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"})
      require_setting(root[key], false);
    // transformers lets the other families' keys override GPT-2's own.
    const auto size = [&](const char* own, const char* common, Index absent) {
      return size_or(root[common], size_or(root[own], absent));
    };
    return {.vocab = size_or(root["vocab_size"], 50257),
            .layers = size("n_layer", "num_hidden_layers", 12),
            .width = size("n_embd", "hidden_size", 768),
            .heads = size("n_head", "num_attention_heads", 12),
            .ffn = size_or(root["n_inner"], 0),
            .tie_embeddings = root["tie_word_embeddings"].flag_or(true),
            .context = size("n_positions", "max_position_embeddings", 1024),
            .norm_eps = real_or(root["layer_norm_epsilon"], 1e-5),
            .activation = read_activation(root, info)};
  }

  static void write(const DecoderConfig& config, Json& json) {
    for (const char* key : {"num_key_value_heads", "head_dim"}) json.erase(key);
    rename_key(json, "num_hidden_layers", "n_layer");
    rename_key(json, "hidden_size", "n_embd");
    rename_key(json, "num_attention_heads", "n_head");
    rename_key(json, "intermediate_size", "n_inner");
    rename_key(json, "max_position_embeddings", "n_positions");
    rename_key(json, "rms_norm_eps", "layer_norm_epsilon");
    json["n_ctx"] = config.context;
    if (!config.activation) json["activation_function"] = "gelu_new";
  }
};

}  // namespace quern::detail
