// What the training loop minimises. docs/extending.md shows how to write one.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "quern/models/model.hpp"

namespace quern {

/// The examples of one forward pass on one rank.
struct Examples {
  std::vector<Index> numbers{};  ///< each below the objective's size; there is at least one
  Index position = 0;            ///< of the first in the whole run, whatever the ranks and micro-batches
  Index rows = 0;                ///< how many a full micro-batch has, for keeping shapes the same
  Index vocab = 0;               ///< the model's
};

/// One rank's share of a step, or of an evaluation.
struct StepExamples {
  std::vector<Examples> parts{};  ///< Unlike those that `batch` gets, some may be empty.
  Index step = 0;                 ///< how many have been taken
  std::uint64_t seed = 0;
  bool is_training = true;
  std::vector<Index> of_all_ranks{};  ///< the numbers of the whole step's examples; empty in an evaluation
};

/// What a run records and shows of an objective.
struct ObjectiveInfo {
  std::string unit{};  ///< of the loss, such as "nats a token"
  /// A resumed run must have the same `fixed` settings, and is told of a change in the `adjustable` ones.
  std::map<std::string, std::string> fixed{}, adjustable{};
  /// How many steps in a row take the same examples. A run stops and saves only between such rounds.
  Index repeats = 1;
  bool has_validation_loss = true;  ///< If not, only its measures are reported for held-out examples.
  /// It is the model's own loss, which is watched for blowing up, and is defined for a batch with no examples.
  bool is_next_token = false;
};

/// A few numbers for each example, which the model gives before it trains and the run then keeps.
struct ReferenceScores {
  Index width = 1;
  std::vector<float> values{};  ///< [examples so far, width]
};

/// An objective could not begin a step, as when its reward fails. Every rank throws it, and the last step is intact.
class ObjectiveError : public Error {
 public:
  using Error::Error;
};

/// `size()` examples, of which `batch` makes what `loss` takes. `batch` may be called ahead of time on another thread.
/// These members are optional:
///   ObjectiveInfo info() const
///   std::uint64_t fingerprint() const              of the examples, so that a run does not resume on others
///   void check(const M&)                           before anything is written
///   void begin_step(const M&, const StepExamples&) before a step's first `loss`
///   ReferenceScores* reference_scores(const M&)    those to fill in before training, or null; and then also
///   Tensor score(const M&, const Batch&)           which gives them for a batch, as [examples, width]
template <class O, class M>
concept Objective = Model<M> && requires(O& objective, const M& model, const Examples& examples) {
  { objective.size() } -> std::convertible_to<Index>;
  { objective.loss(model, std::as_const(objective).batch(examples)) } -> std::same_as<Loss<BackendOf<M>>>;
};

/// A loss of 0 with gradients of 0, for a batch that has nothing to teach.
template <Model M>
Loss<BackendOf<M>> zero_loss(const M& model) {
  return {model.loss(Batch{1, 1, {0}, {ignored_label}}).sum};
}

/// A Measure of a number that the host has.
template <Backend B>
Measure<B> measure(B& backend, std::string name, double sum, Index count) {
  return {std::move(name), Op<B>(backend).upload({static_cast<float>(sum)}, {}), count};
}

/// Holds an Objective of any type: one that it is given to keep, or else a reference. Copies share it.
template <Model M>
class AnyObjective {
  using B = BackendOf<M>;

 public:
  /// A batch that is ready for the model.
  struct Prepared {
    std::function<Loss<B>(const M&)> loss{};
    std::function<Tensor<B>(const M&)> score{};
  };

  template <class Given, class O = std::remove_reference_t<Given>>
    requires(!std::same_as<std::remove_const_t<O>, AnyObjective>) && Objective<O, M>
  AnyObjective(Given&& objective) : size_(objective.size()) {
    std::shared_ptr<O> held(std::shared_ptr<O>(), &objective);
    if constexpr (!std::is_lvalue_reference_v<Given>) held = std::make_shared<O>(std::forward<Given>(objective));
    if constexpr (requires { held->info(); }) info_ = held->info();
    if constexpr (requires { held->fingerprint(); }) fingerprint_ = [held] { return held->fingerprint(); };
    if constexpr (requires(const M& model) { held->check(model); })
      check_ = [held](const M& model) { held->check(model); };
    if constexpr (requires(const M& model, const StepExamples& step) { held->begin_step(model, step); })
      begin_step_ = [held](const M& model, const StepExamples& step) { held->begin_step(model, step); };
    constexpr bool has_reference = requires(const M& model) { held->reference_scores(model); };
    if constexpr (has_reference) reference_scores_ = [held](const M& model) { return held->reference_scores(model); };
    batch_ = [held](const Examples& examples) {
      const auto batch = std::make_shared<const std::remove_cvref_t<decltype(held->batch(examples))>>(
          std::as_const(*held).batch(examples));
      Prepared prepared{[held, batch](const M& model) { return held->loss(model, *batch); }};
      if constexpr (has_reference)
        prepared.score = [held, batch](const M& model) { return held->score(model, *batch); };
      return prepared;
    };
  }

  Index size() const { return size_; }
  const ObjectiveInfo& info() const { return info_; }
  std::uint64_t fingerprint() const { return fingerprint_ ? fingerprint_() : 0; }
  void check(const M& model) const { return check_ ? check_(model) : void(); }
  bool begins_steps() const { return static_cast<bool>(begin_step_); }
  void begin_step(const M& model, const StepExamples& step) const {
    return begin_step_ ? begin_step_(model, step) : void();
  }
  ReferenceScores* reference_scores(const M& model) const {
    return reference_scores_ ? reference_scores_(model) : nullptr;
  }

  /// A rank may be left with no examples for a pass, and must still take part in it.
  Prepared batch(const Examples& examples) const {
    return examples.numbers.empty() && !info_.is_next_token ? Prepared{zero_loss<M>} : batch_(examples);
  }
  static Loss<B> loss(const M& model, const Prepared& prepared) { return prepared.loss(model); }
  static Tensor<B> score(const M& model, const Prepared& prepared) { return prepared.score(model); }

 private:
  Index size_;
  ObjectiveInfo info_;
  std::function<std::uint64_t()> fingerprint_;
  std::function<void(const M&)> check_;
  std::function<void(const M&, const StepExamples&)> begin_step_;
  std::function<ReferenceScores*(const M&)> reference_scores_;
  std::function<Prepared(const Examples&)> batch_;
};

}  // namespace quern
