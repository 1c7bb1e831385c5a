// Parses a schema's pattern, in ECMA-262's syntax, and refuses by name what a finite automaton cannot enforce.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/dfa.hpp"
#include "quern/infer/grammar/pattern_classes.hpp"
#include "quern/io/utf8.hpp"

namespace quern::detail::grammar {

struct PatternNode {
  enum class Kind : std::uint8_t { character, text_start, text_end, sequence, choice, repeat };

  Kind kind = Kind::sequence;
  CodeSet codes{};
  std::vector<PatternNode> parts{};
  std::uint32_t least = 0, most = 0;  ///< of a repeat
};

struct ParsedPattern {
  PatternNode body;
  std::vector<PatternNode> required_starts, forbidden_starts;  ///< the lookaheads after a leading ^
};

class PatternParser {
 public:
  static ParsedPattern parse(std::string_view pattern, Budget& budget) {
    PatternParser parser(pattern, budget);
    ParsedPattern& parsed = parser.parsed_;
    parsed.body = parser.choice(0);
    require(parser.rest_.empty(), "it has a ) that closes nothing");
    if (parsed.body.parts.size() > 1 && !(parsed.required_starts.empty() && parsed.forbidden_starts.empty()))
      refuse("a lookahead in one of several alternatives");
    return std::move(parsed);
  }

 private:
  using Kind = PatternNode::Kind;

  PatternParser(std::string_view pattern, Budget& budget) : rest_(pattern), budget_(budget) {}

  [[noreturn]] static void refuse(std::string_view what) { fail("it has ", what, ", which is not supported"); }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    require(!rest_.empty(), "it ends inside a class or an escape");
    const utf8::Character character = utf8::character_at(rest_, 0);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  std::string_view take_until(char end) {
    const std::size_t size = rest_.find(end);
    require(size != std::string_view::npos, "it lacks a ", end);
    return std::exchange(rest_, rest_.substr(size + 1)).substr(0, size);
  }

  static std::uint32_t number_in(std::string_view digits, int base) {
    std::uint32_t number = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    require(error == std::errc() && end == digits.data() + digits.size() && number <= CodeSet::last_code,
            "it has a count or a character's code that is malformed or too large");
    return number;
  }

  PatternNode choice(int depth) {
    require(depth < 64, "its groups are nested too deeply");
    PatternNode node{Kind::choice};
    do node.parts.push_back(sequence(depth));
    while (take("|"));
    return node;
  }

  PatternNode group(int depth) {
    PatternNode inside = choice(depth + 1);
    require(take(")"), "it has a ( that is never closed");
    return inside;
  }

  PatternNode sequence(int depth) {
    PatternNode node{Kind::sequence};
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      const bool is_at_start = depth == 0 && node.parts.size() == 1 && node.parts[0].kind == Kind::text_start;
      if (is_at_start && take("(?=")) {
        parsed_.required_starts.push_back(group(depth));
      } else if (is_at_start && take("(?!")) {
        is_forbidden_ = true;
        parsed_.forbidden_starts.push_back(group(depth));
        is_forbidden_ = false;
      } else {
        node.parts.push_back(repeated(atom(depth)));
      }
    }
    return node;
  }

  /// A brace that starts no count is an ordinary character.
  bool is_at_count() const {
    if (!rest_.starts_with('{')) return false;
    const std::size_t end = rest_.find_first_not_of("0123456789,", 1);
    return end != std::string_view::npos && end > 1 && rest_[end] == '}';
  }

  PatternNode repeated(PatternNode part) {
    PatternNode node{.kind = Kind::repeat, .most = none};
    if (take("+")) {
      node.least = 1;
    } else if (take("?")) {
      node.most = 1;
    } else if (is_at_count()) {
      const std::string_view counts = take_until('}').substr(1);
      const std::size_t comma = counts.find(',');
      node.least = number_in(counts.substr(0, comma), 10);
      if (comma != counts.size() - 1) node.most = number_in(counts.substr(comma + 1), 10);
      require(node.least <= node.most, "it has the counts {", counts, "} out of order");
    } else if (!take("*")) {
      return part;
    }
    take("?");  // A lazy repeat matches the same strings.
    node.parts.push_back(std::move(part));
    return node;
  }

