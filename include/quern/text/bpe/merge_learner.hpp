// Learns BPE merges from counted words: again and again, the most frequent pair of tokens becomes a token.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <queue>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "quern/core/index.hpp"
#include "quern/text/bpe/pair_map.hpp"

namespace quern::detail {

/// Keeps the count of every pair up to date. A merge visits only the places where its pair occurs, so all of training
/// takes time in proportion to the bytes of the distinct words.
class MergeLearner {
 public:
  using Pair = std::pair<std::int32_t, std::int32_t>;

  /// The most bytes that the words may have in all.
  static constexpr Index capacity = Index{1} << 30;

  void add_word(std::string_view word, Index frequency) {
    const auto first = static_cast<std::int32_t>(symbols_.size()), end = static_cast<std::int32_t>(first + word.size());
    for (std::int32_t at = first; at < end; ++at) {
      symbols_.push_back({.id = static_cast<unsigned char>(word[at - first]),
                          .previous = at > first ? at - 1 : none,
                          .next = at + 1 < end ? at + 1 : none,
                          .word = static_cast<std::int32_t>(frequencies_.size())});
    }
    frequencies_.push_back(frequency);
    for (std::int32_t at = first; at + 1 < end; ++at) count_pair(at);
  }

  /// Takes the most frequent pair off the queue; of equals, the one with the lowest ids. None if no pair is left.
  std::optional<Pair> take_best() {
    for (const std::int32_t index : std::exchange(grown_, {})) {
      pairs_[index].grown = false;
      enqueue(index);
    }
    while (!queue_.empty()) {
      const Candidate top = queue_.top();
      queue_.pop();
      if (top.count == pairs_[top.index].count) return top.pair;
      enqueue(top.index);  // counts are only corrected when they come up
    }
    return std::nullopt;
  }

  /// Replaces the pair everywhere, from left to right, by the token `id`.
  void merge(Pair pair, std::int32_t id) {
    std::vector<std::int32_t> places = std::exchange(pairs_[index_of(pair)].places, {});
    std::sort(places.begin(), places.end());
    for (const std::int32_t at : places) {
      Symbol& symbol = symbols_[at];
      if (symbol.next == none || pair_at(at) != pair) continue;
      Symbol& absorbed = symbols_[symbol.next];
      if (symbol.previous != none) uncount_pair(symbol.previous);
      if (absorbed.next != none) uncount_pair(symbol.next);
      uncount_pair(at);
      symbol.id = id;
      symbol.next = std::exchange(absorbed.next, none);
      if (symbol.previous != none) count_pair(symbol.previous);
      if (symbol.next != none) {
        symbols_[symbol.next].previous = at;
        count_pair(at);
      }
    }
  }

 private:
  static constexpr std::int32_t none = -1;

  struct Symbol {
    std::int32_t id = 0, previous = none, next = none, word = 0;
  };

  struct PairRecord {
    Pair pair = {};
    Index count = 0;
    std::vector<std::int32_t> places = {};  // where it has occurred; some are out of date
    bool grown = false;                     // since it was last queued
  };

  struct Candidate {
    Index count = 0;
    Pair pair = {};
    std::int32_t index = 0;

    bool operator<(const Candidate& other) const { return std::tie(count, other.pair) < std::tie(other.count, pair); }
  };

  Pair pair_at(std::int32_t at) const { return {symbols_[at].id, symbols_[symbols_[at].next].id}; }

  std::int32_t index_of(Pair pair) {
    std::int32_t& number = numbers_.insert(pair.first, pair.second);
    if (number == 0) {
      pairs_.push_back({.pair = pair});
      number = static_cast<std::int32_t>(pairs_.size());
    }
    return number - 1;
  }

  void count_pair(std::int32_t at) {
    const std::int32_t index = index_of(pair_at(at));
    PairRecord& record = pairs_[index];
    record.count += frequencies_[symbols_[at].word];
    record.places.push_back(at);
    if (!std::exchange(record.grown, true)) grown_.push_back(index);
  }

  void uncount_pair(std::int32_t at) { pairs_[index_of(pair_at(at))].count -= frequencies_[symbols_[at].word]; }

  void enqueue(std::int32_t index) {
    if (pairs_[index].count > 0) queue_.push({pairs_[index].count, pairs_[index].pair, index});
  }

  std::vector<Symbol> symbols_;
  std::vector<Index> frequencies_;  // by word
  std::vector<PairRecord> pairs_;
  PairMap<std::int32_t> numbers_;  // one more than the index in pairs_
  std::vector<std::int32_t> grown_;
  std::priority_queue<Candidate> queue_;
};

}  // namespace quern::detail
