// Reading config.json. An absent key takes transformers' default for the family.
#pragma once

#include <optional>
#include <string>

#include "quern/models/decoder_config.hpp"
#include "quern/models/families/lookup.hpp"

namespace quern::detail {

/// For a model that also sees images, the config.json that its text half would have alone. Null for any other.
inline Json text_half_of(const JsonField& root) {
  const std::string type = root["model_type"].text();
  const auto usual =
      find_family_if([&](ModelFamily family) { return !type.empty() && info_of(family).multimodal_type == type; });
  if (!usual || (root["text_config"].is_null() && info_of(*usual).mlx_type == type)) return {};
  Json text = root["text_config"].or_empty().object();
  text.emplace("model_type", info_of(*usual).multimodal_text_type);
  text["tie_word_embeddings"] = root["tie_word_embeddings"].flag_or(true);
  // The whole model has a head of its own, which may have no cap.
  if (!info_of(*usual).multimodal_keeps_cap) text.erase("final_logit_softcapping");
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "quantization", "quantization_config"}) {
    if (!root[key].is_null()) text[key] = root[key].json();
  }
  return text;
}

/// Like transformers, it goes by `model_type`, and not by `architectures` or by custom code that `auto_map` names.
inline DecoderConfig read_hugging_face_config(const JsonField& root) {
  const std::string type = root["model_type"].text();
  const std::optional<ModelFamily> family = find_family_if(
      [&](ModelFamily each) { return !type.empty() && std::ranges::count(info_of(each).types, type) > 0; });
  if (!family) root["model_type"].refuse("is \"", type, "\", but quern reads the families ", listed_families());
  if (!info_of(*family).has(Has::per_layer_config)) require_setting(root["per_layer_config"], nullptr);
  require_setting(root["is_causal"], true);
  DecoderConfig config;
  visit_family(*family, [&](auto definition) { config = definition.read(root); });
  config.family = *family;
  try {
    return config.resolved();
  } catch (const InputError& error) {
    fail(root.file(), ": ", error.what());
  }
}

}  // namespace quern::detail
