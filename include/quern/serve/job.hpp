// One request's texts, on their way between the thread of its connection and the engine's.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/request.hpp"
#include "quern/serve/api_error.hpp"
#include "quern/serve/options.hpp"

namespace quern::detail::serve {

struct Order {
  Index model = 0;  ///< its place in the catalog
  std::vector<std::vector<TokenId>> prompts{};
  Index n = 1;  ///< texts for each prompt, whose seeds rise by one
  GenerateOptions options{};
  bool streams = false;

  Index texts() const { return std::ssize(prompts) * n; }
};

/// What is new of one text.
struct Progress {
  std::string text{};
  std::vector<TokenScores> scores{};
  std::optional<Generation> result{};
};

/// The engine never waits for the reader: what has not been taken piles up here, within the order's `max_tokens`.
class Job {
 public:
  explicit Job(Order given) : order(std::move(given)), news_(order.texts()), unfinished_(order.texts()) {}

  const Order order;

  void cancel() { is_cancelled_ = true; }
  bool is_cancelled() const { return is_cancelled_; }

  /// Waits for `publish`, or so long at most. Gives an entry for each text, or none if nothing is new.
  std::vector<Progress> take(Clock::duration patience) {
    std::unique_lock lock(mutex_);
    published_.wait_for(lock, patience, [&] { return is_worth_waking(); });
    if (error_) throw error_->unshared();
    return std::exchange(has_news_, false) ? std::exchange(news_, std::vector<Progress>(news_.size()))
                                           : std::vector<Progress>();
  }

  // The rest is for the engine.

  template <std::invocable<Progress&> Change>
  void update(Index text, const Change& change) {
    const std::lock_guard lock(mutex_);
    change(news_[text]);
    has_news_ = true;
  }

  void finish(Index text, Generation result) {
    update(text, [&](Progress& progress) {
      progress.result = std::move(result);
      --unfinished_;
    });
    publish();
  }

  void fail(const ApiError& error) {
    update(0, [&](Progress&) {
      if (!error_) error_ = error.unshared();
    });
    cancel();
    publish();
  }

  /// Called between steps, so that no reader takes a core from the sampling.
  void publish() {
    std::unique_lock lock(mutex_);
    if (!is_worth_waking()) return;
    lock.unlock();
    published_.notify_one();
  }

 private:
  bool is_worth_waking() const { return error_ || (has_news_ && (order.streams || unfinished_ == 0)); }

  std::atomic<bool> is_cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable published_;
  std::vector<Progress> news_;
  Index unfinished_;
  bool has_news_ = false;
  std::optional<ApiError> error_;
};

}  // namespace quern::detail::serve
