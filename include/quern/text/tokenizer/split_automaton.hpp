// A tokenizer's regular expression as a deterministic automaton, and a scanner that runs it in linear time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "quern/text/tokenizer/split_expression.hpp"

namespace quern::detail {

/// An expression as the instructions of a backtracking matcher. Instruction 0 reports a match.
class ExpressionProgram {
 public:
  struct Instruction {
    enum class Kind : std::uint8_t { match, consume, look, fork };

    Kind kind = Kind::match;
    int next = 0;
    int other = 0;  ///< a fork's second choice, or else the place of its set
    bool passes_at_end = false;
  };

  explicit ExpressionProgram(const ExpressionNode& root) : start(emit(root, 0)) {}

  std::vector<Instruction> instructions{Instruction{}};
  std::vector<CodeSet> sets;
  int start;

 private:
  using Kind = Instruction::Kind;

  int add(Instruction instruction) {
    constexpr std::size_t most = 4096;
    require(instructions.size() < most, "it has too many repeats");
    instructions.push_back(instruction);
    return static_cast<int>(instructions.size() - 1);
  }

  int place_of(const CodeSet& codes) {
    constexpr std::size_t most = 64;  // Each has a bit in a character's signature.
    const auto place = static_cast<std::size_t>(std::ranges::find(sets, codes) - sets.begin());
    require(place < most, "it has more than ", most, " different characters and classes");
    if (place == sets.size()) sets.push_back(codes);
    return static_cast<int>(place);
  }

  /// Returns the instruction that matches the node and goes on at `next`.
  int emit(const ExpressionNode& node, int next) {
    using enum ExpressionNode::Kind;
    if (node.kind == character || node.kind == lookahead)
      return add({node.kind == character ? Kind::consume : Kind::look, next, place_of(node.codes), node.passes_at_end});
    if (node.kind == repeat) return emit_repeat(node, next);
    int entry = emit_last(node, next);
    for (auto at = std::ssize(node.parts) - 2; at >= 0; --at)
      entry =
          node.kind == sequence ? emit(node.parts[at], entry) : add({Kind::fork, emit(node.parts[at], next), entry});
    return entry;
  }

  int emit_last(const ExpressionNode& node, int next) {
    return node.parts.empty() ? next : emit(node.parts.back(), next);
  }

  int emit_repeat(const ExpressionNode& node, int next) {
    const auto again_or_not = [&](int again) {
      return node.is_lazy ? Instruction{Kind::fork, next, again} : Instruction{Kind::fork, again, next};
    };
    int entry = next;
    if (node.most == ExpressionNode::unbounded) {
      entry = add({});
      const Instruction loop = again_or_not(emit_last(node, entry));
      instructions[entry] = loop;
    }
    for (int copy = node.least; copy < node.most; ++copy) entry = add(again_or_not(emit_last(node, entry)));
    for (int copy = 0; copy < node.least; ++copy) entry = emit_last(node, entry);
    return entry;
  }
};

/// Characters that are in the same sets of a program are one symbol.
class Alphabet {
 public:
  explicit Alphabet(const std::vector<CodeSet>& sets) : table_(0x20000) {
    std::map<char32_t, std::uint64_t> changes{{0, 0}, {CodeSet::last_code + 1, 0}};
    for (std::size_t i = 0; i < sets.size(); ++i) {
      for (const auto& [first, last] : sets[i].ranges()) {
        for (const char32_t edge : {first, static_cast<char32_t>(last + 1)}) changes[edge] ^= std::uint64_t{1} << i;
      }
    }
    std::uint64_t signature = 0;
    for (auto run = changes.begin(); run->first <= CodeSet::last_code; ++run) {
      signature ^= run->second;
      const auto symbol = std::ranges::find(signatures_, signature) - signatures_.begin();
      require(symbol < 255, "it tells too many kinds of character apart");
      if (symbol == size()) signatures_.push_back(signature);
      runs_.emplace_back(run->first, static_cast<std::uint8_t>(symbol));
      for (char32_t code = run->first; code < std::next(run)->first && code < table_.size(); ++code)
        table_[code] = runs_.back().second;
    }
  }

  int size() const { return static_cast<int>(signatures_.size()); }
  bool is_in_set(int symbol, int set) const { return (signatures_[symbol] >> set & 1) != 0; }

  int symbol_of(char32_t code) const {
    if (code < table_.size()) [[likely]] {
      return table_[code];
    }
    return std::ranges::upper_bound(runs_, code, {}, &Run::first)[-1].second;
  }

 private:
  using Run = std::pair<char32_t, std::uint8_t>;  // its first character, and their symbol

  std::vector<std::uint8_t> table_;  // for the first two planes, which hold nearly all text
  std::vector<Run> runs_;
  std::vector<std::uint64_t> signatures_;
};

/// A state is the instructions that a backtracking matcher could be at, in the order in which it would try them, so the
/// automaton finds the same match. A match is reported one character late, which is how it looks ahead.
class SplitAutomaton {
 public:
  using State = std::uint16_t;
  static constexpr State dead = 0, start = 1;

  struct Edge {
    State next = dead;
    bool matched_before = false;  ///< A match ends before this character.
  };

  /// The error says what is wrong with the expression, but not where it came from.
  explicit SplitAutomaton(const std::string& expression)
      : SplitAutomaton(expression, ExpressionProgram(ExpressionParser::parse(expression))) {}

