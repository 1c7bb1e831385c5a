// Layers as plain data, with no backend. A layer is built from its spec, and its tensors are listed from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "quern/nn/rope.hpp"

namespace quern {

/// What a parameter does in its model, which picks its optimizer. A tied head is an embedding.
enum class Role : std::uint8_t { hidden_matrix, embedding, head, gain, bias };

/// How a Linear starts, and whether it has a bias.
struct LinearOptions {
  double gain = 1;  ///< At first, outputs are about so many times as large as inputs.
  bool bias = false;
  std::vector<Index> row_blocks{};  ///< see ParameterOptions
  bool feeds_softmax = false;       ///< see MatrixOptions
};

// A spec's names are relative to the layer that holds it, and are usually string literals.

struct LinearSpec {
  std::string_view name{};
  Index inputs = 0, outputs = 0;
  LinearOptions options{};
};

enum class NormKind : std::uint8_t {
  rms,
  rms_plus_one,      ///< The gain is 1 + the weight.
  rms_without_gain,  ///< It has no parameter.
  layer,
};

struct NormSpec {
  std::string_view name{};
  NormKind kind = NormKind::rms;
  double eps = 1e-5;
};

/// What an attention layer normalizes its queries and keys over.
enum class QueryKeyNorm : std::uint8_t { none, each_head, all_heads, each_head_after_rope };

/// What one attention layer keeps for each token.
struct CacheLayer {
  Index kv_heads = 0;
  Index head_size = 0;
  Index window = 0;  ///< how many tokens a query sees, itself included; 0 for all
};

struct AttentionSpec {
  Index heads = 0, kv_heads = 0, head_size = 0;
  Index window = 0;                ///< as in CacheLayer
  std::optional<double> scale{};   ///< of the scores; 1 / sqrt(head size) by default
  std::optional<RopeSpec> rope{};  ///< none if positions are learned, or the layer has none
  bool input_bias = false;         ///< on queries, keys and values
  bool output_bias = false;
  QueryKeyNorm query_key_norm = QueryKeyNorm::none;
  NormSpec norm{};  ///< the kind and eps of that norm
  double output_gain = 1;
  std::string_view name = "self_attn", output_name = "o_proj";
  std::string_view fused_name{};  ///< If given, one projection of this name makes queries, keys and values.

  /// The projections of the queries, keys and values, or the fused one.
  std::vector<LinearSpec> inputs(Index width) const;
  LinearSpec output(Index width) const;
  /// How many elements the norm of so many heads spans.
  Index norm_width(Index head_count) const;
  /// What decoding keeps: a ring of keys and values.
  CacheLayer state() const { return {kv_heads, head_size, window}; }
};

/// The part of a layer that moves information between tokens.
using MixerSpec = std::variant<AttentionSpec>;

enum class Activation : std::uint8_t { silu, gelu_tanh, relu_squared };

/// down(activation(gate(x)) * up(x)) or, if it is not gated, down(activation(up(x))).
struct FeedForwardSpec {
  Index hidden = 0;
  Activation activation = Activation::silu;
  bool gated = true;
  bool bias = false;
  double output_gain = 1;
  std::string_view name = "mlp", up_name = "up_proj", down_name = "down_proj";
  std::string_view gate_name = "gate_proj";  ///< Empty if the first half of the up projection is the gate.

  /// The gate, if it is a projection of its own, and the up projection.
  std::vector<LinearSpec> inputs(Index width) const;
  LinearSpec output(Index width) const;
};

namespace detail {

std::string dotted(std::string_view parent, std::string_view child);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/nn/specs-inl.hpp"
#endif
