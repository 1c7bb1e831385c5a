// Deterministic finite automata over ranges of code points or bytes.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/budget.hpp"
#include "quern/text/unicode/code_set.hpp"

namespace quern::detail::grammar {

/// No state, no rule, or no limit.
inline constexpr std::uint32_t none = std::numeric_limits<std::uint32_t>::max();

struct Edge {
  char32_t first, last;
  std::uint32_t to;
};

/// It starts in state 0, and every state leads to one that accepts. So one that accepts nothing has no states.
struct Dfa {
  struct State {
    std::vector<Edge> edges{};  ///< in order
    bool accepts = false;

    /// The first edge that does not end before `code`.
    auto edge_from(char32_t code) const { return std::ranges::lower_bound(edges, code, {}, &Edge::last); }

    std::uint32_t after(char32_t code) const {
      const auto edge = edge_from(code);
      return edge != edges.end() && edge->first <= code ? edge->to : none;
    }
  };

  bool accepts(std::u32string_view text) const {
    std::uint32_t at = states.empty() ? none : 0;
    for (const char32_t code : text) at = at == none ? none : states[at].after(code);
    return at != none && states[at].accepts;
  }

  std::vector<State> states;
};

/// For each state, the fewest edges to a target; `none` if there is no path.
template <std::predicate<const Dfa::State&> IsTarget>
std::vector<std::uint32_t> distances_to(const Dfa& dfa, const IsTarget& is_target) {
  std::vector<std::vector<std::uint32_t>> sources(dfa.states.size());
  std::vector<std::uint32_t> distances(dfa.states.size(), none), queue;
  for (std::uint32_t at = 0; at < dfa.states.size(); ++at) {
    for (const Edge& edge : dfa.states[at].edges) sources[edge.to].push_back(at);
    if (is_target(dfa.states[at])) distances[queue.emplace_back(at)] = 0;
  }
  for (std::size_t next = 0; next < queue.size(); ++next) {
    const std::uint32_t at = queue[next];
    for (const std::uint32_t source : sources[at]) {
      if (distances[source] == none) distances[queue.emplace_back(source)] = distances[at] + 1;
    }
  }
  return distances;
}

inline std::vector<std::uint32_t> distances_to_acceptance(const Dfa& dfa) {
  return distances_to(dfa, [](const Dfa::State& state) { return state.accepts; });
}

inline Dfa without_dead_ends(Dfa dfa) {
  std::vector<std::uint32_t> renumbered = distances_to_acceptance(dfa);
  Dfa kept;
  for (std::size_t at = 0; at < dfa.states.size(); ++at) {
    if (renumbered[at] == none) continue;
    renumbered[at] = static_cast<std::uint32_t>(kept.states.size());
    kept.states.push_back(std::move(dfa.states[at]));
  }
  for (Dfa::State& state : kept.states) {
    for (Edge& edge : state.edges) edge.to = renumbered[edge.to];
    std::erase_if(state.edges, [](const Edge& edge) { return edge.to == none; });
  }
  return kept;
}

/// Builds an automaton whose states are the keys that can be reached from a first one.
template <std::totally_ordered Key>
class DfaBuilder {
 public:
  DfaBuilder(const Key& start, Budget& budget) : budget_(budget) { number_of(start); }

  /// `visit` adds a key's edges, in order, and says whether the key accepts.
  template <std::predicate<const Key&> Visit>
  Dfa build(const Visit& visit) {
    while (dfa_.states.size() < keys_.size()) {
      dfa_.states.emplace_back();
      dfa_.states.back().accepts = visit(*keys_[dfa_.states.size() - 1]);
    }
    return without_dead_ends(std::move(dfa_));
  }

  void add_edge(char32_t first, char32_t last, const Key& key) {
    budget_.spend(6);
    const std::uint32_t to = number_of(key);
    std::vector<Edge>& edges = dfa_.states.back().edges;
    if (!edges.empty() && edges.back().to == to && edges.back().last + 1 == first) {
      edges.back().last = last;
    } else {
      edges.push_back({first, last, to});
    }
  }

 private:
  std::uint32_t number_of(const Key& key) {
    const auto [entry, is_new] = numbers_.try_emplace(key, static_cast<std::uint32_t>(keys_.size()));
    if (is_new) {
      budget_.spend(32);
      keys_.push_back(&entry->first);
    }
    return entry->second;
  }

  Budget& budget_;
  std::map<Key, std::uint32_t> numbers_;
  std::vector<const Key*> keys_;
  Dfa dfa_;
};

inline Dfa any_text_of(const CodeSet& alphabet) {
  Dfa::State state{.accepts = true};
  for (const auto& [first, last] : alphabet.ranges()) state.edges.push_back({first, last, 0});
  return {{state}};
}

inline Dfa one_of_words(const std::set<std::u32string>& words, Budget& budget) {
  Dfa trie{std::vector<Dfa::State>(words.empty() ? 0 : 1)};
  for (const std::u32string& word : words) {
    std::uint32_t at = 0;
    for (const char32_t code : word) {
      // The words are sorted, so only the last edge can be shared.
      if (trie.states[at].edges.empty() || trie.states[at].edges.back().first != code) {
        budget.spend(12);
        trie.states[at].edges.push_back({code, code, static_cast<std::uint32_t>(trie.states.size())});
        trie.states.emplace_back();
      }
      at = trie.states[at].edges.back().to;
    }
    trie.states[at].accepts = true;
  }
  return trie;
}

inline Dfa intersection(const Dfa& left, const Dfa& right, Budget& budget) {
  if (left.states.empty() || right.states.empty()) return {};
  using Pair = std::pair<std::uint32_t, std::uint32_t>;
  DfaBuilder<Pair> builder({0, 0}, budget);
  return builder.build([&](const Pair& pair) {
    const Dfa::State &one = left.states[pair.first], &other = right.states[pair.second];
    budget.spend(one.edges.size());
    for (const Edge& edge : one.edges) {
      for (auto met = other.edge_from(edge.first); met != other.edges.end() && met->first <= edge.last; ++met)
        builder.add_edge(std::max(edge.first, met->first), std::min(edge.last, met->last), {edge.to, met->to});
    }
    return one.accepts && other.accepts;
  });
}

inline Dfa complement(const Dfa& dfa, Budget& budget) {
  DfaBuilder<std::uint32_t> builder(dfa.states.empty() ? none : 0, budget);
  const Dfa::State outside;
  return builder.build([&](std::uint32_t at) {
    const Dfa::State& state = at == none ? outside : dfa.states[at];
    char32_t next = 0;
    for (const Edge& edge : state.edges) {
      if (next < edge.first) builder.add_edge(next, edge.first - 1, none);
      builder.add_edge(edge.first, edge.last, edge.to);
      next = edge.last + 1;
    }
    if (next <= CodeSet::last_code) builder.add_edge(next, CodeSet::last_code, none);
    return !state.accepts;
  });
}

}  // namespace quern::detail::grammar
