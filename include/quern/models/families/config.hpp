// The family and sizes of a decoder. Only the families include this; others include models/decoder_config.hpp.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/models/architecture.hpp"
#include "quern/models/family_settings.hpp"

namespace quern {
namespace detail {

inline constexpr Index most_layers = 1 << 14;

}  // namespace detail

/// A place in the list of families. The first four have names here, and `family_named` gives any. `llama` is also
/// SmolLM2 and, with a window, Mistral. `qwen2` is also Qwen2.5.
enum class ModelFamily : std::uint8_t { llama, qwen2, qwen3, gpt2 };

/// Takes one of `family_names()`, or a `model_type` of config.json.
ModelFamily family_named(std::string_view name);

std::string_view name_of(ModelFamily family);
std::vector<std::string> family_names();

/// A mixture of experts. Only `count` must be given.
struct ExpertsConfig {
  Index count = 0;                    ///< 0 for none
  Index per_token = 0;                ///< 2
  Index ffn = 0;                      ///< of each; together, those of a token are as large as the model's `ffn`
  bool normalizes = true;             ///< The weights of a token's experts add up to 1.
  double balancing = 0;               ///< the weight of the loss that spreads the tokens over them
  std::vector<Index> dense_layers{};  ///< the layers, from 0, that have none

  friend bool operator==(const ExpertsConfig&, const ExpertsConfig&) = default;
};

/// A Decoder's sizes. Only `vocab` and `layers` must be given: a size left at 0 follows from those before it.
struct DecoderConfig {
  Index vocab = 0;
  Index layers = 0;
  Index width = 0;      ///< 64 for each layer
  Index heads = 0;      ///< as many of size 64 as fit
  Index kv_heads = 0;   ///< as many as heads
  Index head_size = 0;  ///< width / heads
  Index ffn = 0;        ///< 8 / 3 of the width, up to a multiple of 64; with no gate, 4 times the width
  Index window = 0;     ///< how many tokens attention sees; 0 for all
  bool tie_embeddings = false;
  Index context = 2048;  ///< the longest text that the model is meant for, which generation keeps to
  double rope_theta = 10000;
  double norm_eps = 1e-5;
  ModelFamily family = ModelFamily::llama;
  std::optional<RopeScaling> rope_scaling{};
  bool attention_bias = false;  ///< biases on all four projections
  bool feed_forward_bias = false;
  std::vector<Index> full_attention_layers{};  ///< the layers, from 0, that ignore the window
  std::optional<Activation> activation{};      ///< if it is not the family's own
  Index rotary_size = 0;                       ///< how much of a head RoPE rotates; 0 for all
  /// In a family whose windowed layers have a RoPE of their own: its base, by default `rope_theta`, and its scaling.
  double window_rope_theta = 0;
  std::optional<RopeScaling> window_rope_scaling{};
  std::vector<Index> unrotated_layers{};  ///< the layers, from 0, that have no RoPE
  FamilySettings settings{};              ///< such as Granite's "logits_scaling"
  std::vector<Index>
      recurrent_layers{};  ///< the layers, from 0, that have the family's other mixer in place of attention
  ExpertsConfig experts{};

  friend bool operator==(const DecoderConfig&, const DecoderConfig&) = default;

  Index window_of(Index layer) const;

  /// The context, times the factor of dynamic RoPE, which only begins to act beyond it.
  Index usable_context() const;

  /// A copy with every size and setting filled in. It refuses sizes that cannot be, and what the family's config.json
  /// could not describe, so that a model which trains can also be saved.
  DecoderConfig resolved() const;

  /// A copy that is laid out as the family's published models are: in which layers recur, and which have RoPE and
  /// the window if there is one. Gemma also gets its two bases for RoPE, and experts a balancing loss.
  DecoderConfig usual() const;

  Architecture architecture() const;

  /// The number of weights, which is known before any is allocated. A double, since absurd sizes overflow.
  double weights() const;
};

}  // namespace quern
