// The facts about a family that the code which all families share acts on.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/models/families/config.hpp"

namespace quern::detail {

/// The fields of a DecoderConfig that a family's config.json can describe.
struct Has {
  enum : unsigned {
    rope = 1U << 0,
    window = 1U << 1,
    full_attention_layers = 1U << 2,
    attention_bias = 1U << 3,
    feed_forward_bias = 1U << 4,
    partial_rope = 1U << 5,
    window_rope = 1U << 6,
    unrotated_layers = 1U << 7,
    recurrent_layers = 1U << 8,
    experts = 1U << 9,
    per_layer_config = 1U << 10,  ///< The family reads that key itself.
  };
};

enum class SettingKind : std::uint8_t { real, size, flag };

/// An entry of DecoderConfig::settings.
struct FamilySetting {
  std::string_view key;
  double absent;                ///< transformers' default
  std::string_view gguf_key{};  ///< after the architecture's name; none if the family stores it otherwise
  bool may_be_off = false;      ///< It may be 0, which for a real number is null in config.json.
  SettingKind kind = SettingKind::real;
};

/// What llama.cpp's architecture for a family can do.
struct GgufDialect {
  std::string_view architecture{};  ///< empty if there is none
  bool pairs_neighbours = false;    ///< Its RoPE rotates neighbours, and not the two halves of a head.
  bool has_rope_factors = false;    ///< It takes tensors that divide the frequencies.
  bool has_yarn_turns = false;      ///< It reads YaRN's beta_fast and beta_slow.
  bool has_biases = false;
  bool has_any_head_size = true;  ///< and not only width / heads
  bool ties_embeddings = true;
  Index window_period = 0;     ///< Every so-manieth layer has full attention, by default. 0 if it has no windows.
  bool sizes_vary = false;     ///< The family reads the sizes that differ between layers.
  bool lists_windows = false;  ///< It takes a flag for each layer in place of a period.
};

struct FamilyInfo {
  std::string_view name;
  /// config.json's `model_type`: the one that is written, and then others that are read.
  std::array<std::string_view, 3> types;
  std::string_view class_name;
  unsigned options = 0;  ///< of Has
  /// The `model_type` of a model that has this one as its text half, and that of the half where it is left out.
  std::string_view multimodal_type{}, multimodal_text_type = types[0];
  Activation activation = Activation::silu;
  std::string_view activation_key = "hidden_act";
  bool gated = true;
  std::span<const FamilySetting> settings{};
  GgufDialect gguf{};
  std::string_view recurrent_type{};    ///< what `layer_types` calls a recurrent layer
  bool multimodal_keeps_cap = false;    ///< on the logits
  bool causal_lm_is_text_half = false;  ///< AutoModelForCausalLM loads only that half, so PEFT has its names.
  std::string_view mlx_type{};  ///< the `model_type` of a quantized folder, if MLX knows only another of `types`

  constexpr bool has(unsigned option) const { return (options & option) != 0; }
  void refuse(bool used, const char* what) const { require(!used, "a ", name, " model cannot have ", what); }
};

}  // namespace quern::detail
