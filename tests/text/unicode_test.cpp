// UTF-8, normalization and the split patterns.
#include <vector>

#include "quern/text/tokenizer/split_patterns.hpp"
#include "quern/text/unicode/nfc.hpp"
#include "support/catch.hpp"

namespace quern::test::unicode {

namespace utf8 = detail::utf8;

TEST_CASE("every code point is written and read back", "[text]") {
  int wrong = 0;
  for (char32_t code = 0; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
    std::string text;
    utf8::append(text, code);
    wrong += utf8::character_at(text, 0).code != code || utf8::character_before(text, text.size()).size != text.size();
    wrong += !utf8::is_valid(text);
  }
  CHECK(wrong == 0);
  for (const char* broken : {"\x80", "\xC0\x80", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80",
                             "\xF8\x90\x80\x80", "\xE2\x82", "\xE2(\xAC"}) {
    CHECK(utf8::is_invalid(utf8::character_at(broken, 0).code));
    for (std::size_t ascii = 0; ascii < 18; ++ascii) {
      CHECK(utf8::well_formed_prefix("é" + std::string(ascii, 'a') + broken + "and more text") == 2 + ascii);
    }
  }
}

TEST_CASE("NFC composes, orders marks, and keeps invalid bytes", "[text]") {
  const std::pair<const char*, const char*> cases[] = {{"cafe\u0301!", "caf\u00E9!"},
                                                       {"\u1E0B\u0323", "\u1E0D\u0307"},
                                                       {"\u212B", "\u00C5"},
                                                       {"\u0958", "\u0915\u093C"},
                                                       {"\u1112\u1161\u11AB", "\uD55C"},
                                                       {"a\u0305\u0301", "a\u0305\u0301"},
                                                       {"\u0301e\xFF\u0301", "\u0301e\xFF\u0301"}};
  for (const auto& [text, expected] : cases) {
    std::string normal;
    detail::Nfc::get().append_normalized(text, normal);
    CHECK(normal == expected);
  }
}

std::string words(detail::SplitPattern pattern, std::string_view text) {
  std::string joined;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end) {
    end = detail::WordScanner(pattern, text).word_end(start);
    joined.append(text, start, end - start) += '|';
  }
  return joined;
}

TEST_CASE("each pattern finds its own words", "[text]") {
  using enum detail::SplitPattern;
  const std::string_view text = "I'LL don't  (naïvely) 12345.\n\n x ";
  CHECK(words(gpt2, text) == "I|'|LL| don|'t| | (|naïvely|)| 12345|.|\n\n| x| |");
  CHECK(words(llama3, text) == "I|'LL| don|'t| | (|naïvely|)| |123|45|.\n\n| x| |");
  CHECK(words(qwen, text) == "I|'LL| don|'t| | (|naïvely|)| |1|2|3|4|5|.\n\n| x| |");
}

}  // namespace quern::test::unicode
