// Gemma 4's text model: an embedding for each layer, last layers that share keys and values, larger heads in the layers
// without a window, and perhaps experts beside each feed-forward layer.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "quern/models/families/common.hpp"
#include "quern/models/gguf/rope_keys.hpp"

namespace quern::detail {

template <>
struct FamilyAt<17> : FamilyDefaults {
  static constexpr std::array settings{
      FamilySetting{"final_logit_softcapping", 0, "final_logit_softcapping", true},
      FamilySetting{"global_head_dim", 512, "", false, SettingKind::size},
      FamilySetting{"num_global_key_value_heads", 0, "", true, SettingKind::size},
      FamilySetting{"global_rotary_share", 1},  // config.json has it as the full layers' partial_rotary_factor
      FamilySetting{"hidden_size_per_layer_input", 256, "embedding_length_per_layer_input", true, SettingKind::size},
      FamilySetting{"num_kv_shared_layers", 0, "attention.shared_kv_layers", true, SettingKind::size},
      FamilySetting{"attention_k_eq_v", 0, "", true, SettingKind::flag},
      FamilySetting{"use_double_wide_mlp", 0, "", true, SettingKind::flag}};
  static constexpr FamilyInfo info{
      .name = "gemma4",
      .types = {"gemma4_text"},
      .class_name = "Gemma4ForCausalLM",
      .options = Has::rope | Has::window | Has::full_attention_layers | Has::attention_bias | Has::window_rope |
                 Has::experts | Has::per_layer_config,
      .multimodal_type = "gemma4",
      .activation = Activation::gelu_tanh,
      .activation_key = "hidden_activation",
      .settings = settings,
      .gguf = {.architecture = "gemma4", .window_period = 6, .sizes_vary = true, .lists_windows = true},
      .multimodal_keeps_cap = true};

  /// For each layer, the one whose keys and values it uses, if any: the last of its kind that has its own.
  static std::vector<std::optional<Index>> lenders(const DecoderConfig& config) {
    std::vector<std::optional<Index>> all(config.layers);
    std::optional<Index> last_windowed, last_full;
    for (Index layer = 0; layer < config.layers; ++layer) {
      std::optional<Index>& last = config.window_of(layer) > 0 ? last_windowed : last_full;
      if (layer < config.layers - size_of(config, "num_kv_shared_layers")) {
        last = layer;
      } else {
        info.refuse(!last, "a layer that shares keys and values with no earlier layer of its kind");
        all[layer] = last;
      }
    }
    return all;
  }

  static void complete(DecoderConfig& config) {
    // As in transformers, the last layer has no window.
    if (config.window_of(config.layers - 1) > 0) config.full_attention_layers.push_back(config.layers - 1);
    config.settings.fill("hidden_size_per_layer_input", 0);
    const double size = config.settings.fill("global_head_dim", config.head_size);
    info.refuse(std::fmod(size, 2) != 0, "an odd global_head_dim");
    double& kv_heads = config.settings["num_global_key_value_heads"];
    if (kv_heads == 0) kv_heads = static_cast<double>(config.kv_heads);
    info.refuse(std::fmod(config.heads, kv_heads) != 0, "num_global_key_value_heads that do not divide its heads");
    const double share = config.settings.fill("global_rotary_share", 1);
    info.refuse(share > 1, "RoPE on more than a whole head");
    info.refuse(config.rope_scaling && config.rope_scaling->kind != RopeScalingKind::linear &&
                    (share < 1 || config.rope_scaling->kind == RopeScalingKind::longrope),
                "this scaling of its full layers' RoPE");
    info.refuse(!config.experts.dense_layers.empty(), "layers without its experts");
    info.refuse(!config.experts.normalizes, "experts whose weights are not normalized");
  }

  static void check(const DecoderConfig& config) { lenders(config); }

