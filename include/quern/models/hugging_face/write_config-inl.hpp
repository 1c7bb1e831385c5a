// The definitions for write_config.hpp.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "quern/core/compiled.hpp"
#include "quern/models/families/lookup.hpp"
#include "quern/models/hugging_face/write_config.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"

namespace quern::detail {

QUERN_INLINE Json hugging_face_config(const DecoderConfig& config) {
  const FamilyInfo& family = info_of(config.family);
  Json json = write_common_keys(config, family);
  visit_family(config.family, [&](auto definition) { definition.write(config, json); });
  return json;
}

/// Drops or mends what would be untrue of the saved folder, and what transformers loads but then refuses to save.
inline void mend_config(const DecoderConfig& config, Json& json) {
  const Json own = hugging_face_config(config);
  if (json["model_type"] == own["model_type"] || !json.contains("architectures"))
    json["architectures"] = own["architectures"];
  json["vocab_size"] = config.vocab;
  if (own.contains("vocab_size_per_layer_input")) json["vocab_size_per_layer_input"] = config.vocab;
  if (json.contains("mtp_num_hidden_layers")) json["mtp_num_hidden_layers"] = 0;
  json["tie_word_embeddings"] = config.tie_embeddings;
  for (const char* key : {"auto_map", "transformers_weights", "output_attentions", "tie_embedding"}) json.erase(key);
}

inline void mend_generation_config(Json& json) {
  const auto drop = [&](std::initializer_list<const char*> keys) {
    for (const char* key : keys) json.erase(key);
  };
  // Settings for sampling say that the model is meant to sample, unless it is told not to.
  const std::initializer_list<const char*> sampling{"temperature", "top_p",     "top_k",          "min_p",
                                                    "top_h",       "typical_p", "epsilon_cutoff", "eta_cutoff"};
  const bool has_sampling =
      std::ranges::any_of(sampling, [&](const char* key) { return !json.value(key, Json()).is_null(); });
  if (has_sampling && json.value("do_sample", Json()).is_null() && json.value("temperature", Json()) != 0)
    json["do_sample"] = true;
  if (json.value("do_sample", Json()) != true) drop(sampling);
  if (json.value("num_beams", Json()) <= 1) drop({"early_stopping", "length_penalty"});
  if (json.value("use_cache", Json()) == false) drop({"cache_implementation", "cache_config"});
  if (json.value("return_dict_in_generate", Json()) != true)
    drop({"output_attentions", "output_hidden_states", "output_scores", "output_logits"});
  if (json.value("pad_token_id", Json()) < 0) drop({"pad_token_id"});
}

/// Adds to the ids that end a text.
inline void add_stop_ids(Json& settings, const std::vector<TokenId>& more) {
  std::vector<TokenId> ids = token_ids(JsonField(settings, "config.json")["eos_token_id"]);
  const std::size_t before = ids.size();
  for (const TokenId id : more) {
    if (std::count(ids.begin(), ids.end(), id) == 0) ids.push_back(id);
  }
  if (ids.size() > before) settings["eos_token_id"] = ids.size() == 1 ? Json(ids[0]) : Json(ids);
}

QUERN_INLINE void ModelDescription::write(const std::filesystem::path& folder) const {
  write_tokenizer(folder);
  Json json = source != nullptr ? parse_json(source->config_json, "config.json") : hugging_face_config(config);
  if (source != nullptr) mend_config(config, json);
  const char* type = dtype == DType::bf16 ? "bfloat16" : dtype == DType::f16 ? "float16" : "float32";
  if (json.contains("dtype")) json["dtype"] = type;
  if (json.contains("torch_dtype") || !json.contains("dtype")) json["torch_dtype"] = type;
  for (const char* key : {"quantization", "quantization_config"}) {
    json.erase(key);
    if (!quantization.is_null()) json[key] = quantization;
  }
  if (const FamilyInfo& family = info_of(config.family); !family.mlx_type.empty())
    json["model_type"] = quantization.is_null() ? family.types[0] : family.mlx_type;
  std::vector<TokenId> ends = stop_ids;
  if (tokenizer != nullptr) {
    if (const auto end = tokenizer->end_of_text()) ends.insert(ends.begin(), *end);
    if (const auto begin = tokenizer->begin_of_text(); begin && source == nullptr) json["bos_token_id"] = *begin;
  }
  add_stop_ids(json, ends);

  const bool has_own = source != nullptr && !source->generation_config_json.empty();
  Json generation = has_own ? parse_json(source->generation_config_json, "generation_config.json") : Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (generation.value(key, Json()).is_null() && json.contains(key)) generation[key] = json[key];
  }
  add_stop_ids(generation, ends);
  if (source != nullptr) mend_generation_config(generation);
  write_file(folder / "generation_config.json", print_json(generation, 2) + "\n");
  write_file(folder / "config.json", print_json(json, 2) + "\n");
}

QUERN_INLINE void ModelDescription::write_tokenizer(const std::filesystem::path& folder) const {
  if (tokenizer != nullptr) return tokenizer->save(folder);
  if (source == nullptr || source->tokenizer_files.empty()) return;
  remove_overriding_tokenizer_files(folder);
  for (const auto& [name, file] : source->tokenizer_files) write_file(folder / name, file.text());
}

}  // namespace quern::detail
