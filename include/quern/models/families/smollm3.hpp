// SmolLM3: Llama with no RoPE in every fourth layer.
#pragma once

#include <vector>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<7> : FamilyDefaults {
  static constexpr FamilyInfo info{.name = "smollm3",
                                   .types = {"smollm3"},
                                   .class_name = "SmolLM3ForCausalLM",
                                   .options = Has::rope | Has::window | Has::full_attention_layers |
                                              Has::attention_bias | Has::feed_forward_bias | Has::unrotated_layers,
                                   .gguf = {.architecture = "smollm3", .pairs_neighbours = true}};

  static void make_usual(DecoderConfig& config) { config.unrotated_layers = every_nth_layer(config.layers, 4); }

  static DecoderConfig read(const JsonField& root) {
    DecoderConfig config = read_common_keys(
        root, info, {.kv_heads = 4, .tie_embeddings = true, .context = 32768, .rope_theta = 2e6, .norm_eps = 1e-6});
    const JsonField listed = root["no_rope_layers"];  // Despite its name, it has 1 for a layer with RoPE.
    const Index interval = size_or(root["no_rope_layer_interval"], 4);
    std::vector<Index> rotated_layers;
    for (Index layer = 0; layer < config.layers; ++layer) {
      const bool rotates = listed.is_null() ? (layer + 1) % interval != 0 : listed.element(layer).number() != 0;
      (rotates ? rotated_layers : config.unrotated_layers).push_back(layer);
    }
    const bool has_window = root["use_sliding_window"].flag_or(false) || !root["layer_types"].is_null();
    read_windows(root, info, has_window ? size_or(root["sliding_window"], 0) : 0, rotated_layers, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    Json& rotates = json["no_rope_layers"] = Json(config.layers, 1);
    for (const Index layer : config.unrotated_layers) rotates[layer] = 0;
    if (config.window > 0) json["use_sliding_window"] = true;
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(config.unrotated_layers != every_nth_layer(config.layers, 4),
                "other layers than every fourth without RoPE");
  }

  static void read_gguf(const GgufKeyReader& /*keys*/, DecoderConfig& config) { make_usual(config); }
};

}  // namespace quern::detail
