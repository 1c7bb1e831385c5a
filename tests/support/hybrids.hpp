// Small decoders with recurrences, experts or shared keys. It needs no test library.
#pragma once

#include <vector>

#include "quern/models/decoder_config.hpp"

namespace quern::test {

/// One of each such family, with these sizes and every part that the family can have.
inline std::vector<DecoderConfig> hybrid_families(DecoderConfig sizes) {
  sizes.layers = 2;
  DecoderConfig lfm2 = sizes, qwen3_5 = sizes, qwen3_moe = sizes, gemma4 = sizes;
  lfm2.family = family_named("lfm2");
  lfm2.recurrent_layers = {0};

  qwen3_5.family = family_named("qwen3_5");
  qwen3_5.recurrent_layers = {1};
  qwen3_5.rotary_size = 4;
  qwen3_5.settings = {{"linear_num_key_heads", 2}, {"linear_num_value_heads", 4}, {"linear_key_head_dim", 8}};

  qwen3_moe.family = family_named("qwen3_moe");
  qwen3_moe.experts = {.count = 5, .per_token = 2, .ffn = 32};

  gemma4.family = family_named("gemma4");
  gemma4.layers = 4;
  gemma4.window = 3;
  gemma4.full_attention_layers = {1, 3};
  gemma4.window_rope_theta = 50;
  gemma4.experts = {.count = 3, .per_token = 2, .ffn = 32};
  gemma4.settings = {{"global_head_dim", 16},     {"num_global_key_value_heads", 1},   {"global_rotary_share", 0.5},
                     {"num_kv_shared_layers", 2}, {"hidden_size_per_layer_input", 32}, {"attention_k_eq_v", 1},
                     {"use_double_wide_mlp", 1},  {"final_logit_softcapping", 4}};
  return {lfm2, qwen3_5, qwen3_moe, gemma4};
}

}  // namespace quern::test
