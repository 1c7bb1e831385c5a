// Bounds the time and memory of compiling a schema, which may come from a server's client.
#pragma once

#include <cstddef>

#include "quern/core/error.hpp"

namespace quern::detail::grammar {

class Budget {
 public:
  /// A step is about one comparison of two values, or eight bytes of memory.
  void spend(std::size_t steps) {
    require(steps <= left_, "it is too complex to enforce");
    left_ -= steps;
  }

 private:
  std::size_t left_ = 12'000'000;
};

}  // namespace quern::detail::grammar
