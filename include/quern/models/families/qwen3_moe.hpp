// Qwen3-MoE: Qwen3 with a mixture of experts in place of its feed-forward layers.
#pragma once

#include <vector>

#include "quern/models/families/qwen3.hpp"

namespace quern::detail {

template <>
struct FamilyAt<16> : FamilyDefaults {
  using Qwen3 = FamilyAt<2>;
  static constexpr FamilyInfo info{.name = "qwen3_moe",
                                   .types = {"qwen3_moe"},
                                   .class_name = "Qwen3MoeForCausalLM",
                                   .options = Has::rope | Has::window | Has::attention_bias | Has::experts,
                                   .gguf = {.architecture = "qwen3moe"}};

  static void complete(DecoderConfig& config) {
    if (config.experts.count == 0) config.experts.count = 8;
  }

  static void describe(const DecoderConfig& config, Architecture& model) { Qwen3::describe(config, model); }

  static DecoderConfig read(const JsonField& root) {
    DecoderConfig config = read_common_keys(root, info,
                                            {.vocab = 151936,
                                             .layers = 24,
                                             .width = 2048,
                                             .heads = 32,
                                             .kv_heads = 4,
                                             .ffn = 6144,
                                             .context = 32768,
                                             .norm_eps = 1e-6});
    read_windows(root, info,
                 root["use_sliding_window"].flag_or(false) ? nullable_size(root, "sliding_window", 4096) : 0, {},
                 config);
    std::vector<Index> dense =
        all_layers_but(config.layers, every_nth_layer(config.layers, size_or(root["decoder_sparse_step"], 1)));
    for (const Index layer : layer_list(root["mlp_only_layers"])) {
      if (layer < config.layers) dense.push_back(layer);
    }
    config.experts = {.count = size_or(root["num_local_experts"], size_or(root["num_experts"], 128)),
                      .per_token = size_or(root["num_experts_per_tok"], 8),
                      .ffn = size_or(root["moe_intermediate_size"], 768),
                      .normalizes = root["norm_topk_prob"].flag_or(false),
                      .balancing = real_or(root["router_aux_loss_coef"], 0.001),
                      .dense_layers = dense};
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    Qwen3::write(config, json);
    json["num_experts"] = config.experts.count;
    json["num_experts_per_tok"] = config.experts.per_token;
    json["moe_intermediate_size"] = config.experts.ffn;
    json["norm_topk_prob"] = config.experts.normalizes;
    json["router_aux_loss_coef"] = config.experts.balancing;
    json["decoder_sparse_step"] = 1;
    json["mlp_only_layers"] = config.experts.dense_layers;
  }
};

}  // namespace quern::detail
