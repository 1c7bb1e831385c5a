// Making batches on a background thread, ahead of their use.
#pragma once

#include <concepts>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>

#include "quern/core/index.hpp"

namespace quern {

/// Where a Prefetcher starts, and how far ahead it runs.
struct PrefetchOptions {
  Index first = 0;
  Index depth = 4;
};

/// Calls make(first), make(first + 1) and so on, on a thread of its own, and hands the results out in that order. They
/// are what the same calls would give in the foreground. An exception comes out when its turn does, and ends the run.
template <std::movable Item>
class Prefetcher {
 public:
  explicit Prefetcher(std::function<Item(Index)> make, const PrefetchOptions& options = {})
      : make_(std::move(make)), options_(options) {
    detail::require(options.depth >= 1, "the prefetch depth must be at least 1, not ", options.depth);
    thread_ = std::thread([this] { run(); });
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits for the call in progress.
  ~Prefetcher() {
    change([&] { stopping_ = true; });
    thread_.join();
  }

  Item next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || failure_; });
    if (ready_.empty()) std::rethrow_exception(failure_);
    Item item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  void run() {
    try {
      for (Index index = options_.first; wait_for_room(); ++index) {
        Item item = make_(index);
        change([&] { ready_.push_back(std::move(item)); });
      }
    } catch (...) {
      change([&] { failure_ = std::current_exception(); });
    }
  }

  bool wait_for_room() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || std::ssize(ready_) < options_.depth; });
    return !stopping_;
  }

  template <std::invocable Change>
  void change(const Change& apply) {
    const std::scoped_lock lock(mutex_);
    apply();
    changed_.notify_all();
  }

  std::function<Item(Index)> make_;
  PrefetchOptions options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> ready_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

template <std::invocable<Index> Make>
Prefetcher(Make, PrefetchOptions = {}) -> Prefetcher<std::invoke_result_t<Make, Index>>;

}  // namespace quern
