// The classes of characters that split patterns and added tokens ask about.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <span>
#include <string_view>

#include "quern/text/unicode/unicode_tables.hpp"

namespace quern::detail {

enum class CharacterClass : std::uint8_t { other, letter, number, space };

using CodeRanges = std::span<const char32_t[2]>;

inline bool in_ranges(CodeRanges ranges, char32_t code) {
  const auto range = std::partition_point(ranges.begin(), ranges.end(), [&](const auto& r) { return r[1] < code; });
  return range != ranges.end() && (*range)[0] <= code;
}

inline std::string_view category_of_run(char32_t run) { return {ucd::category_names + std::size_t{2} * (run % 32), 2}; }

/// The general category, such as "Lu".
inline std::string_view category_of(char32_t code) {
  return category_of_run(std::ranges::upper_bound(ucd::category_runs, 32 * code + 31)[-1]);
}

/// Calls visit(first, last, name) for each run of code points of one general category.
template <std::invocable<char32_t, char32_t, std::string_view> Visit>
void for_each_category_run(const Visit& visit) {
  const std::span runs(ucd::category_runs);
  for (std::size_t i = 0; i < runs.size(); ++i)
    visit(runs[i] / 32, i + 1 < runs.size() ? runs[i + 1] / 32 - 1 : 0x10FFFF, category_of_run(runs[i]));
}

/// The classes, spread out into a byte for each code point of the first two planes, which hold nearly all text.
class CharacterClasses {
 public:
  static const CharacterClasses& get() {
    static const CharacterClasses classes;
    return classes;
  }

  CharacterClass of(char32_t code) const {
    if (code < table_.size()) [[likely]] {
      return table_[code];
    }
    return class_of(category_of(code));
  }

  /// Whether the Digits pre-tokenizer takes it for a digit.
  bool is_digit(char32_t code) const {
    return of(code) == CharacterClass::number ||
           (code >= ucd::newer_numbers[0][0] && in_ranges(ucd::newer_numbers, code));
  }

  bool is_space(char32_t code) const { return of(code) == CharacterClass::space; }
  bool is_word(char32_t code) const { return of(code) == CharacterClass::letter || in_ranges(ucd::word_parts, code); }

 private:
  static constexpr char32_t table_size = 0x20000;
  static_assert(std::end(ucd::spaces)[-1][1] < table_size);

  [[gnu::noinline]] CharacterClasses() {
    for_each_category_run(
        [&](char32_t first, char32_t last, std::string_view name) { mark(first, last, class_of(name)); });
    for (const auto& [first, last] : ucd::spaces) mark(first, last, CharacterClass::space);
  }

  static CharacterClass class_of(std::string_view category) {
    return category[0] == 'L'   ? CharacterClass::letter
           : category[0] == 'N' ? CharacterClass::number
                                : CharacterClass::other;
  }

  void mark(char32_t first, char32_t last, CharacterClass value) {
    for (char32_t code = first; code <= last && code < table_size; ++code) table_[code] = value;
  }

  std::array<CharacterClass, table_size> table_{};
};

}  // namespace quern::detail