  static void make_usual(DecoderConfig& config) {
    config.rope_theta = 1e6;
    config.window_rope_theta = 1e4;
    config.settings["global_rotary_share"] = 0.25;
    config.settings["hidden_size_per_layer_input"] = static_cast<double>(round_up(ceil_div(config.width, 8), 32));
    if (config.window == 0) return;
    config.full_attention_layers = every_nth_layer(config.layers, 6);
    config.settings["global_head_dim"] = static_cast<double>(2 * config.head_size);
  }

  static Index turning_pairs(const DecoderConfig& config) {
    return static_cast<Index>(setting_of(config, "global_rotary_share") * setting_of(config, "global_head_dim") / 2);
  }

  static void describe_attention(const DecoderConfig& config, AttentionSpec& attention) {
    if (attention.window == 0) {
      attention.head_size = size_of(config, "global_head_dim");
      attention.kv_heads = size_of(config, "num_global_key_value_heads");
      attention.values_from_keys = size_of(config, "attention_k_eq_v") != 0;
      attention.rope = {.size = attention.head_size,
                        .theta = config.rope_theta,
                        .scaling = config.rope_scaling,
                        .still_pairs = attention.head_size / 2 - turning_pairs(config)};
    }
    attention.normalizes_values = true;
    attention.query_key_norm = QueryKeyNorm::each_head;
    // The scores have no scale, so a new model has the usual one in the gains.
    attention.scale = 1;
    attention.norm.first_gain = std::pow(attention.head_size, -0.25);
  }

  static void describe(const DecoderConfig& config, Architecture& model) {
    const auto norm = [&](std::string_view name) { return NormSpec{name, NormKind::rms, config.norm_eps}; };
    model.embedding.scale = std::sqrt(config.width);
    model.head.cap = setting_of(config, "final_logit_softcapping");
    model.stores_experts_apart = false;
    model.mlx_experts_name = "experts.switch_glu";
    if (const Index size = size_of(config, "hidden_size_per_layer_input"); size > 0)
      model.layer_embedding = {size, model.layers[0].feed_forward.activation, config.norm_eps};
    const std::vector<std::optional<Index>> keys_from = lenders(config);
    for (Index number = 0; LayerSpec& layer : model.layers) {
      describe_attention(config, attention_of(layer));
      attention_of(layer).keys_from = keys_from[number++];
      layer.norms = {norm("input_layernorm"), norm("post_attention_layernorm"), norm("pre_feedforward_layernorm"),
                     norm("post_feedforward_layernorm")};
      layer.output_scale_name = "layer_scalar";
      if (layer.keys_from() && size_of(config, "use_double_wide_mlp") != 0) layer.feed_forward.hidden *= 2;
      if (!layer.experts) continue;
      layer.experts->name = "experts";
      layer.experts->router_name = "router.proj";
      layer.experts->router_norm = norm("router");
      layer.beside_experts = {norm("post_feedforward_layernorm_1"), norm("pre_feedforward_layernorm_2"),
                              norm("post_feedforward_layernorm_2")};
    }
  }

  /// Newer files give the sizes of the full layers one by one, where they differ from the others'.
  static void read_full_layers(const JsonField& root, DecoderConfig& config) {
    if (!root.object().contains("per_layer_config")) {
      if (size_of(config, "attention_k_eq_v") == 0) config.settings["num_global_key_value_heads"] = 0;
      return;
    }
    const JsonField all = root["per_layer_config"].or_empty();
    std::vector<Json> own(config.layers, Json::object());
    for (const auto& [key, sizes] : all.object().items()) {
      const bool is_number = !key.empty() && key.size() < 9 && key.find_first_not_of("0123456789") == std::string::npos;
      if (!is_number || std::stol(key) >= config.layers) all[key].refuse("is not one of the layers");
      own[std::stol(key)] = all[key].object();
    }
    const JsonField last = all[std::to_string(config.layers - 1)].with_value(own.back());
    for (const auto& [key, size] : own.back().items()) {
      if (key != "head_dim" && key != "num_key_value_heads") refuse_setting(last[key]);
    }
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (own[layer] != (config.window_of(layer) == 0 ? own.back() : Json::object()))
        all.refuse("must give the same sizes to all the full layers, and none to the others, unlike layer ", layer);
    }
    config.settings["global_head_dim"] = static_cast<double>(size_or(last["head_dim"], config.head_size));
    config.settings["num_global_key_value_heads"] = static_cast<double>(size_or(last["num_key_value_heads"], 0));
  }

