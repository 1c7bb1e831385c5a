// The endless order in which training visits sequences.
#pragma once

#include <cstdint>
#include <utility>

#include "quern/data/sampling/permutation.hpp"

namespace quern {

/// What picks a Sampler's order.
struct SamplerOptions {
  std::uint64_t seed = 0;
};

/// Maps a position in the whole run to a sequence. Each epoch of `size` positions visits every sequence once, in an
/// order of its own. It has no state, so a run resumes from one integer: the number of samples it has used.
template <PermutationPolicy Permutation = FeistelPermutation>
class Sampler {
 public:
  explicit Sampler(Index size, const SamplerOptions& options = {}, Permutation permutation = {})
      : size_(size), seed_(options.seed), permutation_(std::move(permutation)) {
    detail::require(size >= 1, "a sampler needs at least one sequence, not ", size);
  }

  /// The number of sequences, which is the length of an epoch.
  Index size() const { return size_; }
  std::uint64_t seed() const { return seed_; }

  Index operator[](Index position) const {
    detail::require(position >= 0, "a sampler has no position ", position);
    return permutation_(seed_, position / size_, size_, position % size_);
  }

 private:
  Index size_;
  std::uint64_t seed_;
  Permutation permutation_;
};

}  // namespace quern
