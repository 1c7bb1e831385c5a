// Dealing an objective's examples to ranks and micro-batches, and the work on them that comes before any loss.
#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "quern/dist/communicator.hpp"
#include "quern/train/objective.hpp"

namespace quern {
namespace detail {

/// `count` positions from `first` on. Each rank in turn takes `rows` of them.
struct Deal {
  Index first = 0, count = 0, rows = 1, vocab = 0;
  int rank = 0, ranks = 1;

  Index parts() const { return ceil_div(ceil_div(count, ranks), rows); }

  /// `order` gives the example at a position.
  Examples part(Index number, const std::function<Index(Index)>& order) const {
    Examples examples{{}, first + (number * ranks + rank) * rows, rows, vocab};
    for (Index at = examples.position; at < std::min(examples.position + rows, first + count); ++at)
      examples.numbers.push_back(order(at));
    return examples;
  }

  std::vector<Index> of_all_ranks(const std::function<Index(Index)>& order) const {
    return Deal{first, count, count}.part(0, order).numbers;
  }

  std::vector<Examples> all_parts(const std::function<Index(Index)>& order) const {
    std::vector<Examples> all(parts());
    for (Index number = 0; Examples& one : all) one = part(number++, order);
    return all;
  }
};

/// A failure on one rank becomes an ObjectiveError on all, so that they can still save together.
template <Model M>
void begin_step(const M& model, const AnyObjective<M>& objective, const StepExamples& step, const AnyRanks& ranks) {
  std::string cause;
  try {
    objective.begin_step(model, step);
  } catch (const std::exception& error) {
    cause =
        message(step.is_training ? "before step " : "in validation after step ", step.step + (step.is_training ? 1 : 0),
                ranks.size() > 1 ? message(", on rank ", ranks.rank()) : "", ": ", error.what());
  }
  for (const std::vector<char>& text : gather_lists(ranks, std::vector<char>(cause.begin(), cause.end()))) {
    if (!text.empty()) throw ObjectiveError(std::string(text.begin(), text.end()));
  }
}

}  // namespace detail

/// How score_reference goes through the examples.
struct ReferenceOptions {
  Index batch_size = 8;
  bool is_training = true;  ///< False for held-out examples, whose losses are never computed in int8.
  std::function<void(Index done, Index total)> on_progress{};
  std::function<bool()> should_stop{};
};

/// Fills in what an objective needs to know of the model as it starts, if anything, and returns whether it got to the
/// end. `train` does this itself. Call it only before loading a checkpoint by hand.
template <Model M, class C = SingleProcess>
  requires Communicator<std::remove_reference_t<C>>
bool score_reference(const M& model, const std::type_identity_t<AnyObjective<M>>& objective,
                     const ReferenceOptions& options = {}, C&& ranks = {}) {
  ReferenceScores* scores = objective.reference_scores(model);
  if (scores == nullptr) return true;
  detail::require(options.batch_size >= 1, "the batch size must be at least 1, not ", options.batch_size);
  const EvaluationMode no_dropout(model.backend());
  const detail::Replaced recording(model.backend().tape_state().recording, options.is_training);
  for (Index done = 0; (done = std::ssize(scores->values) / scores->width) < objective.size();) {
    if (on_any_rank(ranks, options.should_stop && options.should_stop())) return false;
    const detail::Deal deal{done,        objective.size() - done, options.batch_size, model.vocab(), ranks.rank(),
                            ranks.size()};
    const Examples examples = deal.part(0, std::identity());
    std::vector<float> own;
    if (!examples.numbers.empty()) {
      const auto values =
          Op(model.backend()).cast(objective.score(model, objective.batch(examples)).detached(), DType::f32);
      model.backend().end_step();
      own = values.to_vector();
    }
    detail::require(std::ssize(own) == std::ssize(examples.numbers) * scores->width, "an objective gave ", own.size(),
                    " reference scores for ", examples.numbers.size(), " examples");
    for (const std::vector<float>& more : gather_lists(ranks, own))
      scores->values.insert(scores->values.end(), more.begin(), more.end());
    if (options.on_progress) options.on_progress(std::ssize(scores->values) / scores->width, objective.size());
  }
  return true;
}

}  // namespace quern
