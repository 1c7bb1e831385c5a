// The part of a batch that its loss depends on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/tensor/buckets.hpp"

namespace quern {

/// The size of a tensor that has a value for each of so many labels. Only a CompilingBackend pads it.
template <Backend B>
constexpr Index label_capacity(Index labels) {
  return bucket_above<B>(std::max<Index>(labels, 1));
}

}  // namespace quern

namespace quern::detail {

/// Counts of tokens are rounded up, so that a backend sees few shapes.
template <Backend B>
constexpr Index token_bucket(Index count) {
  return bucket_above<B>(round_up(std::max<Index>(count, 1), 32));
}

/// A causal model need not read a row past its last label. Where that spares an eighth of the tokens, the rest become
/// documents in a single row.
template <Backend B>
Batch without_padding(const Batch& batch) {
  Batch packed{.rows = 1};
  for (Index first = 0; first < std::ssize(batch.labels); first += batch.length) {
    Index length = batch.length;
    while (length > 0 && batch.labels[first + length - 1] == ignored_label) --length;
    for (Index at = 0; at < length; ++at) {
      const Index position = batch.positions.empty() ? at : batch.positions[first + at];
      if (position > at) return batch;  // It would see into the row before.
      packed.inputs.push_back(batch.inputs[first + at]);
      packed.labels.push_back(batch.labels[first + at]);
      packed.positions.push_back(static_cast<std::int32_t>(position));
    }
  }
  packed.length = token_bucket<B>(std::ssize(packed.inputs));
  if (8 * packed.length > 7 * std::ssize(batch.inputs)) return batch;
  packed.inputs.resize(packed.length);
  packed.labels.resize(packed.length, ignored_label);
  packed.positions.resize(packed.length);
  return packed;
}

/// 1 for each token up to the last label of its row, and 0 for the padding after that.
inline std::vector<float> unpadded_tokens(const Batch& batch) {
  std::vector<float> flags(batch.labels.size());
  for (Index at = std::ssize(flags) - 1; at >= 0; --at) {
    const bool precedes_one = (at + 1) % batch.length != 0 && flags[at + 1] != 0;
    flags[at] = precedes_one || batch.labels[at] != ignored_label ? 1 : 0;
  }
  return flags;
}

/// Each label's place among the candidates.
inline std::vector<TokenId> places_among(std::span<const TokenId> candidates, std::vector<TokenId> labels,
                                         Index vocab) {
  std::vector<TokenId> places(vocab, ignored_label);
  for (TokenId place = 0; const TokenId id : candidates) {
    require(id >= 0 && id < vocab && places[id] == ignored_label, "the candidate ", id,
            " is given twice, or is outside the vocabulary of ", vocab);
    places[id] = place++;
  }
  for (TokenId& label : labels) {
    if (label == ignored_label) continue;
    require(places[label] != ignored_label, "the label ", label, " is not among the candidates");
    label = places[label];
  }
  return labels;
}

/// The tokens that have a label, and their labels. `rows` is empty where picking them would spare nothing.
template <Backend B>
struct ScoredTokens {
  explicit ScoredTokens(const Batch& batch) {
    const Index count = token_bucket<B>(batch.supervised());
    if (count >= std::ssize(batch.labels)) {
      labels = batch.labels;
      return;
    }
    for (Index row = 0; row < std::ssize(batch.labels); ++row) {
      if (batch.labels[row] == ignored_label) continue;
      rows.push_back(static_cast<std::int32_t>(row));
      labels.push_back(batch.labels[row]);
    }
    rows.resize(count);
    labels.resize(count, ignored_label);
  }

  std::vector<std::int32_t> rows;
  std::vector<TokenId> labels;
};

}  // namespace quern::detail
