// The log-probabilities of many samples, in batches that make the most of the starts they share.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "quern/models/prefix_tree.hpp"
#include "quern/models/scoring.hpp"

namespace quern {

/// Of all the labels of one sample.
struct Score {
  double log_probability = 0;
  Index tokens = 0;
};

struct ScoreOptions {
  Index batch_tokens = 2048;  ///< about how many a forward pass computes; a row is never split
  std::function<void(Index done, Index rows)> on_progress{};
};

/// Scores the samples of each row, such as a question with each of its choices. A start that they share with each
/// other, or with the rows around them, is read once for the whole batch.
template <ScoringModel M>
std::vector<std::vector<Score>> score_rows(const M& model, Index rows,
                                           const std::function<std::vector<Sample>(Index row)>& samples_of,
                                           const ScoreOptions& options = {}) {
  constexpr Index repeats_per_token = 8;  // They cost little time, but some memory.
  const NoGradients no_gradients(model.backend());
  std::vector<std::vector<Score>> scores;
  while (std::ssize(scores) < rows) {
    const Index first = std::ssize(scores);
    std::vector<Sample> batch;
    for (Index distinct = 0, all = 0; std::ssize(scores) < rows;) {
      std::vector<Score>& own = scores.emplace_back();
      for (Sample& sample : samples_of(std::ssize(scores) - 1)) {
        own.push_back({0, supervised(sample)});
        all += std::ssize(sample.inputs);
        distinct +=
            std::ssize(sample.inputs) - (batch.empty() ? 0 : detail::shared_length(batch.back().inputs, sample.inputs));
        batch.push_back(std::move(sample));
      }
      const Index taken = std::ssize(scores) - first;
      if (std::max(distinct, all / repeats_per_token) * (taken + 1) > options.batch_tokens * taken) break;
    }
    const auto by_label = Op(model.backend()).cast(score_labels(model, batch), DType::f32);
    model.backend().end_step();
    const std::vector<float> values = by_label.to_vector();
    auto next = values.begin();
    for (std::vector<Score>& own : std::span(scores).subspan(first)) {
      for (Score& score : own) {
        score.log_probability = std::accumulate(next, next + score.tokens, 0.0);
        next += score.tokens;
        if (std::isnan(score.log_probability)) detail::fail<Error>("the model's log-probabilities are not finite");
      }
    }
    if (options.on_progress) options.on_progress(std::ssize(scores), rows);
  }
  return scores;
}

}  // namespace quern
