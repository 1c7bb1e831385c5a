// Unicode Normalization Form C: decompose, order the marks, compose.
#pragma once

#include <bitset>
#include <map>
#include <string>
#include <string_view>

#include "quern/io/utf8.hpp"
#include "quern/text/bpe/pair_map.hpp"
#include "quern/text/unicode/nfc_tables.hpp"

namespace quern::detail {

struct NfcProperties {
  char32_t first = 0, second = 0;  // the decomposition
  char32_t combining_class = 0;
};

class Nfc {
 public:
  static const Nfc& get() {
    static const Nfc nfc;
    return nfc;
  }

  /// Whether the character is its own normal form and never interacts with what comes before it.
  bool is_settled(char32_t code) const { return code >= unsettled_.size() || !unsettled_[code]; }

  /// Appends the normal form. Only the stretches around unsettled characters are worked on; the rest is copied.
  void append_normalized(std::string_view text, std::string& out) const {
    std::u32string codes;
    std::size_t copied = 0;
    for (std::size_t at = skip(text, 0, true); at < text.size(); at = skip(text, copied, true)) {
      const std::size_t start = at == 0 ? 0 : at - utf8::character_before(text, at).size;
      out += text.substr(copied, start - copied);
      copied = skip(text, at, false);
      codes.clear();
      for (std::size_t i = start; i < copied; i += utf8::character_at(text, i).size) {
        decompose(utf8::character_at(text, i).code, codes);
      }
      order_marks(codes);
      compose(codes);
      for (const char32_t code : codes) utf8::append(out, code);
    }
    out += text.substr(copied);
  }

 private:
  // Hangul syllables are numbered by their leading consonant, vowel and optional trailing consonant.
  static constexpr char32_t syllable_base = 0xAC00, lead_base = 0x1100, vowel_base = 0x1161, trail_base = 0x11A7;
  static constexpr char32_t leads = 19, vowels = 21, trails = 28;

  [[gnu::cold, gnu::noinline]] Nfc() {
    for (const auto& [first, last, value] : ucd::combining_classes) {
      for (char32_t code = first; code <= last; ++code) unsettle(code).combining_class = value;
    }
    for (const auto& [code, replacement] : ucd::singletons) unsettle(code).first = replacement;
    for (const auto& [code, first, second] : ucd::exclusions) {
      unsettle(code).first = first;
      unsettle(code).second = second;
    }
    for (const auto& [code, first, second] : ucd::composites) {
      properties_.insert(code, 0) = {.first = first, .second = second};
      composites_.insert(first, second) = code;
      unsettle(second);
    }
    for (char32_t vowel = 0; vowel < vowels; ++vowel) unsettle(vowel_base + vowel);
    for (char32_t trail = 1; trail < trails; ++trail) unsettle(trail_base + trail);
  }

  NfcProperties& unsettle(char32_t code) {
    unsettled_.set(code);
    return properties_.insert(code, 0);
  }

  NfcProperties properties(char32_t code) const {
    const NfcProperties* found = properties_.find(code, 0);
    return found != nullptr ? *found : NfcProperties{};
  }

  std::size_t skip(std::string_view text, std::size_t at, bool settled) const {
    while (at < text.size()) {
      const auto [code, size] = utf8::character_at(text, at);
      if ((code < 0x80 || is_settled(code)) != settled) break;
      at += size;
    }
    return at;
  }

  /// Hangul syllables are left whole, since composing would only restore them.
  [[gnu::noinline]] void decompose(char32_t code, std::u32string& codes) const {
    const NfcProperties parts = properties(code);
    if (parts.first == 0) codes += code;
    if (parts.first != 0) decompose(parts.first, codes);
    if (parts.second != 0) decompose(parts.second, codes);
  }

  /// Sorts each run of marks by class, keeping the order within a class.
  void order_marks(std::u32string& codes) const {
    std::multimap<char32_t, char32_t> run;
    for (std::size_t at = 0; at <= codes.size(); ++at) {
      if (const char32_t value = at < codes.size() ? properties(codes[at]).combining_class : 0; value != 0) {
        run.emplace(value, codes[at]);
        continue;
      }
      for (std::size_t place = at - run.size(); const auto& [value, mark] : run) codes[place++] = mark;
      run.clear();
    }
  }

  /// Zero if the two do not compose. Differences wrap around, so one comparison tests a range.
  char32_t composite(char32_t first, char32_t second) const {
    if (first - lead_base < leads && second - vowel_base < vowels) {
      return syllable_base + ((first - lead_base) * vowels + second - vowel_base) * trails;
    }
    const char32_t syllable = first - syllable_base;
    if (syllable < leads * vowels * trails && syllable % trails == 0 && second - trail_base - 1 < trails - 1) {
      return first + second - trail_base;
    }
    const char32_t* found = composites_.find(first, second);
    return found != nullptr ? *found : 0;
  }

  void compose(std::u32string& codes) const {
    std::size_t kept = 0, starter = std::u32string::npos;
    char32_t previous_class = 0;
    for (const char32_t code : codes) {
      const char32_t combining_class = properties(code).combining_class;
      const bool reaches = starter != std::u32string::npos && (starter + 1 == kept || previous_class < combining_class);
      if (const char32_t composed = reaches ? composite(codes[starter], code) : 0; composed != 0) {
        codes[starter] = composed;
        continue;
      }
      if (combining_class == 0) starter = kept;
      previous_class = combining_class;
      codes[kept++] = code;
    }
    codes.resize(kept);
  }

  std::bitset<0x30000> unsettled_;
  PairMap<NfcProperties> properties_;
  PairMap<char32_t> composites_;
};

}  // namespace quern::detail
