// The definitions for mixture.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/data/sources/mixture.hpp"

namespace quern {

QUERN_INLINE Mixture::Mixture(std::vector<MixturePart> parts, const MixtureOptions& options)
    : parts_(std::move(parts)) {
  const double total = checked_total_weight();
  detail::require(options.size >= 0, "a mixture cannot have ", options.size, " sequences");
  double fewest = 0;
  for (const auto& [source, weight] : parts_) {
    if (weight > 0) fewest = std::max(fewest, source.size() / (weight / total));
  }
  detail::require(options.size > 0 || fewest < 0x1p52, "the mixture's weights are too far apart; give it a size");
  const Index size = options.size > 0 ? options.size : std::llround(fewest);
  double weight_so_far = 0;
  for (const auto& [source, weight] : parts_) {
    weight_so_far += weight;
    Index end = weight_so_far == total ? size : std::min<Index>(size, std::llround(weight_so_far / total * size));
    // Rounding must not cost a source its last sequence.
    if (options.size == 0) end = std::max(end, starts_.back() + (weight > 0 ? source.size() : 0));
    starts_.push_back(end);
  }
}

QUERN_INLINE void Mixture::read(Index index, std::span<TokenId> ids) const {
  const auto [part, sequence] = origin_of(index);
  parts_[part].source.read(sequence, ids);
}

QUERN_INLINE std::string Mixture::locate(Index index, Index offset) const {
  const auto [part, sequence] = origin_of(index);
  return parts_[part].source.locate(sequence, offset);
}

QUERN_INLINE void Mixture::check_ids(Index vocab) const {
  for (Index part = 0; part < std::ssize(parts_); ++part) {
    quern::check_ids(spread_sample(parts_[part].source, share(part)), vocab);
  }
}

QUERN_INLINE double Mixture::checked_total_weight() const {
  double total = 0;
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    const auto& [source, weight] = parts_[part];
    detail::require(weight >= 0, "part ", part, " of the mixture has the weight ", weight);
    detail::require(source.size() > 0 || weight == 0, "part ", part, " of the mixture is empty");
    detail::require(source.sequence_length() == sequence_length(), "part ", part, " of the mixture has sequences of ",
                    source.sequence_length(), " tokens, but part 0 has ", sequence_length());
    detail::require(source.document_end() == document_end(), "parts 0 and ", part,
                    " of the mixture differ in the id that ends documents");
    total += weight;
  }
  detail::require(total > 0 && std::isfinite(total), "a mixture needs finite weights, of which one is above 0");
  return total;
}

QUERN_INLINE std::pair<Index, Index> Mixture::origin_of(Index index) const {
  detail::check_sequence_index(index, size());
  Index first = 0;
  for (Index last = std::ssize(parts_); last - first > 1;) {
    const Index middle = (first + last) / 2;
    const Index left = starts_[middle] - starts_[first], all = starts_[last] - starts_[first];
    const Index dealt_left = detail::scale_down(index, left, all);
    const bool goes_left = detail::scale_down(index + 1, left, all) > dealt_left;
    (goes_left ? last : first) = middle;
    index = goes_left ? dealt_left : index - dealt_left;
  }
  // Whole passes over the source, and then an evenly spread part of one.
  const Index size = parts_[first].source.size(), rest = share(first) % size, whole = share(first) - rest;
  return {first, index < whole ? index % size : detail::scale_down(index - whole, size, rest)};
}

}  // namespace quern
