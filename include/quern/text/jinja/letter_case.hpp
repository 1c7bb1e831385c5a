// Python's upper, lower, capitalize and title.
#pragma once

#include <locale.h>
#include <wctype.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "quern/io/utf8.hpp"
#include "quern/text/jinja/text.hpp"
#include "quern/text/unicode/unicode.hpp"

#ifdef __APPLE__
#include <xlocale.h>
#endif

namespace quern::detail::jinja {

/// Which letters are capitals. The filter `title` starts a word at other places than the method does.
enum class Capitals : std::uint8_t { none, all, first, after_uncased, after_space };

inline bool is_cased(char32_t code) {
  const std::string_view category = category_of(code);
  return category == "Lu" || category == "Ll" || category == "Lt";
}

/// The C library maps one letter to one, so a capital that takes several, as that of ß does, is refused.
inline char32_t in_case(char32_t code, bool capital) {
  if (code < 0x80) return (code | 0x20) >= 'a' && (code | 0x20) <= 'z' ? (capital ? code & ~0x20U : code | 0x20) : code;
  if (!is_cased(code)) return code;
  static const locale_t unicode = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  require(unicode != nullptr, "it changes the case of a letter outside ASCII, which needs the locale C.UTF-8");
  const auto changed = static_cast<char32_t>(capital ? ::towupper_l(code, unicode) : ::towlower_l(code, unicode));
  require(!capital || category_of(changed) != "Ll", "it takes the capital of a letter that has no single one");
  return changed;
}

inline Text with_capitals(Arena& arena, const Text& text, Capitals capitals) {
  using enum Capitals;
  arena.spend(text.size / 2);
  TextBuilder out(arena);
  char32_t before = 0;
  text.for_each_run([&](std::string_view bytes, Source source) {
    std::string changed;
    for (std::size_t at = 0; at < bytes.size();) {
      const auto [code, size] = utf8::character_at(bytes, at);
      at += size;
      const bool follows_space = CharacterClasses::get().is_space(before) ||
                                 std::u32string_view(U"-({[<").find(before) != std::u32string_view::npos;
      const bool capital = capitals == all || (capitals != none && before == 0) ||
                           (capitals == after_uncased && !is_cased(before)) ||
                           (capitals == after_space && follows_space);
      const bool is_final_sigma = !capital && code == U'Σ' && is_cased(before) &&
                                  (at == bytes.size() || !is_cased(utf8::character_at(bytes, at).code));
      utf8::append(changed, is_final_sigma ? U'ς' : in_case(code, capital));
      if (!capital && code == U'İ') utf8::append(changed, 0x307);  // It keeps its dot.
      before = code;
    }
    out.add(changed, source);
  });
  return out.text();
}

}  // namespace quern::detail::jinja
