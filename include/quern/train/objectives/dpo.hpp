// Direct preference optimization: making a chosen reply likelier than a rejected one, relative to a reference model.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/data/examples/preferences.hpp"
#include "quern/models/scoring.hpp"
#include "quern/train/objective.hpp"
#include "quern/train/objectives/reference.hpp"

namespace quern {

/// The loss of a pair, in terms of d: the chosen reply's log-ratio to the reference, less the rejected one's.
enum class DpoLoss : std::uint8_t {
  sigmoid,       ///< -log sigmoid(beta d)
  sigmoid_norm,  ///< the same, with each log-ratio divided by its reply's tokens
  ipo,           ///< (d - 1 / (2 beta))^2, with those divided too
  robust         ///< sigmoid, corrected so that labels flipped at the rate of `label_smoothing` add no bias
};

/// TRL's names.
inline constexpr std::array<std::string_view, 4> dpo_loss_names{"sigmoid", "sigmoid_norm", "ipo", "robust"};

struct DpoOptions {
  double beta = 0.1;  ///< A larger one keeps the model closer to the reference.
  DpoLoss loss = DpoLoss::sigmoid;
  double label_smoothing = 0;  ///< the chance that a pair is the wrong way round, below 0.5; not for IPO
};

namespace detail {

inline void check_dpo_options(const DpoOptions& options) {
  require(options.beta > 0 && std::isfinite(options.beta), "DPO's `beta` must be above 0, not ", options.beta);
  require(options.label_smoothing >= 0 && options.label_smoothing < 0.5,
          "`label_smoothing` must be from 0 to below 0.5, not ", options.label_smoothing);
  require(options.loss != DpoLoss::ipo || options.label_smoothing == 0, "IPO has no `label_smoothing`");
}

}  // namespace detail

/// The reference is the base if only an adapter trains. Otherwise it is the model as it starts, whose log-probabilities
/// are computed once. The two replies share their prompt's pass through the model.
class Dpo {
 public:
  struct Pairs {
    std::vector<Index> numbers{};
    std::vector<Sample> samples{};  ///< chosen and rejected in turn
  };

  explicit Dpo(ExampleSet<Preference> pairs, const DpoOptions& options = {})
      : pairs_(std::move(pairs)), options_(options) {
    detail::check_dpo_options(options);
  }

  Index size() const { return pairs_.size(); }
  std::uint64_t fingerprint() const { return pairs_.fingerprint(); }

  ObjectiveInfo info() const {
    return {.unit = "a pair",
            .fixed = {{"the objective", "dpo"}},
            .adjustable = {{"beta", detail::message(options_.beta)},
                           {"the form of the loss", std::string(dpo_loss_names[static_cast<int>(options_.loss)])},
                           {"the label smoothing", detail::message(options_.label_smoothing)}}};
  }

  Pairs batch(const Examples& examples) const {
    Pairs pairs{examples.numbers};
    for (const Index number : examples.numbers) {
      auto [chosen, rejected] = pairs_[number];
      for (Sample* sample : {&chosen, &rejected}) {
        if (supervised(*sample) == 0) detail::fail(pairs_.place(number), ": a reply has no tokens");
        pairs.samples.push_back(std::move(*sample));
      }
    }
    return pairs;
  }

  template <ScoringModel M>
  ReferenceScores* reference_scores(const M& model) {
    uses_base_ = detail::trains_only_adapter(model);
    return *uses_base_ ? nullptr : &reference_;
  }

  /// The log-probabilities [pairs, 2] of the chosen and the rejected replies.
  template <ScoringModel M>
  static Tensor<BackendOf<M>> score(const M& model, const Pairs& pairs) {
    return Op(model.backend()).reshape(score_samples(model, pairs.samples), {-1, 2});
  }

  template <ScoringModel M, Backend B = BackendOf<M>>
  Loss<B> loss(const M& model, const Pairs& pairs) {
    const Op<B> op(model.backend());
    if (!uses_base_) reference_scores(model);
    const Tensor<B> base =
        *uses_base_ ? detail::score_of_base(model, [&] { return score(model, pairs); }) : Tensor<B>();
    const Tensor<B> own = score(model, pairs);
    const Tensor<B> log_ratios = own - (base ? base : detail::upload_like(kept_scores(pairs), own));

    std::vector<float> lengths;
    Index tokens = 0;
    for (const Sample& sample : pairs.samples) {
      tokens += supervised(sample);
      lengths.push_back(static_cast<float>(supervised(sample)));
    }
    const bool is_normalized = options_.loss == DpoLoss::sigmoid_norm || options_.loss == DpoLoss::ipo;
    const auto sides = op.split(is_normalized ? log_ratios / detail::upload_like(lengths, own) : log_ratios, 1, {1, 1});
    const Index count = std::ssize(pairs.numbers);
    const auto rewards = op.split(log_ratios.detached() * options_.beta, 1, {1, 1});
    return {.sum = op.sum(losses(sides[0] - sides[1])),
            .count = count,
            .measures = {{"reward_accuracy", op.sum(op.cast(op.greater(rewards[0], rewards[1]), DType::f32)), count},
                         {"reward_margin", op.sum(rewards[0] - rewards[1]), count},
                         {"reward_chosen", op.sum(rewards[0]), count},
                         {"reward_rejected", op.sum(rewards[1]), count}},
            .tokens = tokens};
  }

 private:
  std::vector<float> kept_scores(const Pairs& pairs) const {
    detail::require(std::ssize(reference_.values) == 2 * size(),
                    "DPO has no reference; call score_reference before the model trains");
    std::vector<float> scores;
    for (const Index number : pairs.numbers)
      scores.insert(scores.end(), {reference_.values[2 * number], reference_.values[2 * number + 1]});
    return scores;
  }

  template <Backend B>
  Tensor<B> losses(const Tensor<B>& difference) const {
    const Op<B> op(difference.backend());
    const auto [beta, form, smoothing] = options_;
    if (form == DpoLoss::ipo) {
      const Tensor<B> miss = difference - 1 / (2 * beta);
      return miss * miss;
    }
    const Tensor<B> as_labelled = op.softplus(difference * -beta) * (1 - smoothing);
    const Tensor<B> as_flipped = op.softplus(difference * beta) * smoothing;
    return form == DpoLoss::robust ? (as_labelled - as_flipped) / (1 - 2 * smoothing) : as_labelled + as_flipped;
  }

  ExampleSet<Preference> pairs_;
  DpoOptions options_;
  ReferenceScores reference_{.width = 2};
  std::optional<bool> uses_base_;
};

}  // namespace quern
