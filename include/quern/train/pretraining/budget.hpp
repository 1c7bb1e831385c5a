// Fitting a run into a length of time: the model's size, the batch and the steps, from steps that are timed.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "quern/models/decoder_config.hpp"
#include "quern/tensor/buckets.hpp"
#include "quern/train/train.hpp"

namespace quern {

/// How long a model takes, in seconds.
struct Pace {
  double step = 0;
  double validated_token = 0;
  std::optional<double> sampled_step{};  ///< with a sampled softmax
};

/// What plan_budget must work with. A choice that is given stays.
struct Budget {
  double seconds = 0;
  Index length = 0;             ///< of a sequence
  Index training_tokens = 0;    ///< that the data has
  Index validation_tokens = 0;  ///< likewise
  Index ranks = 1;
  std::optional<Index> layers{}, batch{}, eval_every{}, eval_tokens{};

  /// The model that has so many layers.
  std::function<DecoderConfig(Index layers)> model{};
  /// Times its steps for about so many seconds, as `time_steps` does.
  std::function<Pace(const DecoderConfig& model, Index batch, double seconds)> measure{};
  /// How much of the time has been spent. All ranks must get the same from this, and from `measure`.
  std::function<double()> spent{};
  std::function<bool(const DecoderConfig& model)> fits{};  ///< in memory; optional
  std::function<Index(Index steps)> sampled_steps{};       ///< how many of a run's have a sampled softmax; optional
};

/// The last four are for TrainOptions.
struct BudgetPlan {
  Index layers = 0;
  Index batch = 0, steps = 0, eval_every = 0, eval_tokens = 0;
};

/// The run that should reach the lowest loss in the time that is left, validation included. It spends about 3% of the
/// time on measuring.
BudgetPlan plan_budget(const Budget& budget);

namespace detail {

/// The mean, without the steps that took thrice the median, as one does that compiles a new shape.
double usual_time(std::vector<double> times);

}  // namespace detail

/// Trains for about `seconds`, and at least one step after the first, which allocates and compiles and is not counted.
/// The model and optimizer are spoilt for a real run. Every rank gets the pace of the first.
template <Model M, OptimizerFor<BackendOf<M>> O>
Pace time_steps(const M& model, O& optimizer, const std::type_identity_t<AnyObjective<M>>& objective,
                const TrainOptions& loop, double seconds) {
  constexpr std::size_t least_steps = CompilingBackend<BackendOf<M>> ? 3 : 1;
  std::vector<double> times;
  double total = 0;
  bool is_warm = false;
  const auto add = [&](const StepMetrics& step) {
    if (!std::exchange(is_warm, true)) return;
    total += times.emplace_back(step.seconds);
  };
  const TrainOptions trial{.steps = std::numeric_limits<std::int32_t>::max(),
                           .batch_size = loop.batch_size,
                           .micro_batch = loop.micro_batch,
                           .seed = loop.seed,
                           .prefetch = loop.prefetch,
                           .on_step = add,
                           .should_stop = [&] { return times.size() >= least_steps && total >= seconds; }};
  bool is_updating = false;
  detail::train_loop<M>(model, optimizer, {objective}, trial, is_updating);
  auto& ranks = detail::ranks_of(optimizer);
  Pace pace{detail::usual_time(times)};
  if (loop.validation && loop.validation->size() > 0) {
    const Index rows = detail::rows_of_micro_batch(loop, ranks.size());
    const Index count = std::min(rows * ranks.size(), loop.validation->size());
    for (int pass = 0; pass < 2; ++pass) {  // likewise
      const auto start = std::chrono::steady_clock::now();
      evaluate(model, SourceView(*loop.validation, 0, count, count), {.batch_size = rows}, ranks);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      pace.validated_token = taken.count() / static_cast<double>(count * loop.validation->sequence_length());
    }
  }
  return gather_values(ranks, pace)[0];
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/pretraining/budget-inl.hpp"
#endif