  static DecoderConfig read(const JsonField& root) {
    if (root["use_bidirectional_attention"].json() != "vision")
      require_setting(root["use_bidirectional_attention"], nullptr);
    Json json = root.object();
    for (const char* unread : {"rope_theta", "rope_scaling", "partial_rotary_factor"}) json.erase(unread);
    if (json["rope_parameters"].is_null())
      json["rope_parameters"]["full_attention"] = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
    // Proportional RoPE stops the lowest frequencies of the whole head, and may divide the others.
    const JsonField full = root.with_value(json)["rope_parameters"]["full_attention"].or_empty();
    const bool is_proportional = full["rope_type"].json() == "proportional";
    json["global_rotary_share"] = is_proportional ? real_or(full["partial_rotary_factor"], 1) : 1;
    if (is_proportional) {
      Json& rope = json["rope_parameters"]["full_attention"];
      rope["rope_type"] = real_or(full["factor"], 1) == 1 ? "default" : "linear";
      rope.erase("partial_rotary_factor");
    }
    DecoderConfig config = read_common_keys(root.with_value(json), info,
                                            {.vocab = 262144,
                                             .layers = 30,
                                             .width = 2304,
                                             .heads = 8,
                                             .kv_heads = 4,
                                             .head_size = 256,
                                             .ffn = 9216,
                                             .tie_embeddings = true,
                                             .context = 131072,
                                             .rope_theta = 1e6,
                                             .norm_eps = 1e-6,
                                             .window_rope_theta = 1e4});
    read_windows(root, info, size_or(root["sliding_window"], 512), every_nth_layer(config.layers, 6), config);
    if (config.window_of(config.layers - 1) > 0) config.full_attention_layers.push_back(config.layers - 1);
    read_full_layers(root, config);
    const JsonField own_vocab = root["vocab_size_per_layer_input"];
    if (size_of(config, "hidden_size_per_layer_input") > 0 && size_or(own_vocab, 262144) != config.vocab)
      own_vocab.refuse("must be the vocab_size, ", config.vocab);
    if (!root["enable_moe_block"].flag_or(false)) return config;
    config.experts = {required_size(root["num_experts"]), required_size(root["top_k_experts"]),
                      required_size(root["moe_intermediate_size"])};
    return config;
  }

