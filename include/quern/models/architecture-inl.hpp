// The definitions for architecture.hpp.
#pragma once

#include <algorithm>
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

  /// Gives the matrix's spec, which lasts until the next is added.
  TensorSpec& add(const LinearSpec& linear, std::string_view gguf_name, Index rotary_head_size = 0) const {
    TensorSpec& matrix = add(linear.name, gguf_name, "weight", Role::hidden_matrix, linear.outputs, linear.inputs);
    matrix.stored_transposed = model.stores_layers_transposed;
    matrix.rotary_head_size = rotary_head_size;
    matrix.keeps_floats = linear.options.keeps_floats;
    if (!linear.options.bias) return matrix;
    add(linear.name, gguf_name, "bias", Role::bias, linear.outputs).rotary_head_size = rotary_head_size;
    return tensors[tensors.size() - 2];
  }

  void add(const FilterSpec& filter, std::string_view gguf_name) const {
    add(filter.name, gguf_name, "weight", Role::gain, filter.channels, filter.taps).keeps_floats = true;
    if (filter.bias) add(filter.name, gguf_name, "bias", Role::bias, filter.channels);
  }

  void add(const AttentionSpec& attention) const {
    const std::vector<LinearSpec> inputs = attention.inputs(model.width);
    if (!attention.fused_name.empty()) {
      add(inputs[0], "attn_qkv");
    } else {
      add(inputs[0], "attn_q", attention.head_size);
      if (inputs.size() > 1) add(inputs[1], "attn_k", attention.head_size);
      if (inputs.size() > 2) add(inputs[2], "attn_v");
    }
    add(attention.output(model.width), "attn_output");
    if (attention.query_key_norm == QueryKeyNorm::none) return;
    const NormKind kind = attention.norm.kind;
    add(NormSpec{attention.query_norm_name, kind}, "attn_q_norm", attention.norm_width(attention.heads));
    if (!attention.keys_from)
      add(NormSpec{attention.key_norm_name, kind}, "attn_k_norm", attention.norm_width(attention.kv_heads));
  }

  void add(const ShortConvolutionSpec& convolution) const {
    add(convolution.filter(model.width), "shortconv.conv");
    add(convolution.input(model.width), "shortconv.in_proj");
    add(convolution.output(model.width), "shortconv.out_proj");
  }

  void add(const GatedDeltaSpec& delta) const {
    const Index width = model.width, values = delta.heads * delta.value_size, channels = delta.filter().channels;
    const auto by_head = [&](Index size, Index first = 0, bool in_columns = false) {
      if (delta.heads == delta.key_heads) return;
      tensors.back().gguf_heads = {delta.key_heads, delta.heads / delta.key_heads, size, first, in_columns};
    };
    const auto merged = [&](std::string_view name, Index first, Index rows) {
      return GgufMerge{dotted(gguf_prefix, name), first, rows};
    };
    add("dt_bias", "ssm_dt.bias", "", Role::bias, delta.heads).is_wide = true;
    by_head(1);
    add("A_log", "ssm_a", "", Role::bias, delta.heads).is_wide = true;
    tensors.back().is_log_of_negative = true;
    by_head(1);
    add(delta.filter(), "ssm_conv1d");
    by_head(delta.value_size, channels - values);
    add("norm", "ssm_norm", "weight", Role::gain, delta.value_size).is_wide = true;
    add(delta.qkv(width), "attn_qkv").gguf_merge = merged("attn_qkv_gate.weight", 0, channels + values);
    by_head(delta.value_size, channels - values);
    add(delta.gate(width), "attn_gate").gguf_merge = merged("attn_qkv_gate.weight", channels, channels + values);
    by_head(delta.value_size);
    add(delta.strength(width), "ssm_beta").gguf_merge = merged("ssm_beta_alpha.weight", 0, 2 * delta.heads);
    by_head(1);
    add(delta.step(width), "ssm_alpha").gguf_merge = merged("ssm_beta_alpha.weight", delta.heads, 2 * delta.heads);
    by_head(1);
    add(delta.output(width), "ssm_out");
    by_head(delta.value_size, 0, true);
  }

  void add(const FeedForwardSpec& feed_forward) const {
    const std::vector<LinearSpec> inputs = feed_forward.inputs(model.width);
    if (inputs.size() == 2) add(inputs[0], "ffn_gate");
    add(inputs.back(), "ffn_up");
    if (model.splits_gate_in_gguf) tensors.back().gguf_gate_name = dotted(gguf_prefix, "ffn_gate.weight");
    add(feed_forward.output(model.width), "ffn_down");
  }

  void add(const ExpertsSpec& experts) const {
    const auto add_stack = [&](const LinearSpec& each, std::string_view gguf_name) -> TensorSpec& {
      TensorSpec& stack = inside(experts.name).add(each, gguf_name);
      stack.rows *= stack.groups = experts.count;
      stack.mlx_parent = dotted(prefix, model.mlx_experts_name);
      stack.stored_apart = model.stores_experts_apart;
      return stack;
    };
    add(experts.router(model.width), "ffn_gate_inp");
    TensorSpec& gate_up = add_stack(experts.gate_up(model.width), "ffn_up_exps");
    gate_up.gguf_gate_name = dotted(gguf_prefix, "ffn_gate_exps.weight");
    gate_up.gguf_merge = {dotted(gguf_prefix, "ffn_gate_up_exps.weight"), 0, gate_up.rows};
    add_stack(experts.down(model.width), "ffn_down_exps");
    if (!experts.router_norm) return;
    const TensorLister router = inside(experts.router_norm->name);
    router.add("scale", "ffn_gate_inp.scale", "", Role::gain, model.width);
    router.add("per_expert_scale", "ffn_down_exps.scale", "", Role::gain, experts.count);
  }

  void add(const LayerSpec& layer) const {
    const Index width = model.width;
    add(layer.norms.before_mixer, "attn_norm", width);
    std::visit([&](const auto& mixer) { inside(mixer.name).add(mixer); }, layer.mixer);
    add(layer.norms.after_mixer, "post_attention_norm", width);
    add(layer.norms.before_feed_forward, model.gguf_feed_forward_norm, width);
    if (layer.has_dense_layer()) inside(layer.feed_forward.name).add(layer.feed_forward);
    if (layer.experts) add(*layer.experts);
    if (layer.beside_experts) {
      add(layer.beside_experts->after_dense, "post_ffw_norm_1", width);
      add(layer.beside_experts->before_experts, "pre_ffw_norm_2", width);
      add(layer.beside_experts->after_experts, "post_ffw_norm_2", width);
    }
    add(layer.norms.after_feed_forward, "post_ffw_norm", width);
    if (const auto& own = model.layer_embedding) {
      add(own->gate(width), "inp_gate");
      add(own->output(width), "proj");
      add(own->output_norm(), "post_norm", width);
    }
    if (!layer.output_scale_name.empty()) add(layer.output_scale_name, "layer_output_scale.weight", "", Role::gain, 1);
  }

  const Architecture& model;
  std::vector<TensorSpec>& tensors;
  std::string prefix{}, gguf_prefix{};
};

}  // namespace detail

