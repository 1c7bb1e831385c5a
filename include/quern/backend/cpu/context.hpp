// What every kernel of the Cpu backend is given: threads and temporary memory.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "quern/backend/cpu/isa.hpp"
#include "quern/backend/cpu/read_ahead.hpp"
#include "quern/backend/host/memory_pool.hpp"
#include "quern/core/thread_pool.hpp"

namespace QUERN_CPU_NAMESPACE {

struct Context {
  ThreadPool threads;
  MemoryPool& memory;
  std::shared_ptr<HostBuffer> packing{};  // The matrix product's panels, which stay so that they stay in the cache.
  ReadAhead read_ahead{};

  /// An uninitialised array from the pool.
  Array temporary(DType dtype, const Shape& shape) {
    return {memory.allocate(bytes_of(dtype, shape.size())), dtype, shape};
  }
};

/// Uninitialised, aligned floats from the pool: `count` for each worker.
class Scratch {
 public:
  Scratch(Context& context, Index count) : Scratch(context, count, context.threads.size()) {}
  Scratch(Context& context, Index count, Index shares)
      : stride_(round_up(count, MemoryPool::alignment / Index{sizeof(float)})),
        array_(context.temporary(DType::f32, {shares, stride_})) {}

  float* operator[](Index share) const { return host_data<float>(array_) + share * stride_; }

 private:
  Index stride_;
  Array array_;
};

/// A task of this many elements outweighs the cost of handing it to a thread.
inline constexpr Index task_elements = Index{1} << 14;

/// How many items, of `elements` each, make a task.
constexpr Index items_per_task(Index elements) {
  return std::max<Index>(task_elements / std::max<Index>(elements, 1), 1);
}

/// Calls body(first, last, worker) on ranges of `grain` items. The ranges depend on the sizes alone, never on the
/// thread count, which keeps every sum's order, and so its bits, the same.
template <std::invocable<Index, Index, int> Body>
void for_each_range(Context& context, Index count, Index grain, const Body& body) {
  // A thread takes several neighbouring ranges at a time, so that the processor's prefetching gets into its stride.
  const Index ranges = ceil_div(count, grain);
  const Index stretch = grain * std::max<Index>(ranges / (Index{8} * context.threads.size()), 1);
  context.threads.for_each(ceil_div(count, stretch), [&](Index task, int worker) {
    const Index end = std::min(count, (task + 1) * stretch);
    for (Index first = task * stretch; first < end; first += grain) body(first, std::min(first + grain, end), worker);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
