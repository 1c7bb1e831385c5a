// A tokenizer's tokens, arranged so that those which a state allows are quick to find.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/rules.hpp"
#include "quern/infer/grammar/token_mask.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern::detail::grammar {

/// In depth-first order, so that a walk is one pass that jumps over the subtrees it refuses.
struct TrieNode {
  std::uint32_t subtree_end;
  TokenId id;  ///< if `is_token`
  std::uint16_t depth;
  unsigned char byte;
  bool is_token;
};

using Spelling = std::pair<std::string_view, TokenId>;

/// Tokens with equal bytes become siblings.
inline std::vector<TrieNode> trie_of(const std::vector<Spelling>& sorted) {
  std::vector<TrieNode> nodes;
  std::vector<std::size_t> path;
  const auto close_below = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back())
      nodes[path.back()].subtree_end = static_cast<std::uint32_t>(nodes.size());
  };
  for (std::string_view previous; const auto& [bytes, id] : sorted) {
    close_below(std::mismatch(bytes.begin(), bytes.end() - 1, previous.begin(), previous.end()).first - bytes.begin());
    while (path.size() < bytes.size()) {
      const std::size_t depth = path.size();
      path.push_back(nodes.size());
      nodes.push_back(
          {0, id, static_cast<std::uint16_t>(depth), utf8::byte_at(bytes, depth), depth + 1 == bytes.size()});
    }
    previous = bytes;
  }
  close_below(0);
  return nodes;
}

struct TokenIndex {
  TokenIndex(Tokenizer source, std::vector<TokenId> stops) : tokenizer(std::move(source)), stop_ids(std::move(stops)) {
    size = tokenizer.vocab();
    for (const TokenId id : stop_ids) {
      require(id >= 0, "the stop id ", id, " is negative");
      size = std::max<std::size_t>(size, std::size_t{1} + id);
    }
    std::vector<Spelling> spellings;
    for (TokenId id = 0; id < tokenizer.vocab(); ++id) {
      const std::string_view bytes = tokenizer.contains(id) ? tokenizer.token_bytes(id) : "";
      if (bytes.empty() || bytes.size() > longest_allowed) continue;
      if (tokenizer.is_special(id)) {
        controls.emplace_back(bytes, id);
      } else if (!is_stop(id)) {
        spellings.emplace_back(bytes, id);
      }
    }
    find_alphabet(spellings);
    std::erase_if(spellings, [&](const Spelling& token) { return !can_spell(token.first); });
    std::ranges::sort(spellings);
    all = trie_of(spellings);
    sort_out(spellings);
  }

  bool is_stop(TokenId id) const { return std::ranges::find(stop_ids, id) != stop_ids.end(); }

  bool can_spell(std::string_view bytes) const {
    return std::ranges::all_of(bytes, [&](unsigned char byte) { return has_byte_[byte]; });
  }

  /// The tokens of at most so many whole characters that need no escape.
  const TokenMask& plain_tokens(Index characters) const {
    return plain_[std::min<Index>(characters, std::ssize(plain_) - 1)];
  }

  /// A literal text in which each control token is one symbol.
  std::u32string symbols_of(std::string_view text) const {
    std::u32string symbols;
    while (!text.empty()) {
      Spelling found;
      for (const Spelling& control : controls) {
        if (text.starts_with(control.first) && control.first.size() > found.first.size()) found = control;
      }
      const bool is_control = !found.first.empty();
      require(is_control || can_spell(text.substr(0, 1)), "the tokenizer cannot spell ", text);
      symbols.push_back(is_control ? first_control_symbol + found.second : utf8::byte_at(text, 0));
      text.remove_prefix(is_control ? found.first.size() : 1);
    }
    return symbols;
  }

  static constexpr std::size_t longest_allowed = 512;  ///< A token of more bytes is never drawn.

  Tokenizer tokenizer;
  std::vector<TokenId> stop_ids;
  std::size_t size = 0;                  ///< of a mask
  std::size_t longest = 0;               ///< token, in bytes
  CodeSet alphabet;                      ///< the characters that a string can hold
  std::vector<TrieNode> all, not_plain;  ///< without stop ids and control tokens
  std::vector<Spelling> controls;
  std::vector<Spelling> with_a_quote, with_two_quotes;

 private:
  /// Only bytes that are tokens on their own are used, so that whatever a token begins, others can finish.
  void find_alphabet(const std::vector<Spelling>& spellings) {
    for (const auto& [bytes, id] : spellings) {
      if (bytes.size() == 1) has_byte_[utf8::byte_at(bytes, 0)] = true;
    }
    if (std::count(&has_byte_[0x80], &has_byte_[0xC0], false) > 0)
      std::fill(has_byte_.begin() + 0x80, has_byte_.end(), false);
    alphabet = CodeSet::between(0, 0x1F);  // which are escaped
    for (char32_t first = 0x20; first <= CodeSet::last_code;) {
      // The characters that share a leading byte, with the surrogates as a block of their own.
      const char32_t block = first < 0x80 ? 1 : first < 0x800 ? 0x40 : first < 0x10000 ? 0x800 : 0x10000;
      std::string bytes;
      utf8::append(bytes, first);
      if (first != 0xD800 && can_spell(bytes)) alphabet.add(CodeSet::between(first, first + block - 1));
      first += block;
    }
  }

  void sort_out(const std::vector<Spelling>& sorted) {
    std::vector<Spelling> others;
    std::vector<std::vector<TokenId>> by_characters(1);
    for (const auto& [bytes, id] : sorted) {
      longest = std::max(longest, bytes.size());
      const auto needs_escape = [](unsigned char byte) { return byte < 0x20 || byte == '"' || byte == '\\'; };
      if (std::ranges::any_of(bytes, needs_escape) || !utf8::is_valid(bytes)) {
        others.emplace_back(bytes, id);
        const auto quotes = std::ranges::count(bytes, '"');
        if (quotes >= 1) with_a_quote.emplace_back(bytes, id);
        if (quotes >= 2) with_two_quotes.emplace_back(bytes, id);
      } else {
        const std::size_t characters = bytes.size() - std::ranges::count_if(bytes, utf8::is_continuation);
        by_characters.resize(std::max(by_characters.size(), characters + 1));
        by_characters[characters].push_back(id);
      }
    }
    not_plain = trie_of(others);
    for (TokenMask mask(size); const std::vector<TokenId>& ids : by_characters) {
      for (const TokenId id : ids) mask.add(id);
      plain_.push_back(mask);
    }
  }

  std::array<bool, 256> has_byte_{};
  std::vector<TokenMask> plain_;
};

}  // namespace quern::detail::grammar
