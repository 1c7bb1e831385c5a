// Which tokens' rows train beside a LoRA adapter.
#pragma once

#include <algorithm>
#include <charconv>
#include <string>
#include <vector>

#include "compute.hpp"
#include "quern/data/conversations/conversation_dataset.hpp"
#include "quern/models/untrained_rows.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace program {

using TokenIds = std::vector<quern::TokenId>;

inline void sort_and_deduplicate(TokenIds& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

/// Those of --lora-tokens, and every id from `first_new` on. A number is an id.
inline TokenIds named_and_new_tokens(const std::vector<std::string>& names, const quern::Tokenizer& tokenizer,
                                     Index first_new) {
  using quern::detail::require;
  TokenIds ids;
  for (Index id = first_new; id < tokenizer.vocab(); ++id) ids.push_back(static_cast<quern::TokenId>(id));
  if (names == std::vector<std::string>{"none"}) {
    require(ids.empty(), "the chat format needs control tokens that the model lacks, so --lora-tokens cannot be none");
    return ids;
  }
  for (const std::string& name : names) {
    quern::TokenId id = -1;
    if (std::from_chars(name.data(), name.data() + name.size(), id).ptr != name.data() + name.size())
      id = tokenizer.find(name).value_or(-1);
    require(tokenizer.contains(id), "--lora-tokens: the tokenizer has no token ", name);
    ids.push_back(id);
  }
  sort_and_deduplicate(ids);
  return ids;
}

inline TokenIds added_tokens_in(const quern::ConversationDataset& data, const quern::Tokenizer& tokenizer) {
  TokenIds ids;
  for (const quern::detail::AddedToken& token : tokenizer.pipeline().added_tokens) {
    if (data.uses(token.id)) ids.push_back(token.id);
  }
  sort_and_deduplicate(ids);
  return ids;
}

inline void add_untrained(const quern::Module<Backend>& model, const TokenIds& candidates, TokenIds& ids) {
  for (const quern::TokenId id : quern::untrained_ids(model, candidates)) ids.push_back(id);
  sort_and_deduplicate(ids);
}

inline std::string spelled(const TokenIds& ids, const quern::Tokenizer& tokenizer) {
  std::string list;
  for (const quern::TokenId id : ids) list.append(list.empty() ? "" : ",").append(tokenizer.token(id));
  return list;
}

}  // namespace program
