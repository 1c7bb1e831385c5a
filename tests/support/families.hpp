// Small decoders of every family and option.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "support/hybrids.hpp"
#include "support/tensors.hpp"

namespace quern::test {

/// All can be quantized in groups of 32. The first is a plain Llama, and the last GPT-2. Each family of the list is
/// there, with the options that only it has.
inline std::vector<DecoderConfig> every_family() {
  std::vector<DecoderConfig> all;
  const auto add = [&](std::string_view family) -> DecoderConfig& {
    return all.emplace_back(DecoderConfig{.vocab = 11,
                                          .layers = 2,
                                          .width = 32,
                                          .heads = 4,
                                          .kv_heads = 2,
                                          .ffn = 64,
                                          .context = 40,
                                          .family = family_named(family)});
  };
  add("llama");
  add("llama").rope_scaling = {8, 1, 4, 64};
  all.back().attention_bias = all.back().feed_forward_bias = true;
  add("llama").window = 3;
  all.back().tie_embeddings = true;
  add("qwen2").window = 3;
  all.back().full_attention_layers = {0};
  add("qwen3").head_size = 16;
  add("gemma3").window = 3;
  all.back().full_attention_layers = {1};
  all.back().window_rope_theta = 50;
  all.back().settings = {{"final_logit_softcapping", 2}};
  add("granite").settings = {{"embedding_multiplier", 3}, {"attention_multiplier", 0.25}, {"logits_scaling", 2}};
  add("granite4").settings = {{"attention_multiplier", 0.125}, {"residual_multiplier", 0.5}};
  add("phi3").rotary_size = 4;
  add("olmo3").window = 3;
  add("ministral3").rope_scaling = {2, 1, 32, 16, RopeScalingKind::yarn, 1.25};
  all.back().settings = {{"llama_4_scaling_beta", 0.5}};
  for (const DecoderConfig& config : hybrid_families(all.front())) all.push_back(config);
  for (const std::string& name : family_names()) {
    if (name != "gpt2" && std::ranges::count(all, family_named(name), &DecoderConfig::family) == 0) add(name);
  }
  add("gpt2").kv_heads = 4;
  all.back().tie_embeddings = true;
  return all;
}

/// Moves every weight, so that no gain is 1 and no bias or adapter is 0.
template <Backend B>
void scramble(const std::vector<Parameter<B>>& parameters) {
  for (std::uint64_t seed = 0; const Parameter<B>& parameter : parameters) {
    const Op<B> op(parameter.backend());
    const Tensor<B>& weights = parameter.master();
    parameter.assign(weights + op.cast(normal_tensor(op, parameter.shape(), ++seed, 0.1), weights.dtype()));
  }
}

template <Backend B>
Decoder<B> scrambled(const DecoderConfig& config, const ModelOptions<B>& options = {}) {
  Decoder<B> model(config, options);
  scramble(model.parameters());
  return model;
}

/// For two f32 results of these models. Each has about 64 sums of up to 64 terms behind it, whose errors add in
/// squares.
inline bool same_within_rounding(const std::vector<float>& a, const std::vector<float>& b) {
  return distance(a, b) <= 64 * 0x1p-24 * length(b);
}

/// The gradients of the trainable parameters after these passes, which are then cleared.
template <Backend B>
std::vector<float> gradients_of(const Decoder<B>& model, const std::vector<Batch>& batches) {
  for (const Batch& batch : batches) model.loss(batch).backward();
  std::vector<Parameter<B>> trainable = model.parameters();
  std::erase_if(trainable, [](const auto& parameter) { return parameter.frozen(); });
  auto gradients = all_gradients(trainable);
  for (const auto& parameter : trainable) parameter.clear_gradient();
  return gradients;
}

}  // namespace quern::test
