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

/// This round and the later ones. They are unrolled by recursion, since nvcc refuses `#pragma GCC unroll`.
template <int Round, Words W>
[[gnu::always_inline]] constexpr void run_rounds(W& first, W& second, const std::array<std::uint32_t, 3>& keys) {
  constexpr int rotation = rotations[Round % 8];
  first += second;
  second = (second << rotation | second >> (32 - rotation)) ^ first;
  if constexpr (Round % 4 == 3) {
    constexpr std::uint32_t injection = Round / 4 + 1;
    first += keys[injection % 3];
    second += keys[(injection + 1) % 3] + injection;
  }
  if constexpr (Round + 1 < rounds) run_rounds<Round + 1>(first, second, keys);
}

/// Replaces the two words of a counter with its random words.
template <Words W>
[[gnu::always_inline]] constexpr void encrypt(W& first, W& second, std::uint32_t key0, std::uint32_t key1) {
  first += key0;
  second += key1;
  run_rounds<0>(first, second, {key0, key1, key0 ^ key1 ^ key_parity});
}

}  // namespace quern::detail::threefry
