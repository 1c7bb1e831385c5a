// Arcee's AFM: Llama with ReLU squared and no gate.
#pragma once

#include "quern/models/families/common.hpp"

namespace quern::detail {

template <>
struct FamilyAt<13> : FamilyDefaults {
  static constexpr FamilyInfo info{
      .name = "arcee",
      .types = {"arcee"},
      .class_name = "ArceeForCausalLM",
      .options = Has::rope | Has::attention_bias | Has::feed_forward_bias,
      .activation = Activation::relu_squared,
      .gated = false,
      .gguf = {.architecture = "arcee", .pairs_neighbours = true, .has_rope_factors = true}};

  static DecoderConfig read(const JsonField& root) { return read_common_keys(root, info, {.context = 4096}); }
};

}  // namespace quern::detail
