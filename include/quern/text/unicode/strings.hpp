// Python's string methods, in which chat templates are defined.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "quern/io/utf8.hpp"
#include "quern/text/unicode/unicode.hpp"

namespace quern::detail {

/// With no `characters`, Python's white space, which is Unicode's and the four ASCII separators.
inline bool is_stripped(char32_t code, std::string_view characters) {
  if (characters.empty()) return CharacterClasses::get().is_space(code) || (code >= 0x1C && code <= 0x1F);
  if (code < 0x80) return characters.find(static_cast<char>(code)) != std::string_view::npos;
  std::string spelling;
  utf8::append(spelling, code);
  return !utf8::is_invalid(code) && characters.find(spelling) != std::string_view::npos;
}

inline std::string_view strip_left(std::string_view text, std::string_view characters = {}) {
  while (!text.empty() && is_stripped(utf8::character_at(text, 0).code, characters)) {
    text.remove_prefix(utf8::character_at(text, 0).size);
  }
  return text;
}

inline std::string_view strip_right(std::string_view text, std::string_view characters = {}) {
  while (!text.empty() && is_stripped(utf8::character_before(text, text.size()).code, characters)) {
    text.remove_suffix(utf8::character_before(text, text.size()).size);
  }
  return text;
}

inline std::string_view strip(std::string_view text, std::string_view characters = {}) {
  return strip_left(strip_right(text, characters), characters);
}

/// The separator must not be empty.
inline std::vector<std::string_view> split_at(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (std::size_t at = text.find(separator); at != std::string_view::npos; at = text.find(separator)) {
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.push_back(text);
  return parts;
}

inline std::string ascii_lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter | 0x20 : letter);
  return lower;
}

}  // namespace quern::detail
