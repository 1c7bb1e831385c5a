// Evaluating a model by checking what it writes.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "quern/eval/estimate.hpp"
#include "quern/eval/rewards.hpp"

namespace quern {

struct ReplyOptions {
  GenerateOptions sampling{.max_tokens = 256, .temperature = 0};
  std::function<void(Index done, Index rows)> on_progress{};
};

struct ReplyResult {
  std::string text{};
  std::vector<std::string> answers{};
  bool is_finished = false;
  std::vector<double> scores{};  ///< one for each reward
};

struct ReplyResults {
  std::vector<Estimate> means{};  ///< one for each reward
  std::vector<ReplyResult> rows{};
};

/// Has the generator reply once to each prompt, and scores the replies, as with `reward_named("exact_match")`.
inline ReplyResults evaluate_replies(Generator& generator, const ExampleSet<Prompt>& prompts,
                                     const std::vector<Reward>& rewards, const ReplyOptions& options = {}) {
  constexpr Index round = 256;  // A reward that fails does so early.
  ReplyResults results;
  std::vector<std::vector<double>> scores(rewards.size());
  for (Index first = 0; first < prompts.size(); first += round) {
    std::vector<CompletionRequest> requests;
    for (Index row = first; row < std::min(first + round, prompts.size()); ++row)
      requests.push_back({prompts[row], Random(options.sampling.seed).bits_at(row)});
    const std::vector<Completion> completions = complete(generator, requests, 1, options.sampling, [&](Index done) {
      if (options.on_progress) options.on_progress(first + done, prompts.size());
    });
    for (const Completion& one : completions) results.rows.push_back({one.text, one.prompt->answers, one.is_finished});
    for (std::size_t kind = 0; kind < rewards.size(); ++kind) {
      for (Index row = first; const double score : apply_reward(rewards[kind], completions))
        results.rows[row++].scores.push_back(scores[kind].emplace_back(score));
    }
  }
  for (const std::vector<double>& values : scores) results.means.push_back(estimate_mean(values));
  return results;
}

}  // namespace quern
