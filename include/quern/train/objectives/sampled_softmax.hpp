// Predicting the next token with a softmax over a part of the vocabulary, which makes a run's early steps cheaper.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "quern/data/sampling/sampler.hpp"
#include "quern/train/objectives/next_token.hpp"

namespace quern {

/// A model whose loss can be taken over some of its ids.
template <class M>
concept SampledModel = Model<M> && requires(const M& model, const Batch& batch, std::span<const TokenId> ids) {
  { model.sampled_loss(batch, ids) } -> std::same_as<Loss<BackendOf<M>>>;
};

/// NextToken, but in the first `steps` steps the softmax is over the step's labels and some other ids at random. Those
/// ids depend on neither the micro-batches nor the ranks. Rare ids become too likely, and the later steps correct that.
/// A model that is no SampledModel always has the full softmax.
template <SampleSource Source>
class SampledSoftmax {
 public:
  SampledSoftmax(Source source, Index steps)
      : full_(std::make_shared<const NextToken<Source>>(std::move(source))), steps_(steps) {}

  Index size() const { return full_->size(); }
  std::uint64_t fingerprint() const { return full_->fingerprint(); }
  ObjectiveInfo info() const { return full_->info(); }
  Batch batch(const Examples& examples) const { return full_->batch(examples); }

  template <Model M>
  void check(const M& model) const {
    full_->check(model);
  }

  template <Model M>
  void begin_step(const M& model, const StepExamples& step) try {
    candidates_.clear();
    failure_ = nullptr;
    if (SampledModel<M> && step.is_training && step.step < steps_) candidates_ = candidates_for(step, model.vocab());
  } catch (const Error&) {
    failure_ = std::current_exception();  // Thrown by `loss`, bad data ends a run as it does under NextToken.
  }

  /// A sampled step has the measure "softmax_ids", the number of its candidates.
  template <Model M>
  Loss<BackendOf<M>> loss(const M& model, const Batch& tokens) const {
    if (failure_) std::rethrow_exception(failure_);
    if constexpr (SampledModel<M>) {
      if (!candidates_.empty()) {
        auto sampled = model.sampled_loss(tokens, candidates_);
        sampled.measures.push_back(measure(model.backend(), "softmax_ids", static_cast<double>(candidates_.size()), 1));
        return sampled;
      }
    }
    return model.loss(tokens);
  }

 private:
  /// Empty if they would be more than half of the vocabulary.
  std::vector<TokenId> candidates_for(const StepExamples& step, Index vocab) const {
    // Sizes are sixteenths of the vocabulary, so that a backend sees few shapes.
    const Index unit = detail::round_up(detail::ceil_div(vocab, 16), 64);
    const auto size_for = [&](Index labels) { return detail::round_up(labels + labels / 8 + 1, unit); };
    std::vector<bool> is_taken(vocab);
    std::vector<TokenId> ids;
    const auto take = [&](Index id) {
      if (id == ignored_label || is_taken[id]) return;
      is_taken[id] = true;
      ids.push_back(static_cast<TokenId>(id));
    };
    if (step.of_all_ranks.empty()) return {};
    for (const Index number : step.of_all_ranks) {
      for (const TokenId label : batch({{number}, 0, 1, vocab}).labels) take(label);
      if (size_for(std::ssize(ids)) > vocab / 2) return {};
    }
    const Index size = size_for(std::ssize(ids));
    const Sampler<FeistelPermutation> others(vocab, {.seed = step.seed});
    for (Index position = step.step * vocab; std::ssize(ids) < size; ++position) take(others[position]);
    return ids;
  }

  std::shared_ptr<const NextToken<Source>> full_;
  Index steps_;
  std::vector<TokenId> candidates_;
  std::exception_ptr failure_;
};

}  // namespace quern
