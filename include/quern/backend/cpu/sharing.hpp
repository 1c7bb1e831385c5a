// Sharing a pass over weights among threads. No sum crosses items, so the threads cannot affect its bits.
#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <optional>
#include <span>
#include <vector>

#include "quern/backend/cpu/gemm/gemm.hpp"

namespace QUERN_CPU_NAMESPACE {

/// Where each worker's floats start.
struct WorkerFloats {
  float* base;
  Index stride;

  float* operator[](int worker) const { return base + worker * stride; }
};

/// Uninitialised floats for each worker, in its packing space if they fit. That stays in the worker's own cache,
/// whereas memory from the pool has to be fetched from whichever core used it last.
class WarmScratch {
 public:
  WarmScratch(Context& context, Index count) {
    if (count <= packing_floats) {
      floats_ = {PackingSpace(context)[0], packing_floats};
    } else {
      floats_ = {pooled_.emplace(context, count)[0], round_up(count, line_floats)};
    }
  }

  WorkerFloats floats() const { return floats_; }

 private:
  std::optional<Scratch> pooled_;
  WorkerFloats floats_{};
};

/// Reading fewer bytes takes less time than calling on a thread.
inline constexpr Index least_shared_bytes = Index{16} << 10;

/// Calls body(items, worker) on ranges that share out `count` items, each as much work as reading `bytes`. A range is
/// long, since the weights at its start arrive unforeseen.
template <std::invocable<Range, int> Body>
void share_out(Context& context, Index count, Index bytes, const Body& body) {
  constexpr Index longest = Index{256} << 10;
  const Index even = round_up(ceil_div(count * bytes, longest), context.threads.size());
  const Index parts = std::min({even, ceil_div(count * bytes, least_shared_bytes), count});
  context.threads.for_each(parts, [&](Index part, int worker) { body(part_of(count, 1, parts, part), worker); });
}

/// One thread's items of a stream: its own range in order, and then what is left of its next few neighbours'.
class StreamShare {
 public:
  struct alignas(128) Lane {
    std::atomic<Index> next;
    Index last;
  };

  StreamShare(std::span<Lane> all, Index own)
      : lanes_(all), lane_(own), lanes_left_(std::min<Index>(std::ssize(all), 4)) {}

  Index first() const { return lanes_[lane_].next.load(std::memory_order_relaxed); }

  /// False when there is none left.
  bool take(Index& item) {
    for (; lanes_left_ > 0; --lanes_left_, lane_ = lane_ + 1 == std::ssize(lanes_) ? 0 : lane_ + 1) {
      item = lanes_[lane_].next.fetch_add(1, std::memory_order_relaxed);
      if (item < lanes_[lane_].last) return true;
    }
    return false;
  }

  /// Takes half of what is left in a range. Taking waits for every load and store so far, which short items cannot
  /// afford.
  bool take(Range& items) {
    for (; lanes_left_ > 0; --lanes_left_, lane_ = lane_ + 1 == std::ssize(lanes_) ? 0 : lane_ + 1) {
      const Index last = lanes_[lane_].last, left = last - first();
      if (left <= 0) continue;
      const Index count = std::clamp<Index>(left / 2, 1, 32);
      items.first = lanes_[lane_].next.fetch_add(count, std::memory_order_relaxed);
      items.last = std::min(items.first + count, last);
      if (items.first < last) return true;
    }
    return false;
  }

 private:
  std::span<Lane> lanes_;
  Index lane_, lanes_left_;
};

/// Calls body(share, worker) on each thread that is worth calling on, for `count` items of `bytes` each. It suits a
/// pass of microseconds: each thread has one unbroken stream, and yet none waits for one that started late or runs
/// slowly.
template <std::invocable<StreamShare&, int> Body>
void share_stream(Context& context, Index count, Index bytes, const Body& body) {
  const Index parts = std::min<Index>({context.threads.size(), ceil_div(count * bytes, least_shared_bytes), count});
  std::vector<StreamShare::Lane> all(parts);
  for (Index part = 0; part < parts; ++part) {
    const Range items = part_of(count, 1, parts, part);
    all[part].next.store(items.first, std::memory_order_relaxed);
    all[part].last = items.last;
  }
  // A copy, since each reference that a worker follows is one more wait for this core's cache.
  context.threads.for_each(parts, [shared = std::span(all), body](Index part, int worker) {
    StreamShare share(shared, part);
    if (share.first() < shared[part].last) body(share, worker);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
