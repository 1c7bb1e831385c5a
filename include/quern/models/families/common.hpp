// What a family's file starts from: Llama's layers, and hooks that change nothing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "quern/models/families/info.hpp"
#include "quern/models/gguf/keys.hpp"
#include "quern/models/hugging_face/common_keys.hpp"

namespace quern::detail {

/// A family specializes this for its number, and derives from FamilyDefaults. It must have `info`, a FamilyInfo, and
/// `read`, which makes a DecoderConfig of config.json.
template <std::size_t Number>
struct FamilyAt;

struct FamilyDefaults {
  /// Fills in the settings that follow from the sizes, and refuses what its options alone do not rule out.
  static void complete(DecoderConfig& /*config*/) {}
  /// Refuses settings that are each possible, but not together.
  static void check(const DecoderConfig& /*config*/) {}
  /// See DecoderConfig::usual.
  static void make_usual(DecoderConfig& /*config*/) {}
  /// Turns a Llama of these sizes into this family's model.
  static void describe(const DecoderConfig& /*config*/, Architecture& /*model*/) {}
  /// Adds to the keys that `write_common_keys` gave, or changes them.
  static void write(const DecoderConfig& /*config*/, Json& /*json*/) {}

  /// Picks another of llama.cpp's architectures than the usual one.
  static void choose_dialect(const DecoderConfig& /*config*/, GgufDialect& /*dialect*/) {}
  /// Adds to the common keys, and refuses what llama.cpp would compute otherwise.
  static void write_gguf(const DecoderConfig& /*config*/, const GgufKeyWriter& /*keys*/) {}
  /// Whether a file is of this family. The first family that says so takes it.
  static bool claims_gguf(const GgufKeyReader& keys, const FamilyInfo& info) {
    return keys.architecture() == info.gguf.architecture;
  }
  /// Adds to what the common keys gave.
  static void read_gguf(const GgufKeyReader& /*keys*/, DecoderConfig& /*config*/) {}
};

inline AttentionSpec& attention_of(LayerSpec& layer) { return std::get<AttentionSpec>(layer.mixer); }

inline double setting_of(const DecoderConfig& config, std::string_view key) {
  return config.settings.find(key).value_or(0);
}

/// A setting that is a size or a flag.
inline Index size_of(const DecoderConfig& config, std::string_view key) {
  return static_cast<Index>(setting_of(config, key));
}

/// Pre-norm layers with RMSNorm, grouped-query attention and RoPE, with all that the config itself says of them.
inline Architecture llama_architecture(const DecoderConfig& config, const FamilyInfo& family) {
  // All the branches together start with a small share of the residual stream, whatever their number.
  const double output_gain = 0.1 / std::sqrt(2 * config.layers);
  const NormKind rms = NormKind::rms;
  const LayerSpec layer{.mixer = AttentionSpec{.heads = config.heads,
                                               .kv_heads = config.kv_heads,
                                               .head_size = config.head_size,
                                               .input_bias = config.attention_bias,
                                               .output_bias = config.attention_bias,
                                               .norm = {.eps = config.norm_eps},
                                               .output_gain = output_gain},
                        .feed_forward = {config.ffn, config.activation.value_or(family.activation), family.gated,
                                         config.feed_forward_bias, output_gain},
                        .norms = {.before_mixer = NormSpec{"input_layernorm", rms, config.norm_eps},
                                  .before_feed_forward = NormSpec{"post_attention_layernorm", rms, config.norm_eps}}};
  Architecture model{.width = config.width,
                     .embedding = {.vocab = config.vocab},
                     .layers = std::vector(config.layers, layer),
                     .head = {.norm = {"norm", rms, config.norm_eps}, .tied = config.tie_embeddings}};
  for (Index i = 0; i < config.layers; ++i) {
    const ExpertsConfig& experts = config.experts;
    if (experts.count > 0 && std::ranges::count(experts.dense_layers, i) == 0) {
      model.layers[i].experts = {experts.count,      experts.per_token, experts.ffn, layer.feed_forward.activation,
                                 experts.normalizes, output_gain};
    }
    AttentionSpec& attention = attention_of(model.layers[i]);
    attention.window = config.window_of(i);
    if (!family.has(Has::rope) || std::ranges::count(config.unrotated_layers, i) > 0) continue;
    const bool has_own = attention.window > 0 && family.has(Has::window_rope);
    attention.rope = {.size = config.rotary_size > 0 ? config.rotary_size : config.head_size,
                      .theta = has_own ? config.window_rope_theta : config.rope_theta,
                      .scaling = has_own ? config.window_rope_scaling : config.rope_scaling};
  }
  return model;
}

}  // namespace quern::detail