  static void write(const DecoderConfig& config, Json& json) {
    for (const char* key : {"global_rotary_share", "rope_theta", "rope_scaling"}) json.erase(key);
    json["vocab_size_per_layer_input"] = config.vocab;
    json["rope_parameters"].emplace("sliding_attention", rope_parameters(1e4, {}));
    Json& full = json["rope_parameters"]["full_attention"] = rope_parameters(config.rope_theta, config.rope_scaling);
    if (!config.rope_scaling || config.rope_scaling->kind == RopeScalingKind::linear)
      full.update(
          {{"rope_type", "proportional"}, {"partial_rotary_factor", setting_of(config, "global_rotary_share")}});
    // Without attention_k_eq_v, transformers passes over num_global_key_value_heads.
    const Index kv_heads = size_of(config, "num_global_key_value_heads");
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (config.window_of(layer) > 0 || kv_heads == config.kv_heads || size_of(config, "attention_k_eq_v") != 0)
        continue;
      json["per_layer_config"][std::to_string(layer)] = {{"head_dim", json["global_head_dim"]},
                                                         {"num_key_value_heads", kv_heads}};
    }
    if (config.experts.count == 0) return;
    json.update({{"enable_moe_block", true},
                 {"num_experts", config.experts.count},
                 {"top_k_experts", config.experts.per_token},
                 {"moe_intermediate_size", config.experts.ffn}});
  }

  /// llama.cpp takes the last layer with its own keys for a full one, and the one before it for a windowed one.
  static bool shares_as_in_gguf(const DecoderConfig& config) {
    const Index own = config.layers - size_of(config, "num_kv_shared_layers");
    return own == config.layers || (own >= 2 && config.window_of(own - 2) > 0 && config.window_of(own - 1) == 0);
  }

  static void write_gguf(const DecoderConfig& config, const GgufKeyWriter& keys) {
    keys.refuse(config.rope_scaling.has_value(), "RoPE scaling");
    keys.refuse(config.window == 0, "no window");
    keys.refuse(!shares_as_in_gguf(config), "this sharing of keys and values");
    keys.refuse(config.layers < 2, "one layer");
    keys.set_real("final_logit_softcapping", setting_of(config, "final_logit_softcapping"));  // Left out, it is 30.
    const Index size = size_of(config, "global_head_dim");
    for (const std::string key : {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
      keys.set_size(key, size);
      keys.set_size(key + "_swa", config.head_size);
    }
    std::vector<std::int32_t> kv_heads, ffn;
    for (LayerSpec& layer : config.architecture().layers) {
      kv_heads.push_back(static_cast<std::int32_t>(attention_of(layer).kv_heads));
      ffn.push_back(static_cast<std::int32_t>(layer.feed_forward.hidden));
    }
    keys.set_list("attention.head_count_kv", kv_heads);
    keys.set_list("feed_forward_length", ffn);
    std::vector<float> divisors(size / 2, 1e30F);
    std::fill_n(divisors.begin(), turning_pairs(config), 1.0F);
    add_gguf_divisors(keys.file, gguf_rope_factors, divisors);
  }

  static void read_gguf(const GgufKeyReader& keys, DecoderConfig& config) {
    const Index size = std::exchange(config.head_size, keys.size("attention.key_length_swa"));
    require_setting(keys["rope.dimension_count"], size);
    require_setting(keys["rope.dimension_count_swa"], config.head_size);
    const std::vector<float> divisors = read_gguf_divisors(keys.file(), gguf_rope_factors, size / 2);
    const auto still = std::ranges::find_if(divisors, [](float divisor) { return divisor != 1; });
    require(!divisors.empty() && std::all_of(still, divisors.end(), [](float divisor) { return divisor >= 1e20F; }),
            keys.file().name(), ": tensor ", gguf_rope_factors,
            " must keep the highest frequencies and stop the others");
    config.rope_scaling.reset();
    config.rotary_size = 0;
    config.window_rope_theta = keys.real_or("rope.freq_base_swa", 1e4);
    config.settings["global_head_dim"] = static_cast<double>(size);
    const double turning = static_cast<double>(still - divisors.begin()),
                 share = 2 * turning / static_cast<double>(size);
    config.settings["global_rotary_share"] = share;
    // Readers round down.
    if (turning_pairs(config) < still - divisors.begin())
      config.settings["global_rotary_share"] = std::nextafter(share, 1.0);

    bool has_values = false;
    for (Index layer = 0; layer < config.layers; ++layer) {
      if (config.window_of(layer) > 0) config.kv_heads = keys.count_at("attention.head_count_kv", layer);
      if (config.window_of(layer) == 0)
        has_values = has_values || keys.has_tensor(message("blk.", layer, ".attn_v.weight"));
    }
    const Index last = config.layers - 1;
    config.settings["attention_k_eq_v"] = has_values ? 0 : 1;
    config.settings["num_global_key_value_heads"] = static_cast<double>(keys.count_at("attention.head_count_kv", last));
    config.settings["use_double_wide_mlp"] = keys.count_at("feed_forward_length", last) != config.ffn ? 1 : 0;
    require(config.window_of(last) == 0 && shares_as_in_gguf(config), keys.file().name(),
            ": its windowed layers and its shared keys and values are not laid out as Gemma 4's");
  }
};

}  // namespace quern::detail
