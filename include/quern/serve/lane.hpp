// The jobs of one served model: feeds them to its Generator, and confines a failure to the job that caused it.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "quern/serve/catalog.hpp"
#include "quern/serve/job.hpp"

namespace quern::detail::serve {

class Lane {
 public:
  /// `pending` falls by one for each text that ends, before its reader hears of that.
  Lane(const ServedModel& model, const ServerOptions& options, std::atomic<Index>& pending)
      : model_(model), options_(options), pending_(pending) {}

  bool busy() const { return !texts_.empty(); }

  void start(const std::shared_ptr<Job>& job) {
    const Order& order = job->order;
    Index text = 0;
    try {
      for (; text < order.texts(); ++text) {
        Text& started = texts_[model_.generator->submit(order.prompts[text / order.n], options_of(job, text))];
        started = {job, text};
      }
    } catch (const std::exception& error) {
      pending_ -= order.texts() - text;
      job->fail({dynamic_cast<const InputError*>(&error) != nullptr ? 400 : 500, error.what()});
    }
  }

  void step() {
    try {
      model_.activate();
    } catch (const std::exception& error) {
      note(error);
      fail_all({500, last_failure_});
    }
    try {
      for (Generation& result : model_.generator->step()) finish(std::move(result));
      // Every text that a failure cancelled has now come back, so the failures that remain are the model's own.
      if (unexplained_failures_ > retries) fail_longest();
    } catch (const std::exception& error) {
      note(error);
      if (++unexplained_failures_ > std::ssize(texts_) + retries) fail_longest();
    }
    if (texts_.empty()) unexplained_failures_ = 0;
    for (const auto& [request, text] : texts_) text.job->publish();
  }

  void fail_all(const ApiError& error) {
    for (const auto& [request, text] : texts_) text.job->fail(error);
  }

 private:
  static constexpr Index retries = 1;

  struct Text {
    std::shared_ptr<Job> job;
    Index index = 0;
  };

  static GenerateOptions options_of(const std::shared_ptr<Job>& job, Index text) {
    GenerateOptions options = job->order.options;
    options.seed += text % job->order.n;
    options.should_stop = [job] { return job->is_cancelled(); };
    options.on_text = [job, text](std::string_view piece) {
      job->update(text, [&](Progress& progress) { progress.text += piece; });
    };
    // A token that completes no text still shows that the job has left the queue.
    options.on_token = [job, text](TokenId) { job->update(text, [](Progress&) {}); };
    if (options.top_scores) {
      options.on_scores = [job, text](const TokenScores& scores) {
        job->update(text, [&](Progress& progress) { progress.scores.push_back(scores); });
      };
    }
    if (!options.on_logits) return options;
    // An exception that reached the Generator would cost every text its cache.
    options.on_logits = [job, hook = std::move(options.on_logits)](auto drawn, std::span<float> logits) {
      try {
        hook(drawn, logits);
        require(std::ranges::any_of(logits, [](float logit) { return logit != no_logit; }),
                "no token can continue the reply within its schema");
      } catch (const std::exception& error) {
        job->fail({500, error.what()});
        std::ranges::fill(logits, 0);
      }
    };
    return options;
  }

  void finish(Generation result) {
    const Text text = std::move(texts_.extract(result.request).mapped());
    --pending_;
    if (result.finish != FinishReason::cancelled) return text.job->finish(text.index, std::move(result));
    // Either its job was cancelled, or its own sampling failed.
    unexplained_failures_ = std::max<Index>(unexplained_failures_ - 1, 0);
    if (!text.job->is_cancelled()) text.job->fail({500, last_failure_});
  }

  void note(const std::exception& error) {
    last_failure_ = error.what();
    if (options_.on_error) options_.on_error(message(model_.name, ": ", last_failure_));
  }

  /// A pass that fails names no text. It has probably run out of memory, which the longest prompt needs most of.
  void fail_longest() {
    const auto length = [](const auto& entry) {
      const auto& [job, index] = entry.second;
      return job->is_cancelled() ? 0 : job->order.prompts[index / job->order.n].size();
    };
    if (!texts_.empty()) std::ranges::max_element(texts_, {}, length)->second.job->fail({500, last_failure_});
    unexplained_failures_ = 0;
  }

  const ServedModel& model_;
  const ServerOptions& options_;
  std::atomic<Index>& pending_;
  std::map<Index, Text> texts_;  // by the Generator's number for the request
  Index unexplained_failures_ = 0;
  std::string last_failure_;
};

}  // namespace quern::detail::serve
