// The settings of the Cpu backend.
#pragma once

#include "quern/core/thread_pool.hpp"

namespace quern {

/// The threads and memory that a Cpu may use.
struct CpuOptions {
  int threads = 0;         ///< 0 for every available core; 1 starts no thread
  Executor executor{};     ///< runs the work on a host program's threads instead
  Index memory_limit = 0;  ///< in bytes, 0 for none; passing it throws OutOfMemoryError
  bool profile = false;    ///< times every kernel, for Cpu::profile
};

}  // namespace quern
