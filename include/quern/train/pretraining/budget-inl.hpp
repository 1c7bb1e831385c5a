// The definitions for budget.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "quern/core/compiled.hpp"
#include "quern/train/pretraining/budget.hpp"
#include "quern/train/training_bytes.hpp"

namespace quern {
namespace detail {

/// The weights that a token is multiplied by. The time of a step is about proportional to them.
inline double multiplied_weights(const DecoderConfig& config) {
  const DecoderCounts counts(config, {.rank = 0});
  const auto used = static_cast<double>(config.experts.per_token), all = static_cast<double>(config.experts.count);
  return counts.hidden + counts.head - (all > 0 ? counts.experts * (1 - used / all) : 0);
}

/// The tokens at which a model of so many weights is the best use of the time. A text is worth about four passes, so a
/// short one gets a larger model, but never one with more weights than tokens.
inline double suitable_tokens(double weights, double data_tokens) {
  const double per_weight = std::min(4 * std::pow(weights / 2e6, 0.25), 12.0);
  return std::max(std::min(per_weight * weights, 4 * data_tokens), weights);
}

/// A longer run gains by a larger batch. It is a power of two on each rank, which divides into equal micro-batches.
inline Index suitable_batch(const Budget& budget, double tokens) {
  const double step_tokens = std::max(1.2 * std::sqrt(tokens), 1024.0);
  const double rows = step_tokens / static_cast<double>(budget.length * budget.ranks);
  return budget.batch.value_or(budget.ranks << std::lround(std::clamp(std::log2(rows), 0.0, 20.0)));
}

/// `work` is the tokens times the multiplied weights that the time allows.
inline Index suitable_layers(const Budget& budget, double work) {
  if (budget.layers) return *budget.layers;
  const auto excess = [&](const DecoderConfig& model) {
    const double weights = multiplied_weights(model);
    return std::abs(std::log(work / weights / suitable_tokens(weights, static_cast<double>(budget.training_tokens))));
  };
  constexpr Index most = 128;
  Index layers = 1;
  for (; layers < most; ++layers) {
    const DecoderConfig larger = budget.model(layers + 1);
    if (excess(larger) >= excess(budget.model(layers)) || (budget.fits && !budget.fits(larger))) break;
  }
  return layers;
}

inline double seconds_for(Index steps, const Budget& budget, const Pace& pace) {
  const Index sampled = budget.sampled_steps ? budget.sampled_steps(steps) : 0;
  return static_cast<double>(sampled) * pace.sampled_step.value_or(pace.step) +
         static_cast<double>(steps - sampled) * pace.step;
}

QUERN_INLINE double usual_time(std::vector<double> times) {
  std::ranges::sort(times);
  const double median = times.at((times.size() - 1) / 2);
  std::erase_if(times, [&](double time) { return time > 3 * median; });
  return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
}

/// Validation gets about 4% of the time, unless the budget says how often and how much to validate.
inline void plan_steps(const Budget& budget, const Pace& pace, BudgetPlan& plan) {
  constexpr Index usual_evaluations = 4;
  const double left = budget.seconds - budget.spent();
  const double affordable = pace.validated_token > 0 ? 0.01 * budget.seconds / pace.validated_token : 0;
  plan.eval_tokens = budget.eval_tokens.value_or(static_cast<Index>(std::clamp(affordable, 1.0, 0x1p17)));
  const Index scored =
      plan.eval_tokens > 0 ? std::min(plan.eval_tokens, budget.validation_tokens) : budget.validation_tokens;
  const double evaluation = pace.validated_token * static_cast<double>(scored);
  const auto fits = [&](Index steps) {
    const Index every = budget.eval_every.value_or(ceil_div(steps, usual_evaluations));
    const auto evaluations = static_cast<double>(every > 0 ? ceil_div(steps, every) : 1);
    return seconds_for(steps, budget, pace) + evaluations * evaluation <= left;
  };
  plan.steps = 1;
  for (Index stride = Index{1} << 30; stride > 0; stride /= 2) plan.steps += fits(plan.steps + stride) ? stride : 0;
  plan.eval_every = budget.eval_every.value_or(ceil_div(plan.steps, usual_evaluations));
}

}  // namespace detail

QUERN_INLINE BudgetPlan plan_budget(const Budget& budget) {
  using namespace detail;
  require(budget.seconds > 0 && std::isfinite(budget.seconds), "a budget must be a positive time, not ",
          budget.seconds);
  require(budget.length >= 1 && budget.training_tokens >= 1 && budget.ranks >= 1 && budget.model && budget.measure &&
              budget.spent,
          "a budget needs the length, the training tokens, and the functions model, measure and spent");
  const auto measure = [&](const BudgetPlan& plan, double seconds) {
    const Pace pace = budget.measure(budget.model(plan.layers), plan.batch, seconds);
    require(pace.step > 0 && std::isfinite(pace.step), "a step cannot take ", pace.step, " seconds");
    return pace;
  };
  // A larger model uses the machine better, so each guess is timed in turn, until one suggests itself or an earlier
  // one.
  BudgetPlan plan{.layers = budget.layers.value_or(1), .batch = suitable_batch(budget, 0)};
  for (std::set<Index> tried; tried.insert(plan.layers).second;) {
    const Pace pace = measure(plan, std::min(0.002 * budget.seconds, 2.0));
    const double step = seconds_for(1000, budget, pace) / 1000, left = budget.seconds - budget.spent();
    const double tokens = std::max(left / step, 1.0) * static_cast<double>(plan.batch * budget.length);
    const double work = tokens * multiplied_weights(budget.model(plan.layers));
    plan.layers = suitable_layers(budget, work);
    plan.batch = suitable_batch(budget, work / multiplied_weights(budget.model(plan.layers)));
  }
  plan_steps(budget, measure(plan, std::min(0.02 * budget.seconds, 60.0)), plan);
  return plan;
}

}  // namespace quern
