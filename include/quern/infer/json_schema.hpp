// Constrained decoding: a hook on the logits that lets a model write only JSON that a schema accepts.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "quern/infer/request.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {
namespace detail::grammar {

struct SharedGrammar;
struct TokenIndex;

}  // namespace detail::grammar

/// A tokenizer's tokens as a trie of their bytes. Build one for each model; copies share it.
class TokenVocabulary {
 public:
  /// `stop_ids` are all the ids that end a request, such as Generator::stop_ids() and ChatFormat::stop_ids().
  TokenVocabulary(const Tokenizer& tokenizer, std::vector<TokenId> stop_ids);

 private:
  friend class JsonSchema;

  std::shared_ptr<const detail::grammar::TokenIndex> index_;
};

/// The text around a JSON value.
struct SchemaOptions {
  /// Literal text before and after the value, such as the tags of a tool call. It may spell control tokens.
  std::string prefix{}, suffix{};
  /// If not empty, the text is free until it has spelled this, such as "</think>". Whitespace may follow it.
  std::string free_until{};
};

/// A JSON schema, compiled for one vocabulary. Copies share the masks that have been computed, and any number of
/// threads may use them at once.
class JsonSchema {
 public:
  /// Takes the schema as JSON text, since properties are generated in their written order and a parsed value sorts
  /// them. A keyword that would not be enforced is an InputError with its name and JSON pointer. So is a schema that
  /// nothing satisfies.
  JsonSchema(std::string_view schema, const TokenVocabulary& vocabulary, const SchemaOptions& options = {});

  /// For GenerateOptions::on_logits. It allows the ids that keep the text the start of a valid document, and the stop
  /// ids once that is complete. It may outlive this object.
  LogitsHook hook() const;

 private:
  std::shared_ptr<detail::grammar::SharedGrammar> shared_;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/infer/json_schema-inl.hpp"
#endif
