// Ministral 3: Mistral with YaRN, and queries that grow with their position.
#pragma once

#include <array>

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<11> : FamilyDefaults {
  static constexpr const char* growth = "llama_4_scaling_beta";
  static constexpr std::array settings{FamilySetting{growth, 0, "attention.temperature_scale", true}};
  static constexpr FamilyInfo info{
      .name = "ministral3",
      .types = {"ministral3"},
      .class_name = "Ministral3ForCausalLM",
      .options = Has::rope | Has::window,
      .settings = settings,
      .gguf = {.architecture = "mistral3", .pairs_neighbours = true, .has_rope_factors = true, .has_yarn_turns = true}};

  static Index original_context(const DecoderConfig& config) {
    return config.rope_scaling ? config.rope_scaling->original_context : config.context;
  }

  /// Only a scaling has an original context, so one that changes nothing keeps it.
  static void set_original_context(DecoderConfig& config, Index original) {
    if (original == original_context(config)) return;
    if (!config.rope_scaling) config.rope_scaling = {.factor = 1, .kind = RopeScalingKind::linear};
    info.refuse(config.rope_scaling->kind == RopeScalingKind::dynamic, "dynamic RoPE with another original context");
    config.rope_scaling->original_context = original;
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    for (LayerSpec& layer : model.layers) {
      RopeSpec& rope = attention_of(layer).rope.value();
      rope.query_growth = setting_of(config, growth);
      rope.query_period = original_context(config);
    }
  }

  /// Its setting is among those of RoPE, and is taken out of them here.
  static DecoderConfig read(const JsonField& root) {
    Json json = root.object();
    const char* key = rope_key(root);
    if (root[key].is_null()) {
      json[key] = Json::parse(R"({"type": "yarn", "rope_theta": 1e6, "factor": 16, "attention_factor": 1,
                                  "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})");
    }
    const JsonField rope = root.with_value(json)[key];
    const Index original = size_or(rope["original_max_position_embeddings"], 0);
    json[growth] = required_real(rope[growth]);
    json[key].erase(growth);
    DecoderConfig config = read_common_keys(root.with_value(json), info,
                                            {.vocab = 131072,
                                             .layers = 34,
                                             .width = 4096,
                                             .heads = 32,
                                             .kv_heads = 8,
                                             .head_size = 128,
                                             .ffn = 14336,
                                             .context = 262144});
    if (original > 0) set_original_context(config, original);
    read_windows(root, info, size_or(root["sliding_window"], 0), {}, config);
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    for (const char* key : {growth, "rope_theta", "rope_scaling"}) json.erase(key);
    Json& rope = json["rope_parameters"] = rope_parameters(config.rope_theta, config.rope_scaling);
    rope[growth] = setting_of(config, growth);
    rope["original_max_position_embeddings"] = original_context(config);
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.set_size("rope.scaling.original_context_length", original_context(config));
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    set_original_context(config, keys.count_or("rope.scaling.original_context_length", config.context));
  }
};

}  // namespace quern::detail
