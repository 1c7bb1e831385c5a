// Orders in which an epoch visits sequences. They are computed, never stored, and the same on every platform.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>

#include "quern/core/index.hpp"
#include "quern/core/random.hpp"

namespace quern {

/// `permutation(seed, epoch, size, position)` is a pure function, and a bijection of the positions 0 .. size - 1.
template <class Permutation>
concept PermutationPolicy =
    std::copy_constructible<Permutation> && requires(const Permutation& permutation, std::uint64_t seed, Index index) {
      { permutation(seed, index, index, index) } -> std::convertible_to<Index>;
    };

namespace detail {

/// Where the shuffle that `random` picks sends a position.
constexpr Index shuffled(const Random& random, Index size, Index position) {
  auto value = static_cast<std::uint64_t>(position);
  const auto bound = static_cast<std::uint64_t>(size);
  // A Feistel network of a few bits favours some orders, so a short range follows one element through Fisher-Yates.
  if (bound <= 64) {
    for (std::uint64_t i = std::max<std::uint64_t>(value, 1); i < bound; ++i) {
      const std::uint64_t other = random.bits_at(i) % (i + 1);
      value = value == i ? other : value == other ? i : value;
    }
    return static_cast<Index>(value);
  }
  // The network permutes the next power of two. Applying it until the value is in range takes under two passes on
  // average, and is still a bijection.
  const int bits = static_cast<int>(std::bit_width(bound - 1)), low_bits = bits / 2;
  const std::uint64_t low_mask = (std::uint64_t{1} << low_bits) - 1;
  const std::uint64_t high_mask = (std::uint64_t{1} << (bits - low_bits)) - 1;
  std::uint64_t low = value & low_mask, high = value >> low_bits;
  do {
    for (std::uint64_t round = 0; round < 8; round += 2) {
      high = (high + random.bits_at(low << 3 | round)) & high_mask;
      low = (low + random.bits_at(high << 3 | (round + 1))) & low_mask;
    }
    value = high << low_bits | low;
  } while (value >= bound);
  return static_cast<Index>(value);
}

}  // namespace detail

/// A full shuffle, different in each epoch.
struct FeistelPermutation {
  constexpr Index operator()(std::uint64_t seed, Index epoch, Index size, Index position) const {
    return detail::shuffled(Random(seed).fork(epoch), size, position);
  }
};

/// No shuffle: every epoch goes in file order.
struct IdentityPermutation {
  constexpr Index operator()(std::uint64_t /*seed*/, Index /*epoch*/, Index /*size*/, Index position) const {
    return position;
  }
};

/// A shuffle for data far larger than memory. It takes blocks of neighbouring sequences in a random order, and mixes a
/// window of blocks at a time, so storage is read in long runs and only one window needs to stay cached.
struct BlockPermutation {
  Index block_size = 256;  ///< sequences in a block
  Index window = 1024;     ///< blocks that are mixed together

  Index operator()(std::uint64_t seed, Index epoch, Index size, Index position) const {
    detail::require(block_size >= 1 && window >= 1, "a block permutation cannot mix ", window, " blocks of ",
                    block_size);
    const Random random = Random(seed).fork(epoch);
    const Index span = detail::checked_product(block_size, window, "the block permutation's window");
    const Index start = position / span * span;
    const Index mixed =
        start + detail::shuffled(random.fork(2 + start), std::min(span, size - start), position - start);
    const Index blocks = size / block_size, slot = mixed / block_size;
    const Index block = slot < blocks ? detail::shuffled(random.fork(0), blocks, slot) : slot;
    // Turning the whole order moves the blocks' borders and the short last block from epoch to epoch.
    const auto turn = random.fork(1).bits_at(0) % size;
    return static_cast<Index>((turn + block * block_size + mixed % block_size) % size);
  }
};

}  // namespace quern
