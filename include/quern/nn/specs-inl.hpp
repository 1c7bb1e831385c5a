// The definitions for specs.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/nn/specs.hpp"

namespace quern {

QUERN_INLINE std::vector<LinearSpec> AttentionSpec::inputs(Index width) const {
  const Index queries = heads * head_size, keys = kv_heads * head_size;
  if (!fused_name.empty())
    return {{fused_name, width, queries + 2 * keys, {1, input_bias, {queries, keys, keys}, true}}};
  const LinearOptions scoring{.bias = input_bias, .feeds_softmax = true};
  std::vector<LinearSpec> all{{"q_proj", width, gated ? 2 * queries : queries, scoring},
                              {"k_proj", width, keys, scoring},
                              {"v_proj", width, keys, {.bias = input_bias}}};
  all.resize(keys_from ? 1 : values_from_keys ? 2 : 3);
  return all;
}

QUERN_INLINE LinearSpec AttentionSpec::output(Index width) const {
  return {output_name, heads * head_size, width, detail::ending_a_branch(output_gain, output_bias)};
}

QUERN_INLINE Index AttentionSpec::norm_width(Index head_count) const {
  return query_key_norm == QueryKeyNorm::all_heads ? head_count * head_size : head_size;
}

QUERN_INLINE std::vector<LinearSpec> FeedForwardSpec::inputs(Index width) const {
  LinearOptions options{.bias = bias, .place = LinearPlace::feed_forward_input};
  if (!gated) return {{up_name, width, hidden, options}};
  if (!gate_name.empty()) return {{gate_name, width, hidden, options}, {up_name, width, hidden, options}};
  options.row_blocks = {hidden, hidden};
  return {{up_name, width, 2 * hidden, options}};
}

QUERN_INLINE LinearSpec FeedForwardSpec::output(Index width) const {
  return {down_name, hidden, width, detail::ending_a_branch(output_gain, bias)};
}

QUERN_INLINE std::string detail::dotted(std::string_view parent, std::string_view child) {
  return std::string(parent).append(parent.empty() || child.empty() ? "" : ".").append(child);
}

}  // namespace quern
