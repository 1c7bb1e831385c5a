// The definitions for prefix_tree.hpp.
#pragma once

#include <limits>

#include "quern/core/compiled.hpp"
#include "quern/models/model.hpp"
#include "quern/models/prefix_tree.hpp"

namespace quern::detail {

QUERN_INLINE PrefixTree::PrefixTree(std::span<const Sample> samples, Index vocab, Index (*bucket)(Index)) {
  std::vector<Path> paths = paths_of(samples, vocab);
  std::vector<Path*> sorted;
  sorted.reserve(paths.size());
  for (Path& path : paths) sorted.push_back(&path);
  std::ranges::sort(sorted, [](const Path* a, const Path* b) {
    const Index same = shared_length(a->inputs, b->inputs);
    if (same < std::ssize(a->inputs) && same < std::ssize(b->inputs)) return a->inputs[same] < b->inputs[same];
    return a->inputs.size() != b->inputs.size() ? a->inputs.size() > b->inputs.size() : a < b;
  });
  Index total = 0, spared = 0;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (i > 0) spared += sorted[i]->shared = shared_length(sorted[i - 1]->inputs, sorted[i]->inputs);
    total += std::ssize(sorted[i]->inputs);
  }
  require(total < std::numeric_limits<std::int32_t>::max() / 2, "a batch of ", total, " tokens is too large");
  const bool shares = 8 * spared > total;

  Index before = 0;  // the place of the path before
  for (Path* path : sorted) {
    const Index length = std::ssize(path->inputs), shared = shares ? path->shared : 0;
    path->place = shared == length ? before : std::ssize(path_tokens);
    if (shared == length) continue;
    for (Index at = 0; at < shared; ++at) add_place(path_tokens[before + at], at, 0);
    for (Index at = shared; at < length; ++at) add_token(path->inputs[at], at);
    before = path->place;
    longest = std::max(longest, length);
  }
  for (const Path& path : paths) {
    for (Index at = 0; at < std::ssize(path.labels); ++at) {
      if (path.labels[at] == ignored_label) continue;
      labels.push_back(path.labels[at]);
      scored.push_back(path_tokens[path.place + at]);
    }
  }

  for (const Index size = bucket(std::ssize(ids)); std::ssize(ids) < size;) add_token(0, 0);
  if (path_tokens.size() == ids.size()) {
    for (auto* list : {&path_tokens, &path_positions, &path_reach, &first_places}) list->clear();
    return;
  }
  for (const Index size = bucket(std::ssize(path_tokens)); std::ssize(path_tokens) < size;) add_place(0, 0, 0);
}

QUERN_INLINE std::vector<PrefixTree::Path> PrefixTree::paths_of(std::span<const Sample> samples, Index vocab) {
  std::vector<Path> paths;
  for (const auto& [inputs, targets, places] : samples) {
    const Index size = std::ssize(inputs);
    if (size > 0) check_batch({1, size, inputs, targets, places}, vocab);
    for (Index first = 0, end = 1; end <= size; ++end) {
      if (end < size && (places.empty() || places[end] != 0)) continue;
      Index length = end - first;
      while (length > 0 && targets[first + length - 1] == ignored_label) --length;
      if (length > 0)
        paths.push_back({std::span(inputs).subspan(first, length), std::span(targets).subspan(first, length)});
      first = end;
    }
  }
  return paths;
}

QUERN_INLINE void PrefixTree::add_token(TokenId id, Index position) {
  first_places.push_back(static_cast<std::int32_t>(path_tokens.size()));
  add_place(std::ssize(ids), position, position);
  ids.push_back(id);
  positions.push_back(static_cast<std::int32_t>(position));
}

QUERN_INLINE void PrefixTree::add_place(Index token, Index position, Index reach) {
  path_tokens.push_back(static_cast<std::int32_t>(token));
  path_positions.push_back(static_cast<std::int32_t>(position));
  path_reach.push_back(static_cast<std::int32_t>(reach));
}

}  // namespace quern::detail
