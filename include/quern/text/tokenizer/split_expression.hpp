// Parses a tokenizer's regular expression, in Oniguruma's syntax, and refuses by name what a finite automaton with one
// character of lookahead cannot run.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/io/utf8.hpp"
#include "quern/text/unicode/code_set.hpp"

namespace quern::detail {

struct ExpressionNode {
  enum class Kind : std::uint8_t { character, lookahead, sequence, choice, repeat };
  static constexpr int unbounded = -1;

  Kind kind = Kind::sequence;
  CodeSet codes{};             ///< for a character, or the next one that a lookahead allows
  bool passes_at_end = false;  ///< for a lookahead
  std::vector<ExpressionNode> parts{};
  int least = 0, most = 0;  ///< for a repeat
  bool is_lazy = false;

  bool can_be_empty() const {
    const auto is_empty = [](const ExpressionNode& part) { return part.can_be_empty(); };
    if (kind == Kind::character) return false;
    if (kind == Kind::choice) return std::ranges::any_of(parts, is_empty);
    return (kind == Kind::repeat && least == 0) || std::ranges::all_of(parts, is_empty);
  }
};

class ExpressionParser {
 public:
  static ExpressionNode parse(std::string_view expression) {
    constexpr std::size_t longest = 4096;
    require(expression.size() <= longest, "it is longer than ", longest, " bytes");
    ExpressionParser parser(expression);
    ExpressionNode root = parser.choice(0);
    if (!parser.rest_.empty()) parser.refuse("an unopened bracket");
    require(!root.can_be_empty(), "it can match no text at all");
    return root;
  }

 private:
  using Node = ExpressionNode;
  using Kind = Node::Kind;

  explicit ExpressionParser(std::string_view expression) : size_(expression.size()), rest_(expression) {}

  [[noreturn]] void refuse(std::string_view what) const { fail("it has ", what, " at byte ", size_ - rest_.size()); }

  bool skip(std::string_view start) {
    const bool found = rest_.starts_with(start);
    if (found) rest_.remove_prefix(start.size());
    return found;
  }

  char32_t next() {
    if (rest_.empty()) refuse("an early end");
    const auto [code, size] = utf8::character_at(rest_, 0);
    rest_.remove_prefix(size);
    return code;
  }

  std::string_view until(char closing) {
    const std::size_t end = rest_.find(closing);
    if (end == std::string_view::npos) refuse("an unclosed brace");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  int number(std::string_view digits, int base, int most) const {
    int value = -1;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value, base).ptr;
    if (end != digits.data() + digits.size() || value < 0 || value > most) refuse("a bad number");
    return value;
  }

  Node choice(int depth) {
    if (depth > 16) refuse("groups nested too deeply");
    Node node{Kind::choice};
    do {
      Node& sequence = node.parts.emplace_back();
      previous_letter_ = 0;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') sequence.parts.push_back(repeated(atom(depth)));
    } while (skip("|"));
    return node;
  }

  static Node not_before(const CodeSet& codes) { return {Kind::lookahead, codes.complement(), true}; }

  Node repeated(Node part) {
    Node node{Kind::repeat};
    const bool is_counted = skip("{");
    if (is_counted) {
      constexpr int most_copies = 1000;
      const std::string_view range = until('}'), low = range.substr(0, range.find(','));
      const std::string_view high = range.substr(std::min(low.size() + 1, range.size()));
      node.least = low.empty() && !high.empty() ? 0 : number(low, 10, most_copies);
      node.most = low == range ? node.least : high.empty() ? Node::unbounded : number(high, 10, most_copies);
      if (node.most != Node::unbounded && node.most < node.least) refuse("a range that runs backwards");
    } else if (skip("?")) {
      node.most = 1;
    } else if (rest_.starts_with('*') || rest_.starts_with('+')) {
      node.least = next() == '+' ? 1 : 0;
      node.most = Node::unbounded;
    } else {
      return part;
    }
    if (part.can_be_empty()) refuse("a repeat of what may be empty");
    node.is_lazy = node.least != node.most && skip("?");
    node.parts.push_back(part);
    if (is_counted || node.is_lazy || !skip("+")) return node;
    // A possessive repeat gives nothing back, so it stops early only where its character does not follow.
    if (part.kind != Kind::character) refuse("a possessive group");
    if (node.most == 1) return {.kind = Kind::choice, .parts = {part, not_before(part.codes)}};
    return {.parts = {node, not_before(part.codes)}};
  }

