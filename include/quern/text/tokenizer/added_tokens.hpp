// Tokens that are found in the text before it is split into words, such as <|endoftext|>.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/utf8.hpp"
#include "quern/text/bpe/pair_map.hpp"
#include "quern/text/bpe/vocabulary.hpp"
#include "quern/text/unicode/unicode.hpp"

namespace quern::detail {

struct AddedToken {
  std::string content = {};
  std::int32_t id = no_token;
  bool special = false;                            // a control token, which text may spell only on request
  bool normalized = false;                         // found after normalizing instead of before
  bool single_word = false;                        // found only with no word character beside it
  bool strips_left = false, strips_right = false;  // takes the spaces beside it along
};

/// Finds the leftmost token, and of those the longest, with a trie.
class AddedTokenMatcher {
 public:
  void add(std::string_view spelling, const AddedToken& token) {
    std::uint32_t node = 0;
    for (const char byte : spelling) {
      std::uint32_t& child = children_.insert(node, static_cast<unsigned char>(byte));
      if (child == 0) {
        child = static_cast<std::uint32_t>(token_at_node_.size());
        token_at_node_.push_back(no_token);
      }
      node = child;
    }
    token_at_node_[node] = static_cast<std::int32_t>(tokens_.size());
    tokens_.push_back(token);
    starts_token_[utf8::byte_at(spelling, 0)] = true;
    has_ordinary_ = has_ordinary_ || !token.special;
  }

  /// Calls on_text(start, end) and on_token(id) for the parts of the text, in order.
  template <std::invocable<std::size_t, std::size_t> OnText, std::invocable<std::int32_t> OnToken>
  void split(std::string_view text, bool allow_special, const OnText& on_text, const OnToken& on_token) const {
    std::size_t done = 0, stripped = 0;  // spaces that are tokens too must not be passed over again by each
    const bool can_match = has_ordinary_ || (allow_special && !tokens_.empty());
    for (Match match; can_match && find(text, match.end, match);) {
      const AddedToken& token = *match.token;
      if ((token.special && !allow_special) || (token.single_word && touches_word(text, match))) continue;
      const std::size_t start = token.strips_left ? spaces_start(text, match.start, done) : match.start;
      if (done < start) on_text(done, start);
      on_token(token.id);
      done = match.end;
      if (token.strips_right) done = stripped = spaces_end(text, std::max(done, stripped));
    }
    if (done < text.size()) on_text(done, text.size());
  }

  /// Whether a token's spelling covers the position `at`, or starts or ends there.
  bool touches(std::string_view text, std::size_t at) const {
    for (Match match; find(text, match.token != nullptr ? match.start + 1 : 0, match) && match.start <= at;) {
      if (match.end >= at) return true;
    }
    return false;
  }

  bool occurs_in(std::string_view text) const {
    Match match;
    return find(text, 0, match);
  }

 private:
  struct Match {
    const AddedToken* token = nullptr;
    std::size_t start = 0, end = 0;
  };

  bool find(std::string_view text, std::size_t from, Match& match) const {
    for (std::size_t start = from; start < text.size(); ++start) {
      if (!starts_token_[utf8::byte_at(text, start)]) continue;
      match.token = nullptr;
      std::uint32_t node = 0;
      for (std::size_t at = start; at < text.size(); ++at) {
        const std::uint32_t* child = children_.find(node, utf8::byte_at(text, at));
        if (child == nullptr) break;
        node = *child;
        if (token_at_node_[node] != no_token) match = {&tokens_[token_at_node_[node]], start, at + 1};
      }
      if (match.token != nullptr) return true;
    }
    return false;
  }

  static bool touches_word(std::string_view text, const Match& match) {
    const CharacterClasses& classes = CharacterClasses::get();
    return (match.start > 0 && classes.is_word(utf8::character_before(text, match.start).code)) ||
           (match.end < text.size() && classes.is_word(utf8::character_at(text, match.end).code));
  }

  static std::size_t spaces_start(std::string_view text, std::size_t at, std::size_t limit) {
    while (at > limit && CharacterClasses::get().is_space(utf8::character_before(text, at).code)) {
      at -= utf8::character_before(text, at).size;
    }
    return at;
  }

  static std::size_t spaces_end(std::string_view text, std::size_t at) {
    while (at < text.size() && CharacterClasses::get().is_space(utf8::character_at(text, at).code)) {
      at += utf8::character_at(text, at).size;
    }
    return at;
  }

  std::vector<AddedToken> tokens_;
  PairMap<std::uint32_t> children_;
  std::vector<std::int32_t> token_at_node_ = {no_token};
  std::array<bool, 256> starts_token_{};
  bool has_ordinary_ = false;
};

}  // namespace quern::detail