  PatternNode atom(int depth) {
    budget_.spend(24);
    if (take("^")) return {Kind::text_start};
    if (take("$")) return text_end();
    if (take(".")) return character(dot_class());
    if (take("[")) return character(bracketed_class());
    if (take("(?=") || take("(?!")) refuse("a lookahead that does not follow a leading ^");
    if (take("(?<=") || take("(?<!")) refuse("a lookbehind");
    if (take("(?<") || take("(?P<")) {
      take_until('>');
      return group(depth);
    }
    if (take("(?:")) return group(depth);
    if (take("(?")) refuse("flags or a special group");
    if (take("(")) return group(depth);
    require(!is_at_count() && !take("*") && !take("+") && !take("?"), "it has a repeat of nothing");
    return character(member());
  }

  /// Python's $ also matches before a last newline.
  PatternNode text_end() const {
    if (!is_forbidden_) return {Kind::text_end};
    const PatternNode newline{.kind = Kind::repeat, .parts = {{Kind::character, CodeSet::of('\n')}}, .most = 1};
    return {.parts = {newline, {Kind::text_end}}};
  }

  PatternNode character(const PatternClass& members) {
    budget_.spend(4 * (members.certain.ranges().size() + members.possible.ranges().size()));
    return {Kind::character, is_forbidden_ ? members.possible : members.certain};
  }

  PatternClass bracketed_class() {
    const bool is_negated = take("^");
    if (rest_.starts_with(']')) refuse("a class that starts with ]");
    PatternClass all;
    while (!take("]")) {
      PatternClass next = member();
      if (!rest_.starts_with("-]") && next.possible.is_single() && take("-")) {
        const CodeSet last = member().possible;
        require(last.is_single() && last.lowest() >= next.possible.lowest(), "it has a malformed range in a class");
        next = PatternClass::exactly(CodeSet::between(next.possible.lowest(), last.lowest()));
      }
      all.add(next);
      budget_.spend(8 + all.certain.ranges().size() + all.possible.ranges().size());
    }
    return is_negated ? all.negated() : all;
  }

  PatternClass member() {
    if (!take("\\")) return PatternClass::exactly(CodeSet::of(take_character()));
    if (const bool is_negated = take("P{"); is_negated || take("p{")) {
      budget_.spend(4000);
      const PatternClass category = PatternClass::exactly(CodeSet::of_category(take_until('}')));
      if (category.certain.ranges().empty()) refuse("a Unicode property that is not a general category such as Lu");
      return is_negated ? category.negated() : category;
    }
    if (std::optional<PatternClass> shorthand = shorthand_class(rest_.empty() ? '\0' : rest_[0])) {
      rest_.remove_prefix(1);
      return std::move(*shorthand);
    }
    return PatternClass::exactly(CodeSet::of(escaped_code()));
  }

  char32_t escaped_code() {
    if (take("u{")) return number_in(take_until('}'), 16);
    const char32_t code = take_character();
    if (code == 'u' || code == 'x') {
      const std::size_t size = code == 'u' ? 4 : 2;
      require(rest_.size() >= size, "it ends inside an escape");
      return number_in(std::exchange(rest_, rest_.substr(size)).substr(0, size), 16);
    }
    if (const std::size_t at = std::u32string_view(U"tnvfr").find(code); at != std::string_view::npos)
      return static_cast<char32_t>('\t' + at);
    if (code >= '1' && code <= '9') refuse("a backreference");
    if (code == '0' || ((code | 0x20) >= 'a' && (code | 0x20) <= 'z')) refuse(message('\\', static_cast<char>(code)));
    return code;
  }

  std::string_view rest_;
  Budget& budget_;
  ParsedPattern parsed_;
  bool is_forbidden_ = false;  // inside a negative lookahead, where the safe reading is the widest
};

}  // namespace quern::detail::grammar
