// The loss of a model on held-out data.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <utility>

#include "quern/data/batching.hpp"
#include "quern/dist/communicator.hpp"
#include "quern/models/model.hpp"
#include "quern/train/step_terms.hpp"
#include "quern/train/steps.hpp"

namespace quern {

/// How evaluate goes through its source.
struct EvaluateOptions {
  Index batch_size = 8;
  /// Called after each batch, before the next is read.
  std::function<void(const Batch& batch)> on_batch{};
  std::uint64_t seed = 0;  ///< for an objective that samples
};

/// A mean loss, and the tokens that it is over.
struct Evaluation {
  double loss = 0;  ///< in nats a token
  Index tokens = 0;
  std::map<std::string, double> measures{};  ///< an objective's
};

/// The mean loss over every sequence of the source, which the ranks share out. All of them get the same result.
template <Model M, SampleSource Source, Communicator C>
Evaluation evaluate(const M& model, const Source& source, const EvaluateOptions& options, C& ranks) {
  detail::require(source.size() > 0, "there are no sequences to evaluate");
  const NoGradients no_gradients(model.backend());
  const Index rows = std::min(options.batch_size, detail::ceil_div(source.size(), ranks.size()));
  detail::require_same_on_ranks(ranks, "the number of sequences to evaluate", Index{source.size()});
  detail::require_same_on_ranks(ranks, "the batch size of an evaluation", rows);
  detail::Total own;
  for (Index index = 0; index < evaluation_batch_count(source, rows, ranks.size()); ++index) {
    const Batch batch = evaluation_batch(source, {index, rows, ranks.rank(), ranks.size(), model.vocab()});
    const auto loss = model.loss(batch);
    model.backend().end_step();
    own.sum += loss.sum.item();
    own.count += loss.count;
    if (options.on_batch) options.on_batch(batch);
  }
  Evaluation all;
  for (const auto& [sum, tokens] : gather_values(ranks, own)) all = {all.loss + sum, all.tokens + tokens};
  return {all.loss / static_cast<double>(std::max<Index>(all.tokens, 1)), all.tokens};
}

/// The mean loss over every sequence of the source. Use spread_sample to look at only some.
template <Model M, SampleSource Source>
Evaluation evaluate(const M& model, const Source& source, const EvaluateOptions& options = {}) {
  SingleProcess alone;
  return evaluate(model, source, options, alone);
}

namespace detail {

template <Model M>
Evaluation evaluate_objective(const M& model, const AnyObjective<M>& objective, const EvaluateOptions& options,
                              const AnyRanks& ranks, Index step = 0) {
  require(objective.size() > 0, "there are no examples to evaluate");
  require(options.batch_size >= 1, "the batch size must be at least 1, not ", options.batch_size);
  require_same_on_ranks(ranks, "the number of examples to evaluate", objective.size());
  const NoGradients no_gradients(model.backend());
  const Index rows = std::min(options.batch_size, ceil_div(objective.size(), ranks.size()));
  const Index round = round_up(64, rows) * ranks.size();  // enough for an objective that samples to fill its batches
  StepTerms<BackendOf<M>> terms;
  for (Index first = 0; first < objective.size(); first += round) {
    const Deal deal{first, std::min(round, objective.size() - first), rows, model.vocab(), ranks.rank(), ranks.size()};
    const StepExamples share{deal.all_parts(std::identity()), step, options.seed, false};
    begin_step(model, objective, share, ranks);
    for (const Examples& examples : share.parts) {
      if (examples.numbers.empty()) continue;
      const auto loss = objective.loss(model, objective.batch(examples));
      model.backend().end_step();
      terms.add(loss);
      terms.read().loss.sum += loss.sum.item();
    }
  }
  LossTotals& all = terms.read();
  all.gather(ranks);
  return {all.loss.sum / static_cast<double>(std::max<Index>(all.loss.count, 1)), all.tokens, all.measure_means()};
}

}  // namespace detail

/// An objective's mean loss and measures over all its examples. `on_batch` is not called.
template <Model M, Objective<M> O, class C = SingleProcess>
  requires Communicator<std::remove_reference_t<C>>
Evaluation evaluate(const M& model, O&& objective, const EvaluateOptions& options = {}, C&& ranks = {}) {
  return detail::evaluate_objective<M>(model, std::forward<O>(objective), options, ranks);
}

}  // namespace quern
