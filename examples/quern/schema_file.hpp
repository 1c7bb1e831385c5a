// The file of --json-schema, as a hook for each prompt.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "quern/infer/json_schema.hpp"
#include "quern/io/json.hpp"
#include "quern/text/chat/reasoning_tags.hpp"

namespace program {

/// For one tokenizer. Prompts that end alike share a compiled schema, and so its masks.
class SchemaFile {
 public:
  using Ids = std::vector<quern::TokenId>;

  /// With an empty path there is no schema, and the hooks are empty.
  SchemaFile(std::string path, quern::Tokenizer tokenizer)
      : path_(std::move(path)),
        text_(path_.empty() ? "" : quern::detail::read_limited_text(path_)),
        tokenizer_(std::move(tokenizer)) {
    if (!path_.empty()) quern::detail::parse_json(text_, path_);  // before a model is loaded
  }

  void use(quern::Tokenizer tokenizer) {
    tokenizer_ = std::move(tokenizer);
    compiled_.clear();
  }

  /// If the prompt opens a model's reasoning, the document comes after that.
  quern::LogitsHook hook(std::span<const quern::TokenId> prompt, Ids stop_ids, const Ids& model_stop_ids) try {
    if (path_.empty()) return {};
    stop_ids.insert(stop_ids.end(), model_stop_ids.begin(), model_stop_ids.end());
    const quern::detail::TagPair* tags = quern::detail::reasoning_left_open(tokenizer_.decode(prompt));
    const quern::SchemaOptions options{.free_until = std::string(tags != nullptr ? tags->close : "")};
    const std::pair key(stop_ids, options.free_until);
    if (!compiled_.contains(key))
      compiled_.try_emplace(key, text_, quern::TokenVocabulary(tokenizer_, stop_ids), options);
    return compiled_.at(key).hook();
  } catch (const quern::InputError& error) {
    quern::detail::fail(path_, ": ", error.what());
  }

 private:
  std::string path_, text_;
  quern::Tokenizer tokenizer_;
  std::map<std::pair<Ids, std::string>, quern::JsonSchema> compiled_;
};

}  // namespace program
