// Cuts a Jinja template into tokens, with transformers' rules for white space (trim_blocks and lstrip_blocks).
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::jinja {

struct Token {
  /// The delimiters of tags are symbols too.
  enum class Kind : std::uint8_t { text, name, symbol, string, number, end };

  Kind kind = Kind::end;
  std::string text = {};
  int line = 0;
};

/// A Jinja expression for this text.
inline std::string literal(std::string_view text) {
  constexpr std::string_view plain = "\n\r\\'", escaped = "nr\\'";
  std::string source = "'";
  for (const char letter : text) {
    const std::size_t index = plain.find(letter);
    source += index == std::string_view::npos ? std::string{letter} : std::string{'\\', escaped[index]};
  }
  return source + "'";
}

class Lexer {
 public:
  static std::vector<Token> tokens_of(std::string_view source) {
    std::string text;
    for (const std::string_view line : split_at(source, "\r\n")) text.append(line).append("\n");
    std::ranges::replace(text, '\r', '\n');
    std::string_view lines = text;
    lines.remove_suffix(lines.ends_with("\n\n") ? 2 : 1);  // the template's last line end is dropped
    Lexer lexer(lines);
    while (!lexer.rest_.empty()) lexer.read_text_and_tag();
    lexer.add(Kind::end, "");
    return std::move(lexer.tokens_);
  }

 private:
  using Kind = Token::Kind;

  static constexpr std::size_t nowhere = std::string_view::npos, longest_name = 256;
  static constexpr std::string_view digits = "0123456789",
                                    in_names = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

  explicit Lexer(std::string_view source) : source_(source), rest_(source), counted_(source.data()) {}

  int line() {
    const char* now = std::to_address(rest_.begin());
    return line_ += static_cast<int>(std::count(std::exchange(counted_, now), now, '\n'));
  }
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line()}); }
  void check(bool condition, const char* fault) {
    if (!condition) fail("line ", tokens_.empty() ? 1 : tokens_.back().line, ": ", fault);
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  std::string_view take_count(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  /// The text before a tag that has just been opened, without the white space that the tag takes.
  void add_text_before_tag(std::string_view text, bool is_block) {
    if (take("-")) {
      text = strip_right(text);
    } else if (!take("+") && is_block) {
      const std::size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || text.data() == source_.data() || text.data()[-1] == '\n';
      if (starts_line && strip_left(text.substr(line_start)).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Kind::text, text);
  }

  bool take_closing(std::string_view closing, bool trims_line_end) {
    const bool has_sign = (rest_.starts_with('-') || rest_.starts_with('+')) && rest_.substr(1).starts_with(closing);
    const std::string_view sign = take_count(has_sign ? 1 : 0);
    if (!take(closing)) return false;
    if (sign == "-") rest_ = strip_left(rest_);
    if (sign.empty() && trims_line_end) take("\n");
    return true;
  }

  /// Takes the rest of a tag that holds only this name.
  bool take_lone_name(std::string_view name, bool trims_line_end) {
    const std::string_view start = std::exchange(rest_, strip_left(rest_));
    if (take(name)) {
      rest_ = strip_left(rest_);
      if (!rest_.empty() && take_closing("%}", trims_line_end)) return true;
    }
    rest_ = start;
    return false;
  }

  void read_text_and_tag() {
    std::size_t size = rest_.find('{');
    while (size < rest_.size() && rest_.substr(size + 1, 1).find_first_of("{%#") != 0) size = rest_.find('{', size + 1);
    const std::string_view text = take_count(size), opening = take_count(2);
    add_text_before_tag(text, opening == "{%" || opening == "{#");
    if (opening == "{#") {
      const std::size_t end = rest_.find("#}");
      check(end != nowhere, "a comment never ends");
      take_count(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      take_closing("#}", true);
    } else if (opening == "{%" && take_lone_name("raw", false)) {
      read_raw();
    } else if (!opening.empty()) {
      read_tag(opening, opening == "{{" ? "}}" : "%}");
    }
  }

  void read_raw() {
    const std::string_view all = rest_;
    for (std::size_t at = all.find("{%"); at != nowhere; at = all.find("{%", at + 1)) {
      rest_ = all.substr(at + 2);
      if (!take("-")) take("+");
      if (!take_lone_name("endraw", true)) continue;
      const std::string_view after = std::exchange(rest_, all.substr(at + 2));
      add_text_before_tag(all.substr(0, at), true);
      rest_ = after;
      return;
    }
    check(false, "a raw block never ends");
  }

  void read_tag(std::string_view opening, std::string_view closing) {
    add(Kind::symbol, opening);
    for (int braces = 0;;) {
      rest_ = strip_left(rest_);
      check(!rest_.empty(), "a tag never ends");
      if (braces == 0 && take_closing(closing, closing == "%}")) break;
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' ? -1 : 0;
      read_token();
      check(tokens_.back().kind == Kind::string || tokens_.back().text.size() <= longest_name, "a name is too long");
    }
    add(Kind::symbol, closing);
  }

  void read_token() {
    if (rest_[0] == '"' || rest_[0] == '\'') return add(Kind::string, read_string());
    if (digits.find(rest_[0]) != nowhere) return add(Kind::number, take_count(number_size()));
    if (in_names.find(rest_[0]) != nowhere) return add(Kind::name, take_count(rest_.find_first_not_of(in_names)));
    for (const char* pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (take(pair)) return add(Kind::symbol, pair);
    }
    add(Kind::symbol, take_count(utf8::character_at(rest_, 0).size));
  }

  std::size_t number_size() const {
    std::size_t size = 0;
    const auto take_digits_after = [&](std::string_view mark) {
      if (!rest_.substr(size).starts_with(mark)) return;
      const std::size_t end = std::min(rest_.find_first_not_of(digits, size + mark.size()), rest_.size());
      if (end > size + mark.size()) size = end;
    };
    take_digits_after("");
    if (rest_.data()[-1] == '.') return size;  // an index, as in a.0.1
    for (const char* mark : {".", "e", "e-", "e+"}) take_digits_after(mark);
    return size;
  }

  std::string read_string() {
    constexpr std::string_view escaped = "nrtabfv\\'\"", plain = "\n\r\t\a\b\f\v\\'\"";
    std::string text;
    const auto add_code = [&](std::size_t count, int base) {
      const std::string_view spelling = take_count(count);
      const char* end = spelling.data() + spelling.size();
      std::uint32_t code = 0;
      const bool is_whole = std::from_chars(spelling.data(), spelling.data() + spelling.size(), code, base).ptr == end;
      check(is_whole && code <= 0x10FFFF && (code & ~0x7FFU) != 0xD800, "a string has an invalid escape");
      utf8::append(text, code);
    };
    for (const std::string_view quote = take_count(1); !take(quote);) {
      check(rest_.size() >= 2, "a string never ends");
      if (!take("\\")) {
        text += take_count(1);
      } else if (const std::size_t index = escaped.find(rest_[0]); index != nowhere) {
        text += plain[index];
        take_count(1);
      } else if (const std::size_t width = std::string_view("xuU").find(rest_[0]); width != nowhere) {
        take_count(1);
        add_code(std::size_t{2} << width, 16);
      } else if (const std::size_t octal = rest_.find_first_not_of("01234567"); octal > 0) {
        add_code(std::min<std::size_t>(octal, 3), 8);
      } else if (!take("\n")) {
        text += '\\';
      }
    }
    return text;
  }

  std::string_view source_, rest_;
  const char* counted_;  // how far the lines have been counted
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace quern::detail::jinja
