// Prefetching the next block of a block kernel while this one's ops run, so that memory and arithmetic overlap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "quern/backend/cpu/isa.hpp"
#include "quern/core/shape.hpp"

namespace QUERN_CPU_NAMESPACE {

class ReadAhead {
 public:
  /// Drops what is left, and sets the pace at which the last block's steps would have covered as many bytes.
  void next_block() {
    lines_per_step_ = std::min(ceil_div(bytes_ / line, std::max<Index>(steps_, 1)), most_lines);
    runs_.clear();
    bytes_ = steps_ = 0;
  }

  void add(std::span<const std::byte> run) {
    if (bytes_ + std::ssize(run) > most_bytes) return;
    runs_.push_back(run);
    bytes_ += std::ssize(run);
  }

  /// Kernels call it between small steps of their work. Outside a block kernel it only reads, so threads can share it.
  void step() {
    if (bytes_ == 0) return;
    ++steps_;
    if (runs_.empty()) return;
    std::span<const std::byte>& run = runs_.back();
    const Index count = std::min<Index>(lines_per_step_ * line, std::ssize(run));
    for (Index at = 0; at < count; at += line) __builtin_prefetch(run.data() + at, 0, 2);
    run = run.subspan(count);
    if (run.empty()) runs_.pop_back();
  }

 private:
  static constexpr Index line = 64;
  static constexpr Index most_lines = 32;         // More at once would stall until the first had arrived.
  static constexpr Index most_bytes = 256 << 10;  // More would push the present block out of the cache.

  std::vector<std::span<const std::byte>> runs_;
  Index bytes_ = 0, steps_ = 0, lines_per_step_ = 0;
};

}  // namespace QUERN_CPU_NAMESPACE
