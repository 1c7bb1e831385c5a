// Builds a pipeline from tokenizer.json and tokenizer_config.json: the model, the added tokens and their roles.
#pragma once

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/tokenizer/named_tokens.hpp"
#include "quern/text/tokenizer/read_stages.hpp"

namespace quern::detail {

inline Vocabulary read_vocabulary(const JsonField& field) {
  // Ids may have gaps, but a table is kept by id, so a damaged one must not decide how much memory is taken.
  const std::uint64_t id_limit = 2 * field.object().size() + 65536;
  Vocabulary vocabulary;
  for (auto entry = field.json().begin(); entry != field.json().end(); ++entry) {
    const std::string& token = entry.key();
    if (!entry->is_number_unsigned()) {
      field.refuse("gives \"", token, "\" the id ", *entry, ", but an id is written in digits alone");
    }
    if (entry->get<std::uint64_t>() >= id_limit)
      field.refuse("gives \"", token, "\" the id ", *entry, ", far beyond its size");
    const auto id = entry->get<std::int32_t>();
    if (token.empty()) field.refuse("holds an empty token, with the id ", id);
    if (!vocabulary[id].empty()) field.refuse("gives the id ", id, " to \"", vocabulary[id], "\" and \"", token, "\"");
    vocabulary.add(token, id);
  }
  if (vocabulary.count() == 0) field.refuse("is empty");
  return vocabulary;
}

/// A merge is spelled "a b" or ["a", "b"].
inline std::optional<std::pair<std::string_view, std::string_view>> merge_parts(const Json& merge) {
  const auto view = [](const Json& text) { return std::string_view(text.get_ref<const std::string&>()); };
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::pair(view(merge[0]), view(merge[1]));
  }
  const std::string_view line = merge.is_string() ? view(merge) : "";
  const std::size_t space = line.find(' ');
  if (space == std::string_view::npos || space != line.rfind(' ')) return std::nullopt;
  return std::pair(line.substr(0, space), line.substr(space + 1));
}

inline std::vector<Merge> read_merges(const JsonField& field, const Vocabulary& vocabulary) {
  std::vector<Merge> merges;
  for (std::size_t index = 0; index < field.list().size(); ++index) {
    const Json& merge = field.json()[index];
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;
    const auto parts = merge_parts(merge);
    if (!parts) field.element(index).refuse(R"(must be two tokens, as "a b" or ["a", "b"])");
    const auto id_of = [&](std::string_view token) {
      const std::int32_t id = vocabulary.find(token);
      if (id == no_token) field.element(index).refuse("needs the token \"", token, "\", which the vocabulary lacks");
      return id;
    };
    const auto [left, right] = *parts;
    merges.push_back({id_of(left), id_of(right), id_of(std::string(left).append(right))});
  }
  return merges;
}

inline BpeDefinition read_model(const JsonField& field, bool byte_level) {
  if (field["type"].text_or("BPE") != "BPE") refuse_stage(field, "BPE");
  if (field["merges"].is_null()) field.refuse("has no merges, so it is not BPE, the only model that quern has");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!field[key].text_or("").empty()) field[key].refuse("is ", field[key].json(), ", but only none is supported");
  }
  if (!field["dropout"].is_null() && field["dropout"].json() != 0) field["dropout"].refuse("is not supported");
  BpeDefinition model{.vocabulary = read_vocabulary(field["vocab"]),
                      .byte_level = byte_level,
                      .byte_fallback = field["byte_fallback"].flag_or(false),
                      .ignore_merges = field["ignore_merges"].flag_or(false),
                      .fuse_unknown = field["fuse_unk"].flag_or(false)};
  model.merges = read_merges(field["merges"], model.vocabulary);
  if (const JsonField unknown = field["unk_token"]; !unknown.is_null()) {
    model.unknown = model.vocabulary.find(unknown.text());
    if (model.unknown == no_token) unknown.refuse("is ", unknown.json(), ", which the vocabulary lacks");
  }
  for (int byte = 0; byte < 256 && byte_level && model.byte_fallback; ++byte) {
    if (model.vocabulary.find(spell_bytes(std::string(1, static_cast<char>(byte)))) != no_token) continue;
    field["byte_fallback"].refuse("is not supported for a ByteLevel vocabulary that lacks the byte ", byte);
  }
  return model;
}

