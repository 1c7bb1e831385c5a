// Applies BPE merges to a word: always the pair of lowest rank, and of those the leftmost.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/text/bpe/merge_table.hpp"

namespace quern::detail {

/// Scratch memory for merging, so one for each thread.
class Merger {
 public:
  /// The tokens that the symbols merge into, valid until the next call.
  ///
  /// A long word is merged a window at a time, which takes linear time and stays in cache. That is exact, because a
  /// list of tokens is the result of merging if and only if every two neighbours, merged alone, stay as they are. So a
  /// window starts at a token of the one before, and if it finds that token again, the two lists join there.
  std::span<const std::int32_t> merge(const MergeTable& table, std::span<const std::int32_t> symbols) {
    tokens_.clear();
    lengths_.clear();
    for (std::size_t done = 0; done < symbols.size();) {
      std::size_t kept = tokens_.size(), start = done, end = 0;
      for (std::size_t retreat = 2;; retreat *= 2) {
        for (std::size_t i = 0; i < retreat && kept > 0; ++i) start -= lengths_[--kept];
        end = std::min(start + std::max(window, 2 * (done - start)), symbols.size());
        merge_window(table, symbols.subspan(start, end - start));
        if (kept == 0 || nodes_[1].next - 1 == lengths_[kept]) break;
      }
      tokens_.resize(kept);
      lengths_.resize(kept);
      // NOLINTNEXTLINE(bugprone-infinite-loop): `at` follows the links, which only lead forward
      for (std::uint32_t at = 1; at <= end - start; at = nodes_[at].next) {
        tokens_.push_back(nodes_[at].id);
        lengths_.push_back(nodes_[at].next - at);
      }
      done = end;
    }
    return tokens_;
  }

  /// How many symbols each of those tokens took.
  std::span<const std::uint32_t> lengths() const { return lengths_; }

 private:
  static constexpr std::size_t window = 63;
  static constexpr std::uint64_t no_merge = std::uint64_t{MergeTable::no_rank} << 32;

  struct Node {
    std::int32_t id = -1, merged_id = 0;  // what it is, and what it and the next would become
    std::uint32_t previous = 0, next = 0;
  };

  /// The best merge is kept at the root of a tournament tree, and the symbols lie between two nodes that merge with
  /// nothing, so the loop has no branch to mispredict but its end.
  void merge_window(const MergeTable& table, std::span<const std::int32_t> symbols) {
    const auto count = static_cast<std::uint32_t>(symbols.size());
    const std::size_t leaves = std::bit_ceil(symbols.size() + 1);
    if (nodes_.size() <= leaves) {
      nodes_.resize(leaves + 1);
      tree_.resize(2 * leaves);
    }
    Node* const nodes = nodes_.data();
    std::uint64_t* const tree = tree_.data();
    const auto priority = [&](std::uint32_t at) {
      const MergeTable::Result result = table.find(nodes[at].id, nodes[nodes[at].next].id);
      nodes[at].merged_id = result.id;
      return std::uint64_t{result.rank} << 32 | at;
    };
    const auto update = [&](std::uint32_t at, std::uint64_t best) {
      for (std::size_t branch = leaves + at; branch > 1; branch /= 2) {
        tree[branch] = best;
        best = std::min(best, tree[branch ^ 1]);
      }
      return best;
    };

    nodes[0] = {.next = 1};
    for (std::uint32_t at = 1; at <= count; ++at)
      nodes[at] = {.id = symbols[at - 1], .previous = at - 1, .next = at + 1};
    nodes[count + 1] = {};
    std::fill_n(tree + leaves, leaves, no_merge);
    for (std::uint32_t at = 1; at < count; ++at) tree[leaves + at] = priority(at);
    for (std::size_t branch = leaves - 1; branch > 0; --branch) {
      tree[branch] = std::min(tree[2 * branch], tree[2 * branch + 1]);
    }
    for (std::uint64_t best = tree[1]; best < no_merge;) {
      const auto at = static_cast<std::uint32_t>(best);
      Node& node = nodes[at];
      const std::uint32_t absorbed = node.next;
      node.id = node.merged_id;
      node.next = nodes[absorbed].next;
      nodes[node.next].previous = at;
      const std::uint64_t own = priority(at), previous = priority(node.previous);
      update(absorbed, no_merge);
      update(at, own);
      best = update(node.previous, previous);
    }
  }

  std::vector<Node> nodes_;
  std::vector<std::uint64_t> tree_;
  std::vector<std::int32_t> tokens_;
  std::vector<std::uint32_t> lengths_;
};

}  // namespace quern::detail
