// What a decoder computes, as plain data with no backend. A family describes it; the model, its counts of weights and
// memory, and every file format follow from it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/shape.hpp"
#include "quern/nn/specs.hpp"

namespace quern {

struct EmbeddingSpec {
  Index vocab = 0;
  double scale = 1;
  std::optional<NormSpec> norm{};  ///< after the scale
  Index positions = 0;             ///< how many learned positions are added to the tokens
  std::string_view name = "embed_tokens", positions_name{};
};

/// The norms around a layer's two branches. One that comes after a branch acts before the residual is added.
struct NormPlacement {
  std::optional<NormSpec> before_mixer{}, after_mixer{}, before_feed_forward{}, after_feed_forward{};
};

/// x += residual_scale * mixer(x), and then x += residual_scale * feed_forward(x).
struct LayerSpec {
  MixerSpec mixer{};
  FeedForwardSpec feed_forward{};
  NormPlacement norms{};
  double residual_scale = 1;
};

struct HeadSpec {
  NormSpec norm{.name = "norm"};
  bool tied = false;  ///< The embedding is the head.
  double scale = 1;   ///< multiplies the logits
  double cap = 0;     ///< If not 0, each logit then becomes cap * tanh(logit / cap).
};

/// One parameter: a matrix [rows, columns], or a vector if it has no columns.
struct TensorSpec {
  std::string name{};  ///< Hugging Face's, and the Parameter's
  std::string gguf_name{};
  Role role = Role::hidden_matrix;
  Index rows = 0, columns = 0;

  // How the formats differ from the Parameter.
  bool stored_transposed = false;  ///< in transformers' files
  bool is_gain_minus_one = false;  ///< GGUF stores the gain itself.
  Index rotary_head_size = 0;      ///< If its rows are rotated by RoPE; some GGUF architectures reorder them.
  std::string gguf_gate_name{};    ///< If given, GGUF stores the first half of the rows apart, under this name.
  bool keeps_floats = false;       ///< It is never quantized.

  Shape shape() const { return columns == 0 ? Shape{rows} : Shape{rows, columns}; }
  /// A double, since absurd sizes overflow.
  double size() const { return static_cast<double>(rows) * static_cast<double>(columns == 0 ? 1 : columns); }
  /// The name without its ".weight" or ".bias".
  std::string layer() const { return name.substr(0, name.rfind('.')); }
};

struct Architecture {
  Index width = 0;
  EmbeddingSpec embedding{};
  std::vector<LayerSpec> layers{};
  HeadSpec head{};

  /// Every name but the head's starts with `base_name`.
  std::string_view base_name = "model", layers_name = "layers";
  static constexpr std::string_view head_name = "lm_head";
  bool stores_layers_transposed = false;  ///< as GPT-2's Conv1D does
  bool splits_gate_in_gguf = false;       ///< a fused gate and up projection

  std::string layer_name(Index layer) const;

  /// The parameters, in the order in which a Decoder has them.
  std::vector<TensorSpec> tensors() const;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/models/architecture-inl.hpp"
#endif
