// The training loop.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "quern/data/sampling/prefetcher.hpp"
#include "quern/data/sources/source_view.hpp"
#include "quern/optim/step.hpp"
#include "quern/train/evaluate.hpp"
#include "quern/train/loss_monitor.hpp"
#include "quern/train/metrics.hpp"
#include "quern/train/step_terms.hpp"

namespace quern {

/// The loss or gradient was not finite in too many steps in a row, or the run ended with a model that is not finite.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

/// How long train runs, on which batches, and whom it tells.
struct TrainOptions {
  Index steps = 0;         ///< the optimizer's count of steps at which to end; must be given
  Index batch_size = 8;    ///< sequences a step, over all ranks
  Index micro_batch = 0;   ///< sequences a forward pass, which bounds the memory; 0 for all of this rank's
  std::uint64_t seed = 0;  ///< of the order of the data, and of dropout
  bool prefetch = false;   ///< reads batches ahead on a thread of its own, for data on slow storage
  std::optional<AnySampleSource> validation{};
  Index eval_every = 0;              ///< steps between evaluations, or 0 for none but the one after the last step
  Index eval_tokens = 1 << 17;       ///< about the most that one looks at, evenly spread; 0 for all
  bool evaluate_first = false;       ///< also before the first step, for that step's initial_val_loss
  Index max_skipped_steps = 10;      ///< so many in a row throw DivergenceError
  std::function<void()> on_start{};  ///< called once the options and data have been checked
  std::function<void(const StepMetrics& metrics)> on_step{};
  /// Asked before each step. If it is true on any rank, all stop, and a later call of `train` goes on from there.
  std::function<bool()> should_stop{};
  std::function<void()> on_validation{};  ///< called before each evaluation, which may take a while
};

/// Steps the model's parameters on backend B.
template <class O, class B>
concept OptimizerFor = requires(O& optimizer) {
  { optimizer.step() } -> std::same_as<StepResult<B>>;
  { optimizer.steps() } -> std::convertible_to<Index>;
  optimizer.clear_gradients();
};

namespace detail {

/// An interval of 0 is never.
inline bool is_due(Index step, Index interval) { return interval > 0 && step % interval == 0; }

void check_train_options(const TrainOptions& options);

/// Each rank works out its own samples and when to talk. With other numbers, some samples would count twice and others
/// never, or one rank would evaluate while another steps.
template <Communicator C>
void require_same_loop(C& ranks, const TrainOptions& options, Index rows, Index sequences, Index to_validate) {
  require_same_on_ranks(ranks, "the number of steps", options.steps);
  require_same_on_ranks(ranks, "the batch size", options.batch_size);
  require_same_on_ranks(ranks, "the micro-batch size", rows);
  require_same_on_ranks(ranks, "the seed", options.seed);
  require_same_on_ranks(ranks, "the number of training sequences", sequences);
  require_same_on_ranks(ranks, "the number of sequences to evaluate", to_validate);
  require_same_on_ranks(ranks, "the number of steps between evaluations", options.eval_every);
  require_same_on_ranks(ranks, "evaluate_first", Index{options.evaluate_first});
  require_same_on_ranks(ranks, "max_skipped_steps", options.max_skipped_steps);
}

std::optional<SourceView<AnySampleSource>> validation_sample(const TrainOptions& options);

template <Model M>
bool has_finite_weights(const M& model) {
  std::vector<Tensor<BackendOf<M>>> weights;
  for (const auto& parameter : model.parameters()) {
    if (!parameter.frozen()) weights.push_back(parameter.master());
  }
  return std::isfinite(Op(model.backend()).global_norm(weights).item());
}

/// The end of a DivergenceError's message. The learning rate cannot be at fault before the first update.
template <Model M>
std::string divergence_advice(const M& model, bool has_updated) {
  if (has_updated) return "try a lower learning rate";
  const Op op(model.backend());
  for (const auto& parameter : model.parameters()) {
    if (!std::isfinite(op.max(op.abs(parameter.master())).item()))
      return message(parameter.name(), " was not finite before the first step");
  }
  return "no step has changed the weights, so the model overflows as it was given";
}

/// One step on `parts` micro-batches, which `next_batch` makes.
template <Model M, OptimizerFor<BackendOf<M>> O, std::invocable NextBatch>
StepMetrics take_step(const M& model, O& optimizer, Index parts, const NextBatch& next_batch, std::uint64_t seed,
                      bool& is_updating) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  auto& ranks = ranks_of(optimizer);
  StepTerms<BackendOf<M>> terms;
  for (Index part = 1; part <= parts; ++part) {
    // The stream follows from the step alone, so a resumed run draws the same numbers.
    const Random stream = Random(~seed).fork(optimizer.steps()).fork((part - 1) * ranks.size() + ranks.rank());
    const Replaced random(model.backend().random_state(),
                          RandomState{stream, 0, model.backend().random_state().is_training});
    const auto loss = model.loss(next_batch());
    if constexpr (requires { optimizer.overlap_next_backward(); }) {
      if (part == parts) optimizer.overlap_next_backward();
    }
    loss.backward();
    terms.add(loss);
    if (part < parts) model.backend().end_step();  // A traced program does not grow with the micro-batches.
  }
  is_updating = true;
  const auto result = optimizer.step();
  is_updating = false;
  return {.step = optimizer.steps(),
          .loss = result.loss.item(),
          .grad_norm = result.gradient_norm.item(),
          .tokens = result.tokens,
          .seconds = std::chrono::duration<double>(Clock::now() - start).count(),
          .lr_scale = result.lr_scale,
          .skipped = result.applied.item() == 0,
          .lr = result.lr,
          .terms = terms.means(ranks, result.tokens)};
}

/// What `train` does. If it throws, `is_updating` tells whether the weights may be half way through a step.
template <Model M, OptimizerFor<BackendOf<M>> O, SampleSource Source, PermutationPolicy Permutation>
StepMetrics train_loop(const M& model, O& optimizer, const Source& source, const Sampler<Permutation>& sampler,
                       const TrainOptions& options, bool& is_updating) {
  check_train_options(options);
  auto& ranks = ranks_of(optimizer);
  const Index vocab = model.vocab();
  const Index share = ceil_div(options.batch_size, ranks.size());
  const Index rows = options.micro_batch > 0 ? std::min(options.micro_batch, share) : share;
  const auto validation = validation_sample(options);
  require_same_loop(ranks, options, rows, source.size(), validation ? validation->size() : 0);
  check_ids_if_small(source, vocab);
  if (validation && !check_ids_if_small(*options.validation, vocab)) check_ids_if_small(*validation, vocab);
  if (options.on_start) options.on_start();

  const Index first_step = optimizer.steps();
  const Index parts = ceil_div(share, rows);
  const auto micro_batch = [&](Index number) {
    return training_batch(source, sampler,
                          {.micro_step = number % parts,
                           .batch_size = rows,
                           .rank = ranks.rank(),
                           .world_size = ranks.size(),
                           .sample_offset = (first_step + number / parts) * options.batch_size,
                           .sample_count = options.batch_size,
                           .vocab = vocab});
  };
  std::optional<Prefetcher<Batch>> prefetcher;
  if (options.prefetch) prefetcher.emplace(micro_batch);
  Index batches = 0;
  const auto next_batch = [&] { return prefetcher ? prefetcher->next() : micro_batch(batches++); };
  const auto validate = [&](bool due) -> std::optional<double> {
    if (!validation || !due) return std::nullopt;
    if (options.on_validation) options.on_validation();
    return evaluate(model, *validation, {.batch_size = rows}, ranks).loss;
  };

  optimizer.clear_gradients();
  StepMetrics metrics{.step = first_step};
  LossMonitor monitor(vocab);
  bool has_updated = first_step > 0;
  for (Index skipped = 0; metrics.step < options.steps;) {
    if (on_any_rank(ranks, options.should_stop && options.should_stop())) break;
    const std::optional<double> initial_val_loss = validate(options.evaluate_first && metrics.step == 0);
    metrics = take_step(model, optimizer, parts, next_batch, options.seed, is_updating);
    metrics.initial_val_loss = initial_val_loss;
    try {
      metrics.val_loss = validate(metrics.step == options.steps || is_due(metrics.step, options.eval_every));
    } catch (const Error&) {
      // The step itself is sound. Other ranks would still be evaluating, and could not take part in a save.
      if (ranks.size() == 1 && options.on_step) options.on_step(metrics);
      throw;
    }
    metrics.diverging = monitor.is_diverging(metrics);
    if (options.on_step) options.on_step(metrics);
    has_updated = has_updated || !metrics.skipped;
    skipped = metrics.skipped ? skipped + 1 : 0;
    if (skipped >= options.max_skipped_steps) {
      fail<DivergenceError>("training has diverged: the loss or gradient was not finite in ", skipped,
                            " steps in a row, up to step ", metrics.step, "; ", divergence_advice(model, has_updated));
    }
  }
  if (!std::isfinite(metrics.val_loss.value_or(0)) || !has_finite_weights(model)) {
    fail<DivergenceError>("training has diverged: after step ", metrics.step,
                          " the weights or the validation loss are not finite; ",
                          divergence_advice(model, has_updated));
  }
  return metrics;
}

}  // namespace detail

/// Trains from the optimizer's count of steps up to `options.steps`, and returns the last step's metrics. Step s takes
/// the sampler's positions from s * batch_size on, so the data depends on neither the micro-batch size nor the number
/// of ranks. With a ShardedOptimizer every rank calls it alike, and gets the same metrics but for the time.
template <Model M, OptimizerFor<BackendOf<M>> O, SampleSource Source, PermutationPolicy Permutation>
StepMetrics train(const M& model, O& optimizer, const Source& source, const Sampler<Permutation>& sampler,
                  const TrainOptions& options) {
  bool is_updating = false;
  return detail::train_loop(model, optimizer, source, sampler, options, is_updating);
}

/// Trains in the order that `options.seed` gives.
template <Model M, OptimizerFor<BackendOf<M>> O, SampleSource Source>
StepMetrics train(const M& model, O& optimizer, const Source& source, const TrainOptions& options) {
  return train(model, optimizer, source, Sampler<FeistelPermutation>(source.size(), {.seed = options.seed}), options);
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/train-inl.hpp"
#endif
