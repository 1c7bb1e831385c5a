// Sequences laid out so that the model computes the start which several of them share only once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/data/sources/sample_source.hpp"

namespace quern::detail {

/// The tokens are the nodes of a trie, and the paths are the whole sequences, one after another. Only the mixers work
/// on the paths; every other layer sees each token once.
struct PrefixTree {
  /// `bucket` rounds a count up to a size that the backend should see.
  PrefixTree(std::span<const Sample> samples, Index vocab, Index (*bucket)(Index));

  std::vector<TokenId> ids;
  std::vector<std::int32_t> positions;
  Index longest = 1;

  // These four are empty if too little is shared to pay for them. The tokens are then the sequences as they are.
  std::vector<std::int32_t> path_tokens;     ///< the token at each place of the paths
  std::vector<std::int32_t> path_positions;  ///< and its position
  std::vector<std::int32_t> path_reach;      ///< the same, but 0 for a repeat, whose own attention is never used
  std::vector<std::int32_t> first_places;    ///< for each token, its first place in the paths

  std::vector<TokenId> labels;       ///< those that carry weight, in the samples' order
  std::vector<std::int32_t> scored;  ///< the token before each

 private:
  /// A document up to its last label.
  struct Path {
    std::span<const TokenId> inputs, labels;
    Index shared = 0;  // with the path before it, in sorted order
    Index place = 0;
  };

  static std::vector<Path> paths_of(std::span<const Sample> samples, Index vocab);
  void add_token(TokenId id, Index position);
  void add_place(Index token, Index position, Index reach);
};

inline Index shared_length(std::span<const TokenId> a, std::span<const TokenId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/models/prefix_tree-inl.hpp"
#endif