  Node atom(int depth) {
    if (skip("(")) return group(depth + 1);
    if (skip("$")) return {Kind::lookahead, CodeSet::of('\n'), true};
    if (skip(".")) return {Kind::character, CodeSet::of('\n').complement()};
    if (std::string_view("^*+?{").find(rest_[0]) != std::string_view::npos) refuse(rest_.substr(0, 1));
    if (skip("[")) return {Kind::character, bracketed()};
    const char32_t letter = static_cast<char32_t>(rest_[0]) | 0x20, before = std::exchange(previous_letter_, letter);
    const bool makes_ligature = (before == 's' && (letter == 's' || letter == 't')) ||
                                (before == 'f' && (letter == 'f' || letter == 'i' || letter == 'l'));
    if (ignores_case_ && makes_ligature) refuse("letters that one character can stand for, where case is ignored");
    return {Kind::character, with_other_case(member())};
  }

  Node group(int depth) {
    const bool is_negative = skip("?!"), is_lookahead = is_negative || skip("?=");
    const bool ignored_case = ignores_case_;
    if (!is_lookahead && skip("?i:")) ignores_case_ = true;
    if (!is_lookahead && !skip("?:") && rest_.starts_with('?')) refuse(message('(', rest_.substr(0, 3)));
    Node node = choice(depth);
    if (!skip(")")) refuse("an unclosed bracket");
    ignores_case_ = ignored_case;
    if (!is_lookahead) return node;
    CodeSet codes;
    for (const Node& sequence : node.parts) {
      if (sequence.parts.size() != 1 || sequence.parts[0].kind != Kind::character)
        refuse("a lookahead of other than one character");
      codes.add(sequence.parts[0].codes);
    }
    return is_negative ? not_before(codes) : Node{Kind::lookahead, codes};
  }

  CodeSet bracketed() {
    const bool is_negated = skip("^");
    CodeSet codes;
    do {
      if (rest_.starts_with('[') || rest_.starts_with("&&")) refuse("a class within a class");
      CodeSet first = member();
      if (first.is_single() && !rest_.starts_with("-]") && skip("-")) {
        const CodeSet last = member();
        if (!last.is_single() || last.lowest() < first.lowest()) refuse("a bad range");
        first = CodeSet::between(first.lowest(), last.lowest());
      }
      codes.add(first);
    } while (!skip("]"));
    codes = with_other_case(codes);
    return is_negated ? codes.complement() : codes;
  }

  /// One character, or an escape for a class of them.
  CodeSet member() {
    if (!skip("\\")) return CodeSet::of(next());
    const char32_t letter = next();
    for (const auto& [name, code] : {std::pair(U'n', U'\n'), {'r', '\r'}, {'t', '\t'}, {'f', '\f'}, {'v', '\v'}}) {
      if (letter == name) return CodeSet::of(code);
    }
    if (letter == 'x' && skip("{")) return CodeSet::of(number(until('}'), 16, CodeSet::last_code));
    if (letter == 'x' || letter == 'u') {
      const std::size_t digits = letter == 'x' ? 2 : 4;
      if (rest_.size() < digits) refuse("an early end");
      return CodeSet::of(
          number(std::exchange(rest_, rest_.substr(digits)).substr(0, digits), 16, letter == 'x' ? 0x7F : 0xFFFF));
    }
    const char32_t lower = letter | 0x20;
    if (lower < 'a' || lower > 'z') {
      if (letter >= '0' && letter <= '9') refuse("a reference to a group");
      return CodeSet::of(letter);
    }
    CodeSet codes;
    if (lower == 's') codes = CodeSet::of(ucd::spaces);
    if (lower == 'd') codes = CodeSet::of_category("Nd");
    if (lower == 'p' && skip("{")) {
      const std::string_view name = until('}');
      codes = CodeSet::of_category(name);
      if (codes.ranges().empty()) refuse(message("\\p{", name.substr(0, 40), "}, which is no general category,"));
    }
    if (codes.ranges().empty()) refuse(message('\\', static_cast<char>(letter)));
    return letter == lower ? codes : codes.complement();
  }

  CodeSet with_other_case(CodeSet codes) const {
    if (!ignores_case_) return codes;
    if (codes.ranges().back().second >= 0x80) refuse("more than ASCII where case is ignored");
    for (char32_t lower = 'a'; lower <= 'z'; ++lower) {
      if (!codes.contains(lower) && !codes.contains(lower - 0x20)) continue;
      const char32_t third = lower == 's' ? 0x17F : lower == 'k' ? 0x212A : lower;  // the long s, and the kelvin sign
      for (const char32_t code : {lower, static_cast<char32_t>(lower - 0x20), third}) codes.add(CodeSet::of(code));
    }
    return codes;
  }

  std::size_t size_;
  std::string_view rest_;
  bool ignores_case_ = false;
  char32_t previous_letter_ = 0;
};

}  // namespace quern::detail
