// Runs the served models on one thread, a step of each in turn, for jobs that any thread submits.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "quern/serve/lane.hpp"

namespace quern::detail::serve {

inline ApiError shutting_down() { return {503, "the server is shutting down", "shutting_down"}; }

class Engine {
 public:
  /// The arguments must outlive it.
  Engine(const ModelCatalog& catalog, const ServerOptions& options) : options_(options) {
    for (const ServedModel& model : catalog.models()) lanes_.emplace_back(model, options, pending_);
  }

  Index pending() const { return pending_; }

  bool is_draining() const {
    const std::lock_guard lock(mutex_);
    return deadline_.has_value();
  }

  /// Throws unless there is room for so many more texts.
  void require_room(Index texts) const {
    const std::lock_guard lock(mutex_);
    check_room(texts);
  }

  void submit(std::shared_ptr<Job> job) {
    const std::lock_guard lock(mutex_);
    const Index texts = job->order.texts();
    check_room(texts);
    arrivals_.push_back(std::move(job));
    pending_ += texts;
    woken_.notify_one();
  }

  /// Refuses new jobs from now on.
  void drain() {
    const std::lock_guard lock(mutex_);
    if (!deadline_) deadline_ = Clock::now() + duration_of(options_.limits.drain_seconds);
    woken_.notify_one();
  }

  /// Returns once it has drained.
  void run() {
    while (true) {
      if (options_.should_stop && options_.should_stop()) drain();
      std::unique_lock lock(mutex_);
      if (std::ranges::none_of(lanes_, &Lane::busy)) {
        woken_.wait_for(lock, std::chrono::milliseconds(100), [&] { return !arrivals_.empty() || deadline_; });
        if (deadline_ && arrivals_.empty()) return;
      }
      const std::vector<std::shared_ptr<Job>> arrivals = std::exchange(arrivals_, {});
      const bool is_late = deadline_ && Clock::now() >= *deadline_;
      lock.unlock();
      for (const std::shared_ptr<Job>& job : arrivals) lanes_[job->order.model].start(job);
      for (Lane& lane : lanes_) {
        if (is_late) lane.fail_all(shutting_down());
        if (lane.busy()) lane.step();
      }
    }
  }

 private:
  void check_room(Index texts) const {
    const Index limit = options_.limits.pending;
    if (deadline_) throw shutting_down();
    if (texts > limit)
      throw ApiError(400, message("the request asks for ", texts, " texts, but the limit is ", limit), {}, "n");
    if (pending_ + texts > limit) throw ApiError(503, "the server's queue is full; try again later", "queue_full");
  }

  const ServerOptions& options_;
  std::atomic<Index> pending_ = 0;
  std::vector<Lane> lanes_;
  mutable std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::shared_ptr<Job>> arrivals_;
  std::optional<Clock::time_point> deadline_;  // of the draining
};

}  // namespace quern::detail::serve
