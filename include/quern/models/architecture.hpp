// What a decoder computes, as plain data with no backend. A family describes it; the model, its counts of weights and
// memory, and every file format follow from it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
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

/// The norms of a layer that adds up a dense feed-forward layer and experts. Its router takes the residual stream.
struct BesideExperts {
  NormSpec after_dense{}, before_experts{}, after_experts{};
};

/// x += residual_scale * mixer(x), and then x += residual_scale * feed_forward(x).
struct LayerSpec {
  MixerSpec mixer{};
  FeedForwardSpec feed_forward{};
  NormPlacement norms{};
  double residual_scale = 1;
  std::optional<ExpertsSpec> experts{};  ///< in place of the feed-forward layer, unless they are `beside_experts`
  std::optional<BesideExperts> beside_experts{};
  std::string_view output_scale_name{};  ///< If given, a stored number that does not train multiplies the result.

  bool has_dense_layer() const { return !experts || beside_experts; }
  /// The earlier layer whose keys and values it uses, if any.
  std::optional<Index> keys_from() const {
    const auto* attention = std::get_if<AttentionSpec>(&mixer);
    return attention != nullptr ? attention->keys_from : std::nullopt;
  }
};

/// An input for each layer: a token's row of a table, plus a projection of its embedding. Each layer ends with
/// x += norm(output(activation(gate(x)) * its input)).
struct LayerEmbeddingSpec {
  Index size = 0;
  Activation activation = Activation::gelu_tanh;
  double norm_eps = 1e-6;
  std::string_view table_name = "embed_tokens_per_layer";

  LinearSpec projection(Index width, Index layers) const {
    return {"per_layer_model_projection", width, layers * size};
  }
  NormSpec projection_norm() const { return {"per_layer_projection_norm", NormKind::rms, norm_eps}; }
  LinearSpec gate(Index width) const { return {"per_layer_input_gate", width, size}; }
  LinearSpec output(Index width) const { return {"per_layer_projection", size, width}; }
  NormSpec output_norm() const { return {"post_per_layer_input_norm", NormKind::rms, norm_eps}; }
};

struct HeadSpec {
  NormSpec norm{.name = "norm"};
  bool tied = false;  ///< The embedding is the head.
  double scale = 1;   ///< multiplies the logits
  double cap = 0;     ///< If not 0, each logit then becomes cap * tanh(logit / cap).
};

/// Heads that share a key head are neighbours in a Parameter. GGUF has the first of each key head, then the second.
struct GgufHeadOrder {
  Index key_heads = 0;  ///< 0 if the order is the same
  Index sharing = 0, size = 0;
  Index first = 0;  ///< the row or column at which the heads start
  bool in_columns = false;
};

/// A tensor of `rows` rows that some GGUF files have in place of several. One parameter starts at its row `first`.
struct GgufMerge {
  std::string name{};
  Index first = 0, rows = 0;
};

/// One parameter: a matrix [rows, columns], or a vector if it has no columns.
struct TensorSpec {
  std::string name{};  ///< Hugging Face's, and the Parameter's
  std::string gguf_name{};
  Role role = Role::hidden_matrix;
  Index rows = 0, columns = 0;

  // How the formats differ from the Parameter.
  bool stored_transposed = false;   ///< in transformers' files
  bool is_gain_minus_one = false;   ///< GGUF stores the gain itself.
  Index rotary_head_size = 0;       ///< If its rows are rotated by RoPE; some GGUF architectures reorder them.
  std::string gguf_gate_name{};     ///< If given, GGUF stores the first half of each matrix apart, under this name.
  bool keeps_floats = false;        ///< It is never quantized.
  bool is_wide = false;             ///< It stays in f32 in a model of 16 bits.
  bool is_log_of_negative = false;  ///< GGUF stores -exp of it.
  GgufHeadOrder gguf_heads{};
  GgufMerge gguf_merge{};
  Index groups = 1;           ///< Above 1, it is a stack of experts' matrices.
  bool stored_apart = false;  ///< transformers' files have a tensor for each expert and each half of it.
  std::string mlx_parent{};   ///< what MLX's files have such a stack under

  /// Whether it is a WeightMatrix, as against a vector or a convolution's filter.
  bool is_matrix() const { return columns > 0 && role != Role::gain; }
  bool is_filter() const { return columns > 0 && role == Role::gain; }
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
  std::optional<LayerEmbeddingSpec> layer_embedding{};
  std::string_view gguf_final_norm = "output_norm", gguf_feed_forward_norm = "ffn_norm";
  bool stores_experts_apart = true;
  std::string_view mlx_experts_name = "mlp.switch_mlp";
  std::string_view mlx_outer_prefix{};  ///< before every name, if MLX has the family only inside one that sees images

  std::string layer_name(Index layer) const;
  /// Whether a later layer uses this one's keys and values.
  bool lends_keys(Index layer) const;

  /// The parameters, in the order in which a Decoder has them.
  std::vector<TensorSpec> tensors() const;
  /// What files may hold to no effect: the projections of keys and values in layers that share another's.
  std::vector<TensorSpec> unused_tensors() const;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/models/architecture-inl.hpp"
#endif
