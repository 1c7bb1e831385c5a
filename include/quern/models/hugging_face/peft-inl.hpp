// The definitions for peft.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/models/families/lookup.hpp"
#include "quern/models/hugging_face/peft.hpp"
#include "quern/models/hugging_face/settings.hpp"

namespace quern::detail {

QUERN_INLINE PeftSettings::PeftSettings(const std::filesystem::path& path)
    : json_(read_json(path)), file_(path.string()) {
  const JsonField root(json_, file_);
  if (root["peft_type"].text() != "LORA") refuse_setting(root["peft_type"]);
  require_setting(root["bias"], "none");
  // The other ways to start, such as PiSSA, also change the base model.
  const Json& start = root["init_lora_weights"].json();
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    refuse_setting(root["init_lora_weights"]);
  // These change what PEFT computes. It passes over keys that it does not know, which other trainers add.
  for (const char* key :
       {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication",
        "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "megatron_config"}) {
    if (!root[key].json().empty() && root[key].json() != false) refuse_setting(root[key]);
  }
}

QUERN_INLINE bool PeftSettings::targets_parameter(const std::string& layer) const {
  bool named = false;
  JsonField(json_, file_)["target_parameters"].for_each([&](const JsonField& name) {
    named = named || names_layer(name.text(), layer) || names_layer(name.text(), layer + ".weight");
  });
  return named;
}

QUERN_INLINE void PeftSettings::require_targeted(const std::string& layer) const {
  if (targets_parameter(layer)) return;
  const JsonField root(json_, file_), targets = root["target_modules"], excluded = root["exclude_modules"];
  const auto names_it = [&](const JsonField& list) {
    bool named = false;
    list.for_each([&](const JsonField& name) { named = named || names_layer(name.text(), layer); });
    return named;
  };
  // One string is a regular expression, which PEFT's own files always agree with.
  if (excluded.json().is_array() && names_it(excluded))
    excluded.refuse("names ", layer, ", which the adapter has weights for");
  if (!targets.json().is_array()) return;
  if (!names_it(targets)) targets.refuse("does not name ", layer, ", which the adapter has weights for");
  const JsonField numbers = root["layers_to_transform"];
  if (numbers.json().empty() || std::ranges::count(targets.json(), Json(layer)) > 0) return;
  const auto has_it = [&](TokenId number) { return layer.find(message('.', number, '.')) != std::string::npos; };
  if (std::ranges::none_of(token_ids(numbers), has_it))
    numbers.refuse("leaves out ", layer, ", which the adapter has weights for");
}

QUERN_INLINE std::array<std::string, 2> multimodal_names(const std::string& layer) {
  const bool is_head = !layer.starts_with("model.");
  return {is_head ? layer : "model.language_model." + layer.substr(layer.find('.') + 1), "language_model." + layer};
}

QUERN_INLINE bool has_multimodal_names(const ModelSource& base) {
  return base.is_text_half && !info_of(base.config.family).causal_lm_is_text_half;
}

QUERN_INLINE std::vector<TokenId> PeftSettings::trained_ids(const std::string& layer, bool is_embedding) const {
  const JsonField given = JsonField(json_, file_)["trainable_token_indices"];
  if (!given.json().is_object()) return is_embedding && !given.is_null() ? token_ids(given) : std::vector<TokenId>();
  for (const auto& [name, ids] : given.json().items()) {
    if (names_layer(name, layer)) return token_ids(given[name]);
  }
  return {};
}

QUERN_INLINE Index PeftSettings::least_vocab() const {
  const JsonField given = JsonField(json_, file_)["trainable_token_indices"];
  Index vocab = 0;
  for (const Json& list : given.json().is_object() ? given.json() : Json::array({given.json()})) {
    for (const TokenId id : token_ids(given.with_value(list))) vocab = std::max(vocab, Index{id} + 1);
  }
  return vocab;
}

QUERN_INLINE Index PeftSettings::rank(const std::string& layer) const {
  return size_or(setting_for(layer, "rank_pattern", "r"), 8);
}

QUERN_INLINE double PeftSettings::scale(const std::string& layer) const {
  const auto divisor = static_cast<double>(rank(layer));
  const bool stabilized = JsonField(json_, file_)["use_rslora"].flag_or(false);
  return real_or(setting_for(layer, "alpha_pattern", "lora_alpha"), 8) / (stabilized ? std::sqrt(divisor) : divisor);
}

QUERN_INLINE JsonField PeftSettings::setting_for(const std::string& layer, const char* exceptions,
                                                 const char* usual) const {
  const JsonField root(json_, file_);
  const JsonField patterns = root[exceptions];
  if (patterns.is_null()) return root[usual];
  std::string match;
  for (const auto& [key, value] : patterns.object().items()) {
    // PEFT itself writes this form, for the experts' projections.
    const std::string end = key.starts_with(R"(.*\.)") ? key.substr(4) : key;
    if (end.find_first_of("^$*+?()[]{}|\\") != std::string::npos)
      patterns[key].refuse("is a regular expression, which quern does not read");
    if (!names_layer(end, layer) && !names_layer(end, layer + ".weight")) continue;
    if (!match.empty() && patterns[match].json() != value)
      patterns.refuse("has both ", match, " and ", key, " for ", layer);
    match = key;
  }
  return match.empty() ? root[usual] : patterns[match];
}

QUERN_INLINE std::string down_stack_beside(const std::string& layer) {
  return layer.substr(0, layer.rfind('.')) + ".down_proj";
}

QUERN_INLINE std::string peft_name_of_stack(const std::string& layer, bool adapts_down) {
  const std::string experts = layer.substr(0, layer.rfind('.'));
  return adapts_down && layer != down_stack_beside(layer) ? experts + ".base_layer" : experts;
}

QUERN_INLINE Json peft_alpha(double scale, Index rank) {
  const double alpha = scale * static_cast<double>(rank);
  const bool whole = std::abs(alpha) < 1e9 && std::round(alpha) / static_cast<double>(rank) == scale;
  return whole ? Json(std::llround(alpha)) : Json(alpha);
}

}  // namespace quern::detail