  const std::string& expression() const { return expression_; }
  Edge on(State state, char32_t code) const { return edge(state, alphabet_.symbol_of(code)); }
  bool matches_at_end(State state) const { return edge(state, alphabet_.size()).matched_before; }

  /// Whether its matches leave no gaps in any text.
  bool covers_all_text() const { return std::ranges::count(always_matches_, false) == 0; }

  /// Whether no match can have this character.
  bool passes_over(char32_t code) const { return entered_[alphabet_.symbol_of(code)].empty(); }

  /// As `always_ends_word` is for the built-in patterns.
  bool always_splits(char32_t before, char32_t after) const {
    const int left = alphabet_.symbol_of(before), right = alphabet_.symbol_of(after);
    return (always_matches_[left] || always_matches_[right]) && std::ranges::all_of(entered_[left], [&](State state) {
             return edge(state, right).next == dead && edge(state, right).matched_before == matches_at_end(state);
           });
  }

 private:
  using Threads = std::vector<int>;

  SplitAutomaton(std::string expression, const ExpressionProgram& program)
      : expression_(std::move(expression)), alphabet_(program.sets), entered_(alphabet_.size()) {
    constexpr std::size_t most_states = 1024;
    std::vector<Threads> states{{}, {program.start}};
    std::map<Threads, State> numbers{{states[dead], dead}, {states[start], start}};
    for (std::size_t state = 0; state < states.size(); ++state) {
      for (int symbol = 0; symbol <= alphabet_.size(); ++symbol) {
        const auto [threads, matched] = advance(program, states[state], symbol);
        const auto [found, is_new] = numbers.emplace(threads, static_cast<State>(states.size()));
        if (is_new) states.push_back(threads);
        require(states.size() <= most_states, "it needs more than ", most_states, " states");
        edges_.push_back({found->second, matched});
        if (!threads.empty() && std::ranges::count(entered_[symbol], found->second) == 0)
          entered_[symbol].push_back(found->second);
      }
    }
    for (int symbol = 0; symbol < alphabet_.size(); ++symbol) {
      bool matches = true;
      for (int following = 0; following <= alphabet_.size(); ++following)
        matches = matches && edge(edge(start, symbol).next, following).matched_before;
      always_matches_.push_back(matches);
    }
  }

  Edge edge(State state, int symbol) const { return edges_[state * (alphabet_.size() + 1) + symbol]; }

  /// The threads that take the symbol, and whether one matches before it. That one ends all that come after it.
  std::pair<Threads, bool> advance(const ExpressionProgram& program, const Threads& threads, int symbol) const {
    using enum ExpressionProgram::Instruction::Kind;
    const bool at_end = symbol == alphabet_.size();
    Threads pending(threads.rbegin(), threads.rend()), advanced;
    std::vector<bool> visited(program.instructions.size());
    while (!pending.empty()) {
      const int at = pending.back();
      pending.pop_back();
      if (visited[at]) continue;
      visited[at] = true;
      const auto [kind, next, other, passes_at_end] = program.instructions[at];
      if (kind == match) return {advanced, true};
      if (kind == fork) {
        pending.insert(pending.end(), {other, next});
      } else if (at_end ? passes_at_end : alphabet_.is_in_set(symbol, other)) {
        (kind == look ? pending : advanced).push_back(next);
      }
    }
    return {advanced, false};
  }

  std::string expression_;
  Alphabet alphabet_;
  std::vector<Edge> edges_;                  // [states, symbols and the end of the text]
  std::vector<std::vector<State>> entered_;  // by symbol, the states that it can lead to
  std::vector<bool> always_matches_;         // by symbol, whether a match starts there whatever follows
};

/// Cuts a text into the matches of an expression and the gaps between them.
class ExpressionScanner {
 public:
  ExpressionScanner(const SplitAutomaton& automaton, std::string_view text) : automaton_(automaton), text_(text) {}

  std::size_t word_end(std::size_t start) {
    if (const std::size_t end = match_end(start); end > start) return end;
    do {
      start += utf8::character_at(text_, start).size;
    } while (start < text_.size() && match_end(start) == start);
    return start;
  }

 private:
  /// A search may read far past its match before it fails, and the next would read all that again. So the state is
  /// noted every 64 bytes, and a search stops where an earlier one in the same state found nothing more.
  std::size_t match_end(std::size_t start) {
    std::size_t end = start;
    SplitAutomaton::State state = SplitAutomaton::start;
    for (std::size_t at = start;;) {
      if (at == text_.size()) {
        if (automaton_.matches_at_end(state)) end = at;
        break;
      }
      const auto [code, size] = utf8::character_at(text_, at);
      const SplitAutomaton::Edge edge = automaton_.on(state, code);
      end = edge.matched_before ? at : end;
      state = edge.next;
      if (state == SplitAutomaton::dead) break;
      const bool is_noted = at / 64 != (at + size) / 64;
      at += size;
      if (!is_noted) continue;
      if (!fruitless_.empty() && fruitless_.contains(at << 16 | state)) break;
      trail_.push_back(at << 16 | state);
    }
    for (; !trail_.empty(); trail_.pop_back()) {
      if (trail_.back() >> 16 > end) fruitless_.insert(trail_.back());
    }
    return end;
  }

  const SplitAutomaton& automaton_;
  std::string_view text_;
  std::vector<std::uint64_t> trail_;  // positions and states
  std::unordered_set<std::uint64_t> fruitless_;
};

}  // namespace quern::detail
