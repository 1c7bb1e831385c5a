// The merges by their pair of ids, in a perfect hash table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/core/random.hpp"

namespace quern::detail {

struct Merge {
  std::int32_t left = 0, right = 0, result = 0;
};

/// Whether a pair merges is a coin toss to the processor, so a lookup has no branch: each pair has exactly one slot.
/// Pairs are hashed into small buckets, and each bucket has a seed that sends its pairs to slots that were free.
class MergeTable {
 public:
  static constexpr std::uint32_t no_rank = ~std::uint32_t{0};

  struct Result {
    std::uint32_t rank = no_rank;
    std::int32_t id = 0;
  };

  /// The merges are in the order of their ranks. Of two with one pair, the later counts.
  explicit MergeTable(std::span<const Merge> merges = {})
      : slots_(merges.size() + merges.size() / 4 + 16), seeds_(merges.size() / 2 + 1) {
    std::vector<std::vector<Slot>> buckets(seeds_.size());
    for (std::uint32_t rank = 0; const Merge& merge : merges) {
      const std::uint64_t hash = hash_of(merge.left, merge.right);
      std::vector<Slot>& bucket = buckets[bucket_of(hash)];
      std::erase_if(bucket, [&](const Slot& slot) { return slot.hash == hash; });
      bucket.push_back({hash, {rank++, merge.result}});
      require(bucket.size() <= largest_bucket, collisions);
    }
    std::size_t largest = 0;
    for (const std::vector<Slot>& bucket : buckets) largest = std::max(largest, bucket.size());
    for (std::size_t size = largest; size > 0; --size) {  // the large ones while there is most room
      for (std::size_t index = 0; index < buckets.size(); ++index) {
        while (buckets[index].size() == size && !try_to_place(buckets[index])) {
          require(++seeds_[index] != 0, collisions);
        }
      }
    }
  }

  Result find(std::int32_t left, std::int32_t right) const {
    const std::uint64_t hash = hash_of(left, right);
    const Slot& slot = slots_[slot_of(hash)];
    return {slot.result.rank | (0 - static_cast<std::uint32_t>(slot.hash != hash)), slot.result.id};
  }

 private:
  static constexpr std::size_t largest_bucket = 256;  // two is usual, and only a made-up file comes near
  static constexpr const char* collisions = "the merges' ids collide too often to be indexed";

  struct Slot {
    std::uint64_t hash = 0;
    Result result = {};
  };

  /// One to one, so a hash stands for its pair.
  static std::uint64_t hash_of(std::uint32_t left, std::uint32_t right) {
    return (std::uint64_t{left} << 32 | right) * golden_increment;
  }

  static std::size_t scaled(std::uint64_t hash, std::size_t size) { return (hash >> 32) * size >> 32; }
  std::size_t bucket_of(std::uint64_t hash) const { return scaled(hash, seeds_.size()); }

  std::size_t slot_of(std::uint64_t hash) const {
    return scaled(scramble(hash + seeds_[bucket_of(hash)]), slots_.size());
  }

  bool try_to_place(const std::vector<Slot>& bucket) {
    for (std::size_t placed = 0; placed < bucket.size(); ++placed) {
      Slot& slot = slots_[slot_of(bucket[placed].hash)];
      if (slot.result.rank != no_rank) {
        while (placed > 0) slots_[slot_of(bucket[--placed].hash)] = {};
        return false;
      }
      slot = bucket[placed];
    }
    return true;
  }

  std::vector<Slot> slots_;
  std::vector<std::uint16_t> seeds_;
};

}  // namespace quern::detail