/// Hugging Face numbers added tokens itself, whatever the file states. If the two differ, either could be the one that
/// the model was trained with, so the file is refused.
inline AddedToken read_added_token(const JsonField& field, std::int32_t id, Pipeline& pipeline) {
  const bool special = field["special"].flag_or(false);
  AddedToken token{.content = field["content"].text(),
                   .id = id,
                   .special = special,
                   .normalized = field["normalized"].flag_or(!special),
                   .single_word = field["single_word"].flag_or(false),
                   .strips_left = field["lstrip"].flag_or(false),
                   .strips_right = field["rstrip"].flag_or(false)};
  if (token.content.empty()) field["content"].refuse("is empty");
  constexpr std::size_t longest = 1024;  // a search for it may read this far from every byte of a text
  if (token.content.size() > longest) field["content"].refuse("is longer than ", longest, " bytes");
  const std::int32_t known = pipeline.tokens.find(token.content);
  const std::int32_t due = known != no_token ? known : pipeline.tokens.count();
  if (id != due) field.refuse("gives \"", token.content, "\" the id ", id, ", but its place makes it ", due);
  if (known == no_token) {
    if (!pipeline.tokens[id].empty()) field.refuse("has the id ", id, " of \"", pipeline.tokens[id], "\"");
    pipeline.tokens.add(token.content, id);
  }
  return token;
}

inline void read_added_tokens(const JsonField& file, const JsonField& config, Pipeline& pipeline) {
  std::vector<AddedToken>& added = pipeline.added_tokens;
  std::map<std::int32_t, std::size_t> places;
  file["added_tokens"].for_each([&](const JsonField& field) {
    added.push_back(read_added_token(field, field["id"].number(), pipeline));
    places.emplace(added.back().id, added.size() - 1);
  });

  // transformers then adds the configuration's list, whose options win, except that a control token stays one.
  const JsonField listed = config["added_tokens_decoder"];
  if (listed.is_null()) return;
  std::map<std::int32_t, std::string> keys;
  for (auto entry = listed.object().begin(); entry != listed.json().end(); ++entry) {
    const std::string& key = entry.key();
    std::int32_t id = no_token;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), id).ptr;
    if (id < 0 || end != key.data() + key.size()) listed.refuse("has the key \"", key, "\", which is no id");
    keys.emplace(id, key);
  }
  for (const auto& [id, key] : keys) {
    AddedToken token = read_added_token(listed[key], id, pipeline);
    if (const auto place = places.find(id); place != places.end()) {
      token.special = token.special || added[place->second].special;
      added[place->second] = std::move(token);
    } else {
      added.push_back(std::move(token));
    }
  }
}

/// A single character that has a token stays ordinary text: it is one id anyway.
inline void add_named_tokens(const JsonField& config, Pipeline& pipeline) {
  std::set<std::string> added;
  for (const AddedToken& token : pipeline.added_tokens) added.insert(token.content);
  for (const JsonField& field : named_tokens(config, pipeline.tokens)) {
    Json token = field.json().is_object() ? field.json() : Json{{"content", field.text()}};
    if (field.json().is_object()) token.emplace("normalized", !field["special"].flag_or(false));
    token["special"] = true;
    const std::string content = field.with_value(token)["content"].text();
    const std::int32_t known = pipeline.tokens.find(content);
    if (content.empty() || (known != no_token && utf8::is_one_character(content)) || !added.insert(content).second)
      continue;
    pipeline.added_tokens.push_back(
        read_added_token(field.with_value(token), known != no_token ? known : pipeline.tokens.count(), pipeline));
  }
}

inline void index_added_tokens(Pipeline& pipeline) {
  pipeline.special.resize(pipeline.tokens.size());
  std::string buffer;
  for (const AddedToken& token : pipeline.added_tokens) {
    if (token.special) pipeline.special[token.id] = true;
    if (token.normalized) {
      pipeline.normalized_tokens.add(pipeline.normalize(token.content, false, buffer), token);
      pipeline.unprefixed_tokens.add(pipeline.normalize(token.content, true, buffer), token);
    } else {
      pipeline.raw_tokens.add(token.content, token);
    }
  }
}

