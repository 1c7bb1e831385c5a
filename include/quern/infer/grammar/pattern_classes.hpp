// The classes of characters in a pattern. JavaScript reads \d, \w, \s and the dot differently from Python and Rust, and
// a generated string must pass whichever of them checks it.
#pragma once

#include <initializer_list>
#include <optional>

#include "quern/text/unicode/code_set.hpp"

namespace quern::detail::grammar {

struct PatternClass {
  CodeSet certain{};   ///< members in every dialect
  CodeSet possible{};  ///< members in some dialect

  static PatternClass exactly(const CodeSet& codes) { return {codes, codes}; }

  PatternClass negated() const { return {possible.complement(), certain.complement()}; }

  void add(const PatternClass& other) {
    certain.add(other.certain);
    possible.add(other.possible);
  }
};

inline CodeSet codes_in(std::initializer_list<CodeSet::Range> ranges) {
  CodeSet codes;
  for (const auto& [first, last] : ranges) codes.add(CodeSet::between(first, last));
  return codes;
}

inline PatternClass dot_class() {
  return PatternClass{CodeSet::of('\n'), codes_in({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})}.negated();
}

inline PatternClass word_class() {
  PatternClass word = PatternClass::exactly(codes_in({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}));
  for (const char* category : {"L", "M", "N", "Pc"}) word.possible.add(CodeSet::of_category(category));
  return word;
}

inline PatternClass space_class() {
  CodeSet codes = codes_in({{'\t', '\r'}, {0x2000, 0x200A}, {0x2028, 0x2029}});
  for (const char32_t code : {0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000}) codes.add(CodeSet::of(code));
  PatternClass space = PatternClass::exactly(codes);
  space.possible.add(codes_in({{0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}}));
  return space;
}

/// The class that a backslash and this letter stand for, if any.
inline std::optional<PatternClass> shorthand_class(char letter) {
  static const PatternClass digit{CodeSet::between('0', '9'), CodeSet::of_category("Nd")};
  static const PatternClass word = word_class(), space = space_class();
  switch (letter) {
    case 'd': return digit;
    case 'D': return digit.negated();
    case 'w': return word;
    case 'W': return word.negated();
    case 's': return space;
    case 'S': return space.negated();
    default: return std::nullopt;
  }
}

}  // namespace quern::detail::grammar
