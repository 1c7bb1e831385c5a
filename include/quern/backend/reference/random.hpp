// Random tensors and dropout.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "quern/backend/reference/elements.hpp"
#include "quern/core/threefry.hpp"
#include "quern/tensor/kernels/random.hpp"

namespace quern::detail::reference {

inline std::uint32_t random_word(const Array& state, Index at) {
  const auto* words = host_data<std::uint32_t>(state);
  std::array pair{words[2] + static_cast<std::uint32_t>(at / 2), words[3]};
  threefry::encrypt(pair[0], pair[1], words[0], words[1]);
  return pair[at % 2];
}

inline double random_uniform(const Array& state, Index at) { return (random_word(state, at) >> 8) * 0x1p-24; }

/// The length of the pair of normal values that an element belongs to.
inline double normal_radius(const Array& state, Index at) {
  return std::sqrt(-2 * std::log(1 - random_uniform(state, at - at % 2)));
}

inline double random_value(const kernel::RandomFill& work, Index at) {
  using Kind = kernel::RandomFill::Kind;
  if (work.kind == Kind::bits) return random_word(work.state, at);
  if (work.kind == Kind::uniform) return random_uniform(work.state, at);
  if (work.kind == Kind::bernoulli) return random_uniform(work.state, at) < work.probability ? 1 : 0;
  const double angle = 2 * std::numbers::pi * (random_uniform(work.state, at | 1) - 0.5);
  return normal_radius(work.state, at) * (at % 2 == 0 ? std::cos(angle) : std::sin(angle));
}

inline void execute(const kernel::RandomFill& work) {
  for (Index at = 0; at < work.out.size(); ++at) store(work.out, at, random_value(work, at));
}

inline void execute(const kernel::Dropout& work) {
  for (Index at = 0; at < work.x.size(); ++at)
    store(work.out, at, random_uniform(work.state, at) < work.rate ? 0 : load(work.x, at) * work.scale);
}

}  // namespace quern::detail::reference