inline void decode_tokens(const Decoding& decoding, Pipeline& pipeline) {
  const Vocabulary& merged = pipeline.model.definition().vocabulary;
  std::vector<std::string>& bytes = pipeline.token_bytes;
  for (std::int32_t id = 0; id < pipeline.tokens.size(); ++id) bytes.emplace_back(pipeline.tokens[id]);
  for (const AddedToken& token : pipeline.added_tokens) {
    std::string buffer;
    if (token.normalized) bytes[token.id] = pipeline.normalize(token.content, false, buffer);
  }
  for (std::int32_t id = 0; id < pipeline.tokens.size(); ++id) {
    // Added tokens are plain text, not spelled in the byte alphabet.
    if (decoding.byte_level && !pipeline.special[id] && !merged[id].empty()) {
      bytes[id] = spelled_bytes(merged[id]).value_or(bytes[id]);
    }
    for (const Normalizer& stage : decoding.replacements) {
      append_replaced(std::exchange(bytes[id], {}), stage.from, stage.to, bytes[id]);
    }
  }
  for (int byte = 0; byte < 256 && decoding.byte_fallback; ++byte) {
    const std::int32_t id = pipeline.tokens.find(fallback_spelling(byte));
    if (id != no_token) bytes[id].assign(1, static_cast<char>(byte));
  }
  pipeline.strips_leading_space = decoding.strips_leading_space;
}

/// The token that the configuration names, as a string or as an object; else the first control token of a usual name.
inline std::optional<std::int32_t> read_role(const JsonField& field, const Pipeline& pipeline,
                                             std::initializer_list<std::string_view> usual_names) {
  const std::string name = field.json().is_object() ? field["content"].text() : field.text_or("");
  if (!name.empty()) return pipeline.tokens.find(name);
  for (const std::string_view usual : usual_names) {
    if (const std::int32_t id = pipeline.tokens.find(usual); id != no_token && pipeline.special[id]) return id;
  }
  return std::nullopt;
}

/// An unknown key may be a stage, which must not be skipped in silence.
inline void check_top_level(const JsonField& file) {
  if (!file.json().is_object() || !file["model"].json().is_object()) {
    file.refuse("has no \"model\" object, so this is not a tokenizer.json");
  }
  if (file["version"].text_or("1.0") != "1.0") file["version"].refuse("is ", file["version"].json(), ", not \"1.0\"");
  constexpr std::string_view keys[] = {"version",       "truncation",     "padding", "added_tokens", "normalizer",
                                       "pre_tokenizer", "post_processor", "decoder", "model"};
  for (auto entry = file.json().begin(); entry != file.json().end(); ++entry) {
    if (std::find(std::begin(keys), std::end(keys), entry.key()) != std::end(keys)) continue;
    file.refuse("has the unknown key \"", entry.key(), "\"");
  }
}

inline Pipeline read_pipeline(const JsonField& file, const JsonField& config) {
  check_top_level(file);
  std::vector<Normalizer> normalizers = read_normalizers(file["normalizer"]);
  PreTokenizers pre_tokenizers = read_pre_tokenizers(file["pre_tokenizer"], normalizers);
  BpeDefinition model = read_model(file["model"], pre_tokenizers.byte_level);
  Pipeline pipeline{.normalizers = std::move(normalizers),
                    .pre_tokenizers = std::move(pre_tokenizers.stages),
                    .tokens = model.vocabulary};
  read_added_tokens(file, config, pipeline);
  add_named_tokens(config, pipeline);
  index_added_tokens(pipeline);
  pipeline.model = BpeModel(std::move(model), pipeline.special);
  read_post_processors(file["post_processor"], pipeline);
  decode_tokens(file["decoder"].is_null() ? implied_decoding(pipeline) : read_decoders(file["decoder"]), pipeline);
  pipeline.begin_of_text = read_role(config["bos_token"], pipeline, {"<|begin_of_text|>", "<s>", "<bos>"});
  pipeline.end_of_text =
      read_role(config["eos_token"], pipeline, {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"});
  pipeline.padding = read_role(config["pad_token"], pipeline, {});
  return pipeline;
}

}  // namespace quern::detail
