// Layers as plain data, with no backend. A layer is built from its spec, and its tensors are listed from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "quern/core/shape.hpp"
#include "quern/nn/rope.hpp"

namespace quern {

/// What a parameter does in its model, which picks its optimizer. A tied head is an embedding.
enum class Role : std::uint8_t { hidden_matrix, embedding, head, gain, bias };

/// Where a Linear stands in a branch of the residual stream. An Initialization may treat each place differently.
enum class LinearPlace : std::uint8_t { other, feed_forward_input, branch_output };

/// How a new model's matrices start, as factors on the deviations that its layers ask for.
struct Initialization {
  double embedding = 1, head = 1;  ///< These two ask for 0.02.
  double feed_forward_input = 1;
  double branch_output = 1;  ///< At 0, each layer starts as the identity.

  double factor(Role role, LinearPlace place) const {
    if (role == Role::embedding) return embedding;
    if (role == Role::head) return head;
    if (place == LinearPlace::feed_forward_input) return feed_forward_input;
    return place == LinearPlace::branch_output ? branch_output : 1;
  }
};

/// How a Linear starts, and whether it has a bias.
struct LinearOptions {
  double gain = 1;  ///< At first, outputs are about so many times as large as inputs.
  bool bias = false;
  std::vector<Index> row_blocks{};  ///< see ParameterOptions
  bool feeds_softmax = false;       ///< see MatrixOptions
  bool keeps_floats = false;        ///< likewise
  LinearPlace place = LinearPlace::other;
};

namespace detail {

inline LinearOptions ending_a_branch(double gain, bool bias = false) {
  return {.gain = gain, .bias = bias, .place = LinearPlace::branch_output};
}

}  // namespace detail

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
  double first_gain = 1;  ///< in a new model
};

/// What an attention layer normalizes its queries and keys over.
enum class QueryKeyNorm : std::uint8_t { none, each_head, all_heads, each_head_after_rope };

/// What one layer keeps in a cache: keys and values for each token, or the states of a recurrence.
struct CacheLayer {
  Index kv_heads = 0;
  Index head_size = 0;
  Index window = 0;             ///< how many tokens a query sees, itself included; 0 for all
  std::vector<Shape> states{};  ///< f32, for each sequence. A layer with these may have no heads.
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
  std::string_view query_norm_name = "q_norm", key_norm_name = "k_norm";
  bool gated = false;  ///< The projection of the queries gives each head a sigmoid gate for its result, too.
  bool normalizes_values = false;    ///< each head of them, with no gain
  bool values_from_keys = false;     ///< They have no projection, and are the keys before those are normalized.
  std::optional<Index> keys_from{};  ///< an earlier layer, whose keys and values it uses

  /// Those of the projections of the queries, keys and values that it has, or the fused one.
  std::vector<LinearSpec> inputs(Index width) const;
  LinearSpec output(Index width) const;
  /// How many elements the norm of so many heads spans.
  Index norm_width(Index head_count) const;
  /// What decoding keeps: a ring of keys and values.
  CacheLayer state() const { return {kv_heads, head_size, window}; }
};

enum class Activation : std::uint8_t { silu, gelu_tanh, relu_squared };

/// A causal convolution of each channel by itself.
struct FilterSpec {
  std::string_view name{};
  Index channels = 0, taps = 0;
  bool bias = false;

  /// What decoding keeps: the last inputs.
  Shape history() const { return {taps - 1, channels}; }
};

/// output(c * filter(b * x)), where one projection makes b, c and x.
struct ShortConvolutionSpec {
  Index taps = 3;
  bool bias = false;  ///< on the filter and both projections
  double output_gain = 1;
  std::string_view name = "conv";

  FilterSpec filter(Index width) const { return {"conv", width, taps, bias}; }
  LinearSpec input(Index width) const { return {"in_proj", width, 3 * width, {1, bias, {width, width, width}}}; }
  LinearSpec output(Index width) const {
    return {"out_proj", width, width, detail::ending_a_branch(output_gain, bias)};
  }
  CacheLayer state(Index width) const { return {.states = {filter(width).history()}}; }
};

/// The gated delta rule on activation(filter(qkv(x))), and then output(norm(each head) * silu(gate(x))).
struct GatedDeltaSpec {
  Index key_heads = 0, heads = 0, key_size = 0, value_size = 0;
  Index taps = 4;
  Activation activation = Activation::silu;
  double norm_eps = 1e-6;
  double output_gain = 1;
  std::string_view name = "linear_attn";

  FilterSpec filter() const { return {"conv1d", 2 * key_heads * key_size + heads * value_size, taps}; }
  LinearSpec qkv(Index width) const {
    const Index keys = key_heads * key_size;
    return {"in_proj_qkv", width, filter().channels, {.row_blocks = {keys, keys, heads * value_size}}};
  }
  LinearSpec gate(Index width) const { return {"in_proj_z", width, heads * value_size}; }
  // These two are tiny, and their errors last as long as the state does.
  LinearSpec strength(Index width) const { return {"in_proj_b", width, heads, {.keeps_floats = true}}; }
  LinearSpec step(Index width) const { return {"in_proj_a", width, heads, {.keeps_floats = true}}; }
  LinearSpec output(Index width) const {
    return {"out_proj", heads * value_size, width, detail::ending_a_branch(output_gain)};
  }
  CacheLayer state() const { return {.states = {filter().history(), {heads, key_size, value_size}}}; }
};

/// The part of a layer that moves information between tokens.
using MixerSpec = std::variant<AttentionSpec, ShortConvolutionSpec, GatedDeltaSpec>;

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

/// Gated feed-forward layers, of which a router picks a few for each token. Each projection is one stack of matrices.
struct ExpertsSpec {
  Index count = 0, per_token = 0, hidden = 0;
  Activation activation = Activation::silu;
  bool normalizes = true;  ///< The weights of a token's experts add up to 1.
  double output_gain = 1;
  std::string_view name = "mlp.experts", router_name = "mlp.gate";
  /// If given, the router normalizes its input, and has a gain for each input and for each expert under this name.
  std::optional<NormSpec> router_norm{};

  /// A small error in it would pick other experts.
  LinearSpec router(Index width) const { return {router_name, width, count, {.keeps_floats = true}}; }
  // One expert's projections.
  LinearSpec gate_up(Index width) const {
    return {"gate_up_proj", width, 2 * hidden, {.row_blocks = {hidden, hidden}}};
  }
  LinearSpec down(Index width) const {
    return {"down_proj", hidden, width, {.gain = output_gain, .row_blocks = {width}}};
  }
};

namespace detail {

std::string dotted(std::string_view parent, std::string_view child);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/nn/specs-inl.hpp"
#endif
