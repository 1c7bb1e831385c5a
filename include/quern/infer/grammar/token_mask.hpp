// A set of token ids, as bits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "quern/text/token_id.hpp"

namespace quern::detail::grammar {

class TokenMask {
 public:
  static constexpr float ruled_out = -std::numeric_limits<float>::infinity();

  TokenMask() = default;
  explicit TokenMask(std::size_t ids) : words_((ids + width - 1) / width) {}

  bool is_set_up() const { return !words_.empty(); }
  std::size_t bytes() const { return words_.size() * sizeof(Word); }

  void add(TokenId id) { add_if(id, true); }
  void add_if(TokenId id, bool condition) {
    const auto bit = static_cast<Word>(id);
    words_[bit / width] |= static_cast<Word>(condition) << bit % width;
  }

  TokenMask common_with(TokenMask other) const {
    for (std::size_t word = 0; word < words_.size(); ++word) other.words_[word] &= words_[word];
    return other;
  }

  /// Rules out every other id.
  void apply(std::span<float> logits) const {
    const std::size_t whole = std::min(words_.size(), logits.size() / width);
    for (std::size_t word = 0; word < whole; ++word) {
      if (words_[word] != ~Word{0}) apply_word(words_[word], &logits[word * width]);
    }
    for (std::size_t id = whole * width; id < logits.size(); ++id) {
      if (id / width >= words_.size() || (words_[id / width] >> id % width & 1) == 0) logits[id] = ruled_out;
    }
  }

 private:
  using Word = std::uint32_t;
  static constexpr Word width = 32;

  static void apply_word(Word word, float* logits) {
    // With a table in place of a shift, and no branch, even SSE2 does this as vectors.
    static constexpr auto bits = [] {
      std::array<Word, width> table{};
      for (Word bit = 0; bit < width; ++bit) table[bit] = Word{1} << bit;
      return table;
    }();
    if (word == 0) return void(std::fill_n(logits, width, ruled_out));
    for (Word bit = 0; bit < width; ++bit) {
      const Word kept = (word & bits[bit]) != 0 ? ~Word{0} : 0;
      logits[bit] =
          std::bit_cast<float>((std::bit_cast<Word>(logits[bit]) & kept) | (std::bit_cast<Word>(ruled_out) & ~kept));
    }
  }

  std::vector<Word> words_;
};

}  // namespace quern::detail::grammar
