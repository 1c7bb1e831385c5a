// The automaton of the strings in which a pattern finds a match: Thompson's construction, then the subset construction.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/pattern_parser.hpp"

namespace quern::detail::grammar {

class PatternNfa {
 public:
  PatternNfa(const PatternNode& pattern, Budget& budget) : budget_(budget), states_(1) {
    start_ = add(pattern, matched);
  }

  /// Any text may follow a match. If `searches`, any may come before it too.
  Dfa to_dfa(bool searches) {
    visited_.assign(states_.size(), 0);
    DfaBuilder<Subset> builder({true, {start_}}, budget_);
    return builder.build([&](const Subset& subset) {
      const Closure closure = closure_of(subset.second, subset.first, false);
      if (closure.has_matched) {
        builder.add_edge(0, CodeSet::last_code, {false, {matched}});
        return true;
      }
      const std::vector<char32_t> cuts = cuts_of(closure.readers);
      for (std::size_t cut = 0; cut + 1 < cuts.size(); ++cut) {
        Numbers next = after(closure.readers, cuts[cut], searches);
        if (!next.empty()) builder.add_edge(cuts[cut], cuts[cut + 1] - 1, {false, std::move(next)});
      }
      return closure_of(closure.after_end, subset.first, true).has_matched;
    });
  }

 private:
  using Kind = PatternNode::Kind;
  using Numbers = std::vector<std::uint32_t>;
  using Subset = std::pair<bool, Numbers>;  // whether no character has been read, and the states

  struct State {
    Kind kind = Kind::choice;
    std::uint32_t next = none, other = none;
    const CodeSet* codes = nullptr;
  };

  struct Closure {
    Numbers readers, after_end;  // the states that read a character, and those behind a $
    bool has_matched = false;
  };

  static constexpr std::uint32_t matched = 0;

  std::uint32_t add_state(const State& state) {
    budget_.spend(8);
    states_.push_back(state);
    return static_cast<std::uint32_t>(states_.size() - 1);
  }

  /// Returns the state from which the node is matched, and then whatever `next` matches.
  std::uint32_t add(const PatternNode& node, std::uint32_t next) {
    budget_.spend(1);
    if (node.kind == Kind::repeat) return add_repeat(node, next);
    if (node.kind == Kind::sequence) {
      for (std::size_t part = node.parts.size(); part > 0; --part) next = add(node.parts[part - 1], next);
      return next;
    }
    if (node.kind != Kind::choice) return add_state({node.kind, next, none, &node.codes});
    std::uint32_t first = add(node.parts[0], next);
    for (std::size_t part = 1; part < node.parts.size(); ++part)
      first = add_state({Kind::choice, add(node.parts[part], next), first});
    return first;
  }

  std::uint32_t add_repeat(const PatternNode& node, std::uint32_t next) {
    std::uint32_t first = next;
    if (node.most == none) {
      first = add_state({Kind::choice, none, next});
      const std::uint32_t body = add(node.parts[0], first);
      states_[first].next = body;
    } else {
      for (std::uint32_t count = node.least; count < node.most; ++count)
        first = add_state({Kind::choice, add(node.parts[0], first), next});
    }
    for (std::uint32_t count = 0; count < node.least; ++count) first = add(node.parts[0], first);
    return first;
  }

  Closure closure_of(Numbers pending, bool is_at_start, bool is_at_end) {
    Closure closure;
    ++visit_;
    while (!pending.empty()) {
      budget_.spend(1);
      const std::uint32_t at = pending.back();
      pending.pop_back();
      if (std::exchange(visited_[at], visit_) == visit_) continue;
      const State& state = states_[at];
      if (at == matched) {
        closure.has_matched = true;
      } else if (state.kind == Kind::character) {
        closure.readers.push_back(at);
      } else if (state.kind == Kind::choice) {
        pending.insert(pending.end(), {state.next, state.other});
      } else if (state.kind == Kind::text_end) {
        (is_at_end ? pending : closure.after_end).push_back(state.next);
      } else if (is_at_start) {
        pending.push_back(state.next);
      }
    }
    return closure;
  }

  /// Between two cuts, every reader treats all characters alike.
  std::vector<char32_t> cuts_of(const Numbers& readers) {
    std::vector<char32_t> cuts{0, CodeSet::last_code + 1};
    for (const std::uint32_t reader : readers) {
      budget_.spend(4 * states_[reader].codes->ranges().size());
      for (const auto& [first, last] : states_[reader].codes->ranges()) cuts.insert(cuts.end(), {first, last + 1});
    }
    std::ranges::sort(cuts);
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    return cuts;
  }

  Numbers after(const Numbers& readers, char32_t code, bool searches) {
    budget_.spend(2 * readers.size());
    Numbers next;
    if (searches) next.push_back(start_);
    for (const std::uint32_t reader : readers) {
      if (states_[reader].codes->contains(code)) next.push_back(states_[reader].next);
    }
    std::ranges::sort(next);
    next.erase(std::unique(next.begin(), next.end()), next.end());
    return next;
  }

  Budget& budget_;
  std::vector<State> states_;
  Numbers visited_;  // the last visit to each state
  std::uint32_t start_ = matched, visit_ = 0;
};

inline Dfa dfa_of_pattern(std::string_view pattern, Budget& budget) {
  const ParsedPattern parsed = PatternParser::parse(pattern, budget);
  Dfa dfa = PatternNfa(parsed.body, budget).to_dfa(true);
  for (const PatternNode& start : parsed.required_starts)
    dfa = intersection(dfa, PatternNfa(start, budget).to_dfa(false), budget);
  for (const PatternNode& start : parsed.forbidden_starts)
    dfa = intersection(dfa, complement(PatternNfa(start, budget).to_dfa(false), budget), budget);
  return dfa;
}

}  // namespace quern::detail::grammar