QUERN_INLINE std::string Architecture::layer_name(Index layer) const {
  return detail::dotted(detail::dotted(base_name, layers_name), std::to_string(layer));
}

QUERN_INLINE bool Architecture::lends_keys(Index layer) const {
  return std::ranges::any_of(layers, [&](const LayerSpec& other) { return other.keys_from() == layer; });
}

QUERN_INLINE std::vector<TensorSpec> Architecture::tensors() const {
  std::vector<TensorSpec> all;
  const detail::TensorLister top{*this, all}, base = top.inside(base_name);
  base.add(embedding.name, "token_embd", "weight", Role::embedding, embedding.vocab, width);
  base.add(embedding.norm, "token_embd_norm", width);
  for (Index i = 0; i < std::ssize(layers); ++i)
    detail::TensorLister{*this, all, layer_name(i), "blk." + std::to_string(i)}.add(layers[i]);
  base.add(head.norm, gguf_final_norm, width);
  if (!head.tied) top.add(head_name, "output", "weight", Role::head, embedding.vocab, width);
  if (embedding.positions > 0) {
    base.add(embedding.positions_name, "position_embd", "weight", Role::embedding, embedding.positions, width)
        .keeps_floats = true;
  }
  if (const auto& own = layer_embedding) {
    const Index count = std::ssize(layers);
    base.add(own->table_name, "per_layer_token_embd", "weight", Role::embedding, embedding.vocab, count * own->size);
    base.add(own->projection(width, count), "per_layer_model_proj");
    base.add(own->projection_norm(), "per_layer_proj_norm", own->size);
  }
  return all;
}

QUERN_INLINE std::vector<TensorSpec> Architecture::unused_tensors() const {
  std::vector<TensorSpec> all;
  for (Index i = 0; i < std::ssize(layers); ++i) {
    if (!layers[i].keys_from()) continue;
    AttentionSpec unshared = std::get<AttentionSpec>(layers[i].mixer);
    unshared.keys_from.reset();
    detail::TensorLister{*this, all, detail::dotted(layer_name(i), unshared.name), "blk." + std::to_string(i)}.add(
        unshared);
  }
  std::erase_if(all, [](const TensorSpec& tensor) {
    return tensor.gguf_name.find(".attn_k") == std::string::npos &&
           tensor.gguf_name.find(".attn_v") == std::string::npos;
  });
  return all;
}

}  // namespace quern
