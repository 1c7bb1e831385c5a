// Where a backend's random ops are in their stream, and whether dropout is on.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <utility>

#include "quern/core/random.hpp"

namespace quern::detail {

struct RandomState {
  Random stream{0};
  std::uint64_t draws = 0;  // each random op takes one, as its key
  bool is_training = true;
  std::optional<std::uint64_t> block_key{};  // in a block kernel's gradient rule, the key of its call

  std::uint64_t next_key() { return stream.bits_at(draws++); }
};

/// Gives a variable another value while it lives.
template <std::movable T>
class [[nodiscard]] Replaced {
 public:
  Replaced(T& variable, T value) : variable_(variable), earlier_(std::exchange(variable, std::move(value))) {}
  Replaced(const Replaced&) = delete;
  Replaced& operator=(const Replaced&) = delete;
  ~Replaced() { variable_ = std::move(earlier_); }

 private:
  T& variable_;
  T earlier_;
};

}  // namespace quern::detail
