// Cuts a Jinja template into tokens, with transformers' rules for white space (trim_blocks and lstrip_blocks).
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::jinja {

struct Token {
  /// Names, operators and the delimiters of tags are all words.
  enum class Kind : std::uint8_t { text, word, string, number, end };

  Kind kind = Kind::end;
  std::string text = {};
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
    text.resize(text.size() - (text.ends_with("\n\n") ? 2 : 1));  // the template's last line end is dropped
    Lexer lexer(text);
    while (!lexer.rest_.empty()) lexer.read_text_and_tag();
    lexer.tokens_.emplace_back();
    return std::move(lexer.tokens_);
  }

 private:
  using Kind = Token::Kind;

  /// A chain of operators or filters makes a tree as deep as it is long.
  static constexpr std::size_t most_tag_tokens = 2048, longest_name = 256;

  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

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

  void read_text_and_tag() {
    std::size_t size = rest_.find('{');
    while (size < rest_.size() && rest_.substr(size + 1, 1).find_first_of("{%#") != 0) size = rest_.find('{', size + 1);
    std::string_view text = take_count(size);
    const std::string_view opening = take_count(2);
    if (take("-")) {
      text = strip_right(text);
    } else if (!take("+") && (opening == "{%" || opening == "{#")) {
      const std::string_view unindented = strip_right(text, " \t");
      const std::size_t end = static_cast<std::size_t>(text.data() - source_.data()) + unindented.size();
      if (end == 0 || source_[end - 1] == '\n') text = unindented;
    }
    if (!text.empty()) tokens_.push_back({Kind::text, std::string(text)});
    if (opening == "{#") {
      skip_comment();
    } else if (!opening.empty()) {
      read_tag(opening, opening == "{{" ? "}}" : "%}");
    }
  }

  void skip_comment() {
    const std::string_view comment = take_count(rest_.find("#}"));
    require(take("#}"), "a comment never ends");
    if (comment.ends_with('-')) rest_ = strip_left(rest_);
    take("\n");
  }

  void read_tag(std::string_view opening, const std::string& closing) {
    const std::size_t first = tokens_.size();
    tokens_.push_back({Kind::word, std::string(opening)});
    for (int braces = 0;;) {
      rest_ = strip_left(rest_);
      require(!rest_.empty(), "a tag never ends");
      if (braces == 0 && take("-" + closing)) {
        rest_ = strip_left(rest_);
        break;
      }
      if (braces == 0 && take("+" + closing)) break;
      if (braces == 0 && take(closing)) {
        if (closing == "%}") take("\n");
        break;
      }
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' ? -1 : 0;
      require(tokens_.size() - first <= most_tag_tokens, "a tag is too long");
      tokens_.push_back(read_token());
      require(tokens_.back().kind == Kind::string || tokens_.back().text.size() <= longest_name, "a name is too long");
    }
    tokens_.push_back({Kind::word, closing});
  }

  Token read_token() {
    constexpr std::string_view in_names = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    if (rest_[0] == '"' || rest_[0] == '\'') return {Kind::string, read_string()};
    if (const std::size_t digits = rest_.find_first_not_of(in_names.substr(0, 10)); digits > 0) {
      return {Kind::number, std::string(take_count(digits))};
    }
    for (const char* pair : {"==", "!=", "<=", ">=", "//"}) {
      if (take(pair)) return {Kind::word, pair};
    }
    return {Kind::word, std::string(take_count(std::max<std::size_t>(rest_.find_first_not_of(in_names), 1)))};
  }

  std::string read_string() {
    constexpr std::string_view escaped = "nrt\\'\"", plain = "\n\r\t\\'\"";
    std::string text;
    for (const std::string_view quote = take_count(1); !take(quote);) {
      require(rest_.size() >= 2, "a string never ends");
      if (const bool wide = take("\\u"); wide || take("\\x")) {
        const std::string_view digits = take_count(wide ? 4 : 2);
        std::uint32_t code = 0;
        std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
        utf8::append(text, code);
      } else if (const std::size_t index = escaped.find(rest_[1]); rest_[0] == '\\' && index < escaped.size()) {
        text += plain[index];
        take_count(2);
      } else {
        text += take_count(1);
      }
    }
    return text;
  }

  std::string_view source_, rest_;
  std::vector<Token> tokens_;
};

}  // namespace quern::detail::jinja
