// The definitions for json_schema.hpp.
#pragma once

#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/infer/grammar/compiler.hpp"
#include "quern/infer/grammar/constraint.hpp"
#include "quern/infer/json_schema.hpp"

namespace quern {

QUERN_INLINE TokenVocabulary::TokenVocabulary(const Tokenizer& tokenizer, std::vector<TokenId> stop_ids)
    : index_(std::make_shared<const detail::grammar::TokenIndex>(tokenizer, std::move(stop_ids))) {}

QUERN_INLINE JsonSchema::JsonSchema(std::string_view schema, const TokenVocabulary& vocabulary,
                                    const SchemaOptions& options) {
  using detail::require;
  const detail::grammar::TokenIndex& tokens = *vocabulary.index_;
  require(!tokens.stop_ids.empty(), "a JSON schema needs a model that has a stop token, to end the document with");
  for (char byte = ' '; byte <= '~'; ++byte)
    require(tokens.can_spell({&byte, 1}), "a JSON schema needs a token for '", byte, "' that is not a stop token");
  constexpr std::size_t longest_marker = 256;
  require(options.free_until.size() <= longest_marker, "`free_until` is longer than ", longest_marker, " bytes");
  tokens.symbols_of(options.free_until);  // It refuses what cannot be spelled.

  detail::grammar::Grammar grammar = detail::grammar::Compiler::compile(schema, tokens.alphabet);
  grammar.prefix = tokens.symbols_of(options.prefix);
  grammar.suffix = tokens.symbols_of(options.suffix);
  grammar.free_until = options.free_until;
  shared_ = std::make_shared<detail::grammar::SharedGrammar>(std::move(grammar), vocabulary.index_);
}

QUERN_INLINE LogitsHook JsonSchema::hook() const { return detail::grammar::Constraint(shared_); }

}  // namespace quern
