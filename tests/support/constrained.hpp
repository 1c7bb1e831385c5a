// Running a hook on the logits without a model.
#pragma once

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "quern/infer/request.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern::test {

inline std::vector<TokenId> allowed_ids(const LogitsHook& hook, std::span<const TokenId> drawn, Index vocab) {
  std::vector<float> logits(vocab);
  hook(drawn, logits);
  std::vector<TokenId> allowed;
  for (TokenId id = 0; id < vocab; ++id) {
    if (std::isfinite(logits[id])) allowed.push_back(id);
  }
  return allowed;
}

/// Draws allowed ids, all equally likely, until the end of text. Empty if that takes more than `most` of them.
inline std::optional<std::string> random_document(const LogitsHook& hook, const Tokenizer& tokenizer,
                                                  std::uint64_t seed, std::size_t most) {
  Random random(seed);
  for (std::vector<TokenId> ids; ids.size() < most;) {
    const std::vector<TokenId> allowed = allowed_ids(hook, ids, tokenizer.vocab());
    if (allowed.empty()) throw std::logic_error("a dead end after " + tokenizer.decode(ids));
    const TokenId id = allowed[random.below(allowed.size())];
    if (id == tokenizer.end_of_text()) return tokenizer.decode(ids);
    ids.push_back(id);
  }
  return std::nullopt;
}

}  // namespace quern::test
