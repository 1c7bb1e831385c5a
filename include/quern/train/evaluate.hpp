// The loss of a model on held-out data.
#pragma once

#include <algorithm>
#include <functional>

#include "quern/data/batching.hpp"
#include "quern/dist/communicator.hpp"
#include "quern/models/model.hpp"

namespace quern {

/// How evaluate goes through its source.
struct EvaluateOptions {
  Index batch_size = 8;
  /// Called after each batch, before the next is read.
  std::function<void(const Batch& batch)> on_batch{};
};

/// A mean loss, and the tokens that it is over.
struct Evaluation {
  double loss = 0;  ///< in nats a token
  Index tokens = 0;
};

/// The mean loss over every sequence of the source, which the ranks share out. All of them get the same result.
template <Model M, SampleSource Source, Communicator C>
Evaluation evaluate(const M& model, const Source& source, const EvaluateOptions& options, C& ranks) {
  detail::require(source.size() > 0, "there are no sequences to evaluate");
  const NoGradients no_gradients(model.backend());
  const Index rows = std::min(options.batch_size, detail::ceil_div(source.size(), ranks.size()));
  detail::require_same_on_ranks(ranks, "the number of sequences to evaluate", Index{source.size()});
  detail::require_same_on_ranks(ranks, "the batch size of an evaluation", rows);
  Evaluation own;  // as a sum
  for (Index index = 0; index < evaluation_batch_count(source, rows, ranks.size()); ++index) {
    const Batch batch = evaluation_batch(source, {index, rows, ranks.rank(), ranks.size(), model.vocab()});
    const auto loss = model.loss(batch);
    model.backend().end_step();
    own.loss += loss.sum.item();
    own.tokens += loss.count;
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

}  // namespace quern
