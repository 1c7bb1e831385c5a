// Hugging Face rotates element i of a head with element i + head_size / 2, and some of llama.cpp's architectures rotate
// neighbours. Their query and key projections have their rows in another order.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "quern/core/index.hpp"

namespace quern::detail {

/// Puts the rows in GGUF's order or, if `back`, in Hugging Face's.
inline std::vector<std::byte> reorder_rotary_rows(std::span<const std::byte> bytes, Index rows, Index head_size,
                                                  bool back = false) {
  const Index row_bytes = std::ssize(bytes) / rows;
  std::vector<std::byte> reordered(bytes.size());
  for (Index paired = 0; paired < rows; ++paired) {
    const Index place = paired % head_size, split = paired - place + place / 2 + place % 2 * (head_size / 2);
    std::memcpy(&reordered[(back ? split : paired) * row_bytes], &bytes[(back ? paired : split) * row_bytes],
                row_bytes);
  }
  return reordered;
}

}  // namespace quern::detail
