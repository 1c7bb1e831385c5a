// Several sources read as one, each with a share of the samples.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/data/sources/source_view.hpp"

namespace quern {

/// One source of a Mixture. Only the ratios of the weights matter.
struct MixturePart {
  AnySequenceSource source;
  double weight = 1;
};

/// How long a Mixture is.
struct MixtureOptions {
  Index size = 0;  ///< sequences in all; by default the fewest that hold every sequence of every weighted source
};

/// A source that interleaves others evenly, so that any stretch of it has their weights. A source that is small for
/// its weight repeats. Nothing is random or stored: a Sampler shuffles it, and a run still resumes from one integer.
class Mixture {
 public:
  explicit Mixture(std::vector<MixturePart> parts, const MixtureOptions& options = {});

  Index size() const { return starts_.back(); }
  Index sequence_length() const { return parts_.front().source.sequence_length(); }
  std::optional<TokenId> document_end() const { return parts_.front().source.document_end(); }
  /// How many of the mixture's sequences come from a part.
  Index share(Index part) const { return starts_.at(part + 1) - starts_.at(part); }

  void read(Index index, std::span<TokenId> ids) const;
  std::string locate(Index index, Index offset) const;

  /// Scans each source once, however often it repeats, and only as much of it as is used.
  void check_ids(Index vocab) const;

 private:
  double checked_total_weight() const;

  /// The part, and the sequence in it. Each level deals positions to two halves of the parts, as Bresenham's line does.
  std::pair<Index, Index> origin_of(Index index) const;

  std::vector<MixturePart> parts_;
  std::vector<Index> starts_{0};  // the running sum of the shares
};

/// A mixture repeats sequences, so its end would not be held out. Split each source, and mix the parts.
void split_validation(const Mixture& mixture, double fraction) = delete;

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/sources/mixture-inl.hpp"
#endif
