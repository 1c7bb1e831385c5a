// Text and JSON as people save them.
#include "quern/io/text_file.hpp"

#include "io/refusal.hpp"
#include "quern/io/json.hpp"
#include "support/temp_dir.hpp"

namespace quern::test::text_file {

using std::string_literals::operator""s;

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : u"\uFEFF" + std::u16string(text)) {
    for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(unit >> shift);
  }
  return bytes;
}

TEST_CASE("marks, UTF-16 and CRLF give the clean text, wherever a piece ends", "[io]") {
  const TempDir dir;
  for (std::size_t padding = 65'520; padding < 65'540; ++padding) {
    const std::string start(padding, 'x'), clean = start + "\né€😀\n\na\rb\r";
    const std::u16string wide = std::u16string(padding, u'x') + u"\r\né€😀\r\n\r\na\rb\r";
    for (const std::string& saved :
         {clean, "\xEF\xBB\xBF" + start + "\r\né€😀\r\n\r\na\rb\r", utf16(wide, false), utf16(wide, true)}) {
      const auto path = dir.write("f.txt", saved);
      CHECK((read_text(path) == clean));
      CHECK((read_text(path, {.keep_bytes = true}) == saved));
    }
    CHECK((read_text(dir.write("f.txt", start + "\r")) == start + "\r"));
  }
  CHECK(read_text(dir.write("f.txt", "")).empty());
  CHECK(read_text(dir.write("f.txt", "\xEF\xBB\xBF")).empty());
}

TEST_CASE("every character is read from UTF-16, in both byte orders", "[io]") {
  std::u16string wide = u"\uFEFF";  // a second mark, which is dropped too
  std::string expected;
  for (char32_t code = 1; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
    detail::utf8::append(expected, code);
    if (code >= 0x10000) wide += static_cast<char16_t>(0xD800 + ((code - 0x10000) >> 10));
    wide += static_cast<char16_t>(code < 0x10000 ? code : 0xDC00 + (code & 0x3FF));
  }
  const TempDir dir;
  for (const bool big_endian : {false, true}) CHECK((read_text(dir.write("f", utf16(wide, big_endian))) == expected));
}

TEST_CASE("a lone surrogate is named with its file and line, wherever a piece ends", "[io]") {
  const TempDir dir;
  for (std::size_t lines = 32'764; lines < 32'770; ++lines) {
    for (const char16_t lone : {char16_t{0xD800}, char16_t{0xDC00}, char16_t{0xDFFF}}) {
      for (const char16_t* after : {u"", u"z", u"\U0001F600\n"}) {
        const auto path = dir.write("wide.txt", utf16(std::u16string(lines, u'\n') + lone + after, lines % 2 == 0));
        check_refused([&] { read_text(path); }, {detail::message("wide.txt, line ", lines + 1, ": invalid UTF-16")});
      }
    }
  }
}

TEST_CASE("invalid text is named with its line", "[io]") {
  const TempDir dir;
  std::string lines;
  for (int line = 0; line < 30'000; ++line) lines += "ok\r\n";
  for (const char* bad :
       {"caf\xE9 au lait", "\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\x80", "\xE2\x82"}) {
    const auto path = dir.write("bad.txt", lines + bad);
    check_refused([&] { read_text(path); }, {"bad.txt, line 30001", "invalid UTF-8", "`keep_bytes`"});
    CHECK((read_text(path, {.keep_bytes = true}) == lines + bad));
  }
  const std::string wide = utf16(u"a\nb", false);
  check_refused([&] { read_text(dir.write("f", wide + "\x00\xD8z\0z\0"s)); }, {"line 2", "invalid UTF-16"});
  check_refused([&] { read_text(dir.write("f", wide + "z")); }, {"line 2", "invalid UTF-16"});
  check_refused([&] { read_text(dir.write("f", wide.substr(2))); }, {"line 1", "UTF-16 without"});
  check_refused([&] { read_text(dir.write("f", "\xFF\xFE\0\0a\0\0\0"s)); }, {"UTF-32"});
}

TEST_CASE("a compressed or Parquet file is named as such", "[io]") {
  const TempDir dir;
  for (const auto& kind : {std::pair("\x1F\x8B\x08\0"s, "gzip"),
                           {"\x28\xB5\x2F\xFD"s, "zstd"},
                           {"BZh91AY&SY"s, "bzip2"},
                           {"\xFD\x37zXZ\0"s, "xz"},
                           {"PK\3\4"s, "zip"},
                           {"PAR1\x15\0"s, "Parquet"},
                           {"PAR1\0\1\2"s, "Parquet"}}) {
    for (const bool keep_bytes : {false, true}) {
      check_refused([&] { read_text(dir.write("f.txt", kind.first), {.keep_bytes = keep_bytes}); },
                    {"f.txt", kind.second});
    }
  }
  CHECK(read_text(dir.write("f.txt", "PAR1 is a protein\n")) == "PAR1 is a protein\n");
}

TEST_CASE("a fault in JSON is named with its line and column", "[io]") {
  const TempDir dir;
  CHECK(detail::parse_json("\xEF\xBB\xBF{\"a\": 1}", "f")["a"] == 1);
  CHECK(detail::read_json(dir.write("f.json", utf16(u"{\"a\": \"é\"}", false)))["a"] == "é");
  check_refused([&] { detail::read_json(dir.write("f.json", "{\n  \"a\": ?\n}")); }, {"f.json, line 2, column 8"});
  check_refused([] { detail::parse_json("", "f"); }, {"f, line 1, column 1"});
  check_refused([] { detail::parse_json("{}\0junk"s, "f"); }, {"column 3", "zero byte"});
  check_refused([] { detail::parse_json("[1,\n 1e999]", "f"); }, {"line 2, column 2", "overflow"});
  check_refused([] { detail::parse_json(std::string(1'000'000, '['), "f"); }, {"column 129", "nested"});
  CHECK(detail::parse_json("\"\\\"" + std::string(500, '[') + "\"", "f").is_string());
}

}  // namespace quern::test::text_file
