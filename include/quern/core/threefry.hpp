// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"), the generator of random
// tensors. It needs only additions, shifts and xor of 32-bit words, which every backend has.
#pragma once

#include <array>
#include <cstdint>

namespace quern::detail::threefry {

inline constexpr int rounds = 20;
inline constexpr std::array<int, 8> rotations{13, 15, 26, 6, 17, 29, 16, 24};
inline constexpr std::uint32_t key_parity = 0x1BD11BDA;

/// A 32-bit word, or a vector of them.
template <class W>
concept Words = requires(W words) { words ^= (words << 1) + 1U; };

/// Replaces the two words of a counter with its random words.
template <Words W>
[[gnu::always_inline]] constexpr void encrypt(W& first, W& second, std::uint32_t key0, std::uint32_t key1) {
  const std::array keys{key0, key1, key0 ^ key1 ^ key_parity};
  first += keys[0];
  second += keys[1];
#pragma GCC unroll 20
  for (int round = 0; round < rounds; ++round) {
    const int rotation = rotations[round % 8];
    first += second;
    second = (second << rotation | second >> (32 - rotation)) ^ first;
    if (round % 4 != 3) continue;
    const std::uint32_t injection = round / 4 + 1;
    first += keys[injection % 3];
    second += keys[(injection + 1) % 3] + injection;
  }
}

}  // namespace quern::detail::threefry
