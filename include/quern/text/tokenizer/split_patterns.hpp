// The three commonest expressions that cut text into words, as scanners written for speed. Any other runs as a
// SplitAutomaton.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "quern/io/utf8.hpp"
#include "quern/text/unicode/unicode.hpp"

namespace quern::detail {

static_assert(std::endian::native == std::endian::little, "the tokenizer reads eight bytes of text as one number");

enum class SplitPattern : std::uint8_t { gpt2, llama3, qwen };

/// How tokenizer.json spells each SplitPattern.
inline constexpr std::array<std::string_view, 3> split_expressions = {
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"};

constexpr bool is_line_break(char32_t code) { return code == '\n' || code == '\r'; }

/// Finds where the word that starts at a position ends. Every pattern matches at every position.
class WordScanner {
 public:
  WordScanner(SplitPattern pattern, std::string_view text) : pattern_(pattern), text_(text) {}

  [[gnu::always_inline]] std::size_t word_end(std::size_t start) const {
    // Most words are ASCII letters after at most one space, which every pattern treats alike.
    const std::size_t body = start + (text_[start] == ' ' ? 1 : 0);
    if (const std::size_t letters = ascii_letters(body); letters > 0) {
      const std::size_t end = body + letters;
      return letters < 8 && utf8::byte_at(text_, end) < 0x80 ? end : letters_end(end);
    }
    return pattern_ == SplitPattern::gpt2 ? gpt2_end(start) : llama3_end(start);
  }

 private:
  using enum CharacterClass;

  struct Step {
    CharacterClass kind;
    std::size_t next;
  };

  [[gnu::always_inline]] Step step(std::size_t at) const {
    if (const unsigned char byte = utf8::byte_at(text_, at); byte < 0x80) return {classes_.of(byte), at + 1};
    const auto [code, size] = utf8::character_at(text_, at);
    return {classes_.of(code), at + size};
  }

  /// How many of the next eight bytes are ASCII letters, counted without a branch; zero if fewer than eight are left.
  std::size_t ascii_letters(std::size_t at) const {
    if (at + 8 > text_.size()) return 0;
    constexpr std::uint64_t each = 0x0101010101010101U;
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, text_.data() + at, 8);
    const std::uint64_t lower = (bytes | 0x20 * each) & 0x7F * each;
    const std::uint64_t letters = (lower + (0x80 - 'a') * each) & ~(lower + (0x7F - 'z') * each) & ~bytes;
    return static_cast<std::size_t>(std::countr_zero(~letters & 0x80 * each)) / 8;
  }

  std::size_t run_end(std::size_t at, CharacterClass kind) const {
    while (at < text_.size()) {
      const Step ahead = step(at);
      if (ahead.kind != kind) break;
      at = ahead.next;
    }
    return at;
  }

  std::size_t letters_end(std::size_t at) const { return run_end(at + ascii_letters(at), letter); }

  /// The length of the 's, 't, 're, 've, 'm, 'll or 'd at `start`, or zero.
  std::size_t contraction_size(std::size_t start, bool any_case) const {
    if (text_[start] != '\'') return 0;
    const auto ahead = [&](std::size_t offset) {
      return start + offset < text_.size() ? text_[start + offset] | (any_case ? 0x20 : 0) : 0;
    };
    const int first = ahead(1), second = ahead(2);
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return 2;
    if (((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l')) return 3;
    return any_case && text_.substr(start + 1, 2) == "\xC5\xBF" ? 3 : 0;  // the long s folds to s
  }

  /// \s+(?!\S)|\s+ for the spaces from `start` to `end`: the last one is left to the word that follows.
  std::size_t spaces_end(std::size_t start, std::size_t end) const {
    if (end == text_.size() || end == start + 1) return end;
    const std::size_t last = end - utf8::character_before(text_, end).size;
    return last > start ? last : end;
  }

  std::size_t gpt2_end(std::size_t start) const {
    if (const std::size_t size = contraction_size(start, false); size > 0) return start + size;
    const Step first = step(text_[start] == ' ' && start + 1 < text_.size() ? start + 1 : start);
    const std::size_t end = run_end(first.next, first.kind);
    return first.kind == space ? spaces_end(start, end) : end;
  }

  /// Also Qwen's pattern, which differs only in taking digits one by one.
  std::size_t llama3_end(std::size_t start) const {
    if (const std::size_t size = contraction_size(start, true); size > 0) return start + size;
    const Step first = step(start);
    std::size_t end = first.next;
    if (first.kind == letter) return letters_end(end);
    if (first.kind == number) {
      for (int more = pattern_ == SplitPattern::qwen ? 0 : 2; more > 0; --more) {
        if (end < text_.size() && step(end).kind == number) end = step(end).next;
      }
      return end;
    }
    if (end == text_.size()) return end;
    const Step second = step(end);
    if (second.kind == letter && !is_line_break(utf8::byte_at(text_, start))) return letters_end(second.next);
    if (first.kind == other || (text_[start] == ' ' && second.kind == other)) {
      end = run_end(end, other);
      while (end < text_.size() && is_line_break(utf8::byte_at(text_, end))) ++end;
      return end;
    }
    end = run_end(end, space);
    for (std::size_t after = end; after > start; --after) {
      if (is_line_break(utf8::byte_at(text_, after - 1))) return after;
    }
    return spaces_end(start, end);
  }

  const CharacterClasses& classes_ = CharacterClasses::get();
  SplitPattern pattern_;
  std::string_view text_;
};

/// Whether every pattern ends a word between these two characters, whatever surrounds them, and finds the same words
/// before them if the text stops there.
inline bool always_ends_word(char32_t before, char32_t after) {
  using enum CharacterClass;
  const CharacterClass left = CharacterClasses::get().of(before), right = CharacterClasses::get().of(after);
  if (left == space || left == right) return false;
  return left != other || (right != letter && !is_line_break(after));
}

}  // namespace quern::detail
