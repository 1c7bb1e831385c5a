// Fused kernels that draw random numbers. Their `state` is u32 [4]: a key and a counter, of two words each. Elements 2i
// and 2i + 1 get the two words that Threefry gives once i is added to the counter's first word. A word's uniform value,
// u, is its top 24 bits over 2^24.
#pragma once

#include <cstdint>
#include <string_view>

#include "quern/tensor/array.hpp"

namespace quern::kernel {

/// Fills an array with random values.
struct RandomFill {
  static constexpr std::string_view name = "random_fill";
  enum class Kind : std::uint8_t {
    bits,      // u32: the word
    uniform,   // f32: u
    normal,    // f32: from a pair u, v, the cosine and then the sine of 2 pi (v - 1/2), times sqrt(-2 log(1 - u))
    bernoulli  // boolean: u < probability
  };
  Kind kind{};
  Array out{}, state{};
  float probability = 0;
};

/// out = 0 where u < rate, and else x times `scale`. It is its own gradient, so no mask is kept. `out` may be `x`.
struct Dropout {
  static constexpr std::string_view name = "dropout";
  Array out{}, x{}, state{};
  float rate = 0;
  double scale = 1;
};

}  // namespace quern::kernel
