// The definitions for architecture.hpp.
#pragma once

#include <utility>
#include <variant>

#include "quern/core/compiled.hpp"
#include "quern/models/architecture.hpp"

namespace quern {
namespace detail {

/// Appends the tensors of specs that lie under one name in each format.
struct TensorLister {
  TensorLister inside(std::string_view name) const { return {model, tensors, dotted(prefix, name), gguf_prefix}; }

  TensorSpec& add(std::string_view name, std::string_view gguf_name, std::string_view suffix, Role role, Index rows,
                  Index columns = 0) const {
    return tensors.emplace_back(TensorSpec{dotted(dotted(prefix, name), suffix),
                                           dotted(dotted(gguf_prefix, gguf_name), suffix), role, rows, columns});
  }

  void add(const std::optional<NormSpec>& norm, std::string_view gguf_name, Index width) const {
    if (!norm || norm->kind == NormKind::rms_without_gain) return;
    add(norm->name, gguf_name, "weight", Role::gain, width).is_gain_minus_one = norm->kind == NormKind::rms_plus_one;
    if (norm->kind == NormKind::layer) add(norm->name, gguf_name, "bias", Role::bias, width);
  }

  void add(const LinearSpec& linear, std::string_view gguf_name, Index rotary_head_size = 0) const {
    TensorSpec& matrix = add(linear.name, gguf_name, "weight", Role::hidden_matrix, linear.outputs, linear.inputs);
    matrix.stored_transposed = model.stores_layers_transposed;
    matrix.rotary_head_size = rotary_head_size;
    if (linear.options.bias)
      add(linear.name, gguf_name, "bias", Role::bias, linear.outputs).rotary_head_size = rotary_head_size;
  }

  void add(const AttentionSpec& attention) const {
    const std::vector<LinearSpec> inputs = attention.inputs(model.width);
    if (inputs.size() == 1) {
      add(inputs[0], "attn_qkv");
    } else {
      add(inputs[0], "attn_q", attention.head_size);
      add(inputs[1], "attn_k", attention.head_size);
      add(inputs[2], "attn_v");
    }
    add(attention.output(model.width), "attn_output");
    if (attention.query_key_norm == QueryKeyNorm::none) return;
    add(NormSpec{"q_norm", attention.norm.kind}, "attn_q_norm", attention.norm_width(attention.heads));
    add(NormSpec{"k_norm", attention.norm.kind}, "attn_k_norm", attention.norm_width(attention.kv_heads));
  }

  void add(const FeedForwardSpec& feed_forward) const {
    const std::vector<LinearSpec> inputs = feed_forward.inputs(model.width);
    if (inputs.size() == 2) add(inputs[0], "ffn_gate");
    add(inputs.back(), "ffn_up");
    if (model.splits_gate_in_gguf) tensors.back().gguf_gate_name = dotted(gguf_prefix, "ffn_gate.weight");
    add(feed_forward.output(model.width), "ffn_down");
  }

  void add(const LayerSpec& layer) const {
    add(layer.norms.before_mixer, "attn_norm", model.width);
    std::visit([&](const auto& mixer) { inside(mixer.name).add(mixer); }, layer.mixer);
    add(layer.norms.after_mixer, "post_attention_norm", model.width);
    add(layer.norms.before_feed_forward, "ffn_norm", model.width);
    inside(layer.feed_forward.name).add(layer.feed_forward);
    add(layer.norms.after_feed_forward, "post_ffw_norm", model.width);
  }

  const Architecture& model;
  std::vector<TensorSpec>& tensors;
  std::string prefix{}, gguf_prefix{};
};

}  // namespace detail

QUERN_INLINE std::string Architecture::layer_name(Index layer) const {
  return detail::dotted(detail::dotted(base_name, layers_name), std::to_string(layer));
}

QUERN_INLINE std::vector<TensorSpec> Architecture::tensors() const {
  std::vector<TensorSpec> all;
  const detail::TensorLister top{*this, all}, base = top.inside(base_name);
  base.add(embedding.name, "token_embd", "weight", Role::embedding, embedding.vocab, width);
  base.add(embedding.norm, "token_embd_norm", width);
  for (Index i = 0; i < std::ssize(layers); ++i)
    detail::TensorLister{*this, all, layer_name(i), "blk." + std::to_string(i)}.add(layers[i]);
  base.add(head.norm, "output_norm", width);
  if (!head.tied) top.add(head_name, "output", "weight", Role::head, embedding.vocab, width);
  if (embedding.positions > 0) {
    base.add(embedding.positions_name, "position_embd", "weight", Role::embedding, embedding.positions, width)
        .keeps_floats = true;
  }
  return all;
}

}  // namespace quern
