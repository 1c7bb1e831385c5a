// Group relative policy optimization: the model replies several times to each prompt, and learns from the replies that
// are rewarded more than the others of their group.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/eval/rewards.hpp"
#include "quern/models/scoring.hpp"
#include "quern/train/objective.hpp"
#include "quern/train/objectives/reference.hpp"

namespace quern {

/// What the sum of the tokens' losses is divided by. The names are TRL's.
enum class GrpoLoss : std::uint8_t {
  dapo,    ///< all the step's tokens
  grpo,    ///< each completion's own tokens, and then the completions
  dr_grpo  ///< the most tokens that the completions could have had
};

inline constexpr std::array<std::string_view, 3> grpo_loss_names{"dapo", "grpo", "dr_grpo"};

struct GrpoOptions {
  Index group = 8;                              ///< completions of each prompt; a held-out one gets one
  GenerateOptions sampling{.max_tokens = 256};  ///< The seed is the run's.
  double beta = 0;                              ///< the weight of the KL divergence from the reference
  Index iterations = 1;                         ///< steps on the same completions. Clipping acts from the second on.
  double clip = 0.2;                  ///< A token stops learning once its probability has changed by this share.
  std::optional<double> clip_high{};  ///< the same for a rise, if it differs
  bool scales_advantages = true;      ///< by the standard deviation of the group's rewards
  GrpoLoss loss = GrpoLoss::dapo;
  Index max_sequences = 64;  ///< that are sampled at once
};

namespace detail {

inline void check_grpo_options(const GrpoOptions& options, const std::vector<Reward>& rewards) {
  check_options(options.sampling);
  require(!rewards.empty(), "GRPO needs a reward");
  for (const Reward& reward : rewards) {
    require(reward.score && std::ranges::count(rewards, reward.name, &Reward::name) == 1,
            "each reward needs a function and a name of its own, which \"", reward.name, "\" lacks");
  }
  require(options.group >= 2 && options.group <= 1 << 16,
          "GRPO compares the completions of a prompt, so `group` cannot be ", options.group);
  require(options.sampling.temperature > 0,
          "at a `temperature` of 0, all the completions of a prompt would be the same");
  require(options.sampling.max_tokens >= 1 && options.iterations >= 1,
          "`max_tokens` and `iterations` must be at least 1");
  require(options.beta >= 0 && options.clip >= 0 && options.clip_high.value_or(0) >= 0,
          "`beta` and the clipping cannot be negative");
}

inline double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// With Bessel's correction, and exactly 0 for equal values.
inline double deviation_of(std::span<const double> values) {
  if (std::ranges::min(values) == std::ranges::max(values)) return 0;
  double squares = 0;
  for (const double mean = mean_of(values); const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / static_cast<double>(values.size() - 1));
}

}  // namespace detail

/// Samples with a Generator from the very weights that train. The completions of a prompt share its pass through the
/// model, in sampling and in training, and those with no advantage and no KL term need no pass at all.
template <ScoringModel M>
  requires GenerativeModel<M>
class Grpo {
  using B = BackendOf<M>;

 public:
  /// The rewards are added up. The reference for a KL term is the base if only an adapter trains. Otherwise it is
  /// `reference`, or for a Decoder a copy of the model as it is now.
  Grpo(const M& model, Tokenizer tokenizer, ExampleSet<Prompt> prompts, std::vector<Reward> rewards,
       GrpoOptions options = {}, std::optional<M> reference = {})
      : tokenizer_(std::move(tokenizer)),
        prompts_(std::move(prompts)),
        rewards_(std::move(rewards)),
        options_(std::move(options)),
        reference_(std::move(reference)) {
    detail::check_grpo_options(options_, rewards_);
    if (options_.beta == 0 || reference_ || detail::trains_only_adapter(model)) return;
    if constexpr (requires { reference_.emplace(frozen_copy(model)); }) reference_.emplace(frozen_copy(model));
    detail::require(reference_.has_value(), "GRPO's KL term needs an adapter or a reference model");
  }

  /// The same objective for other prompts, such as held-out ones.
  Grpo with_prompts(ExampleSet<Prompt> prompts) const {
    Grpo other = *this;
    other.prompts_ = std::move(prompts);
    other.parts_.clear();
    return other;
  }

  Index size() const { return prompts_.size(); }
  std::uint64_t fingerprint() const { return prompts_.fingerprint(); }

  ObjectiveInfo info() const {
    using detail::message;
    std::string names;
    for (const Reward& reward : rewards_) names += (names.empty() ? "" : " + ") + reward.name;
    return {.unit = "a token",
            .fixed = {{"the objective", "grpo"}, {"the iterations", message(options_.iterations)}},
            .adjustable = {{"beta", message(options_.beta)},
                           {"the reward", names},
                           {"the group", message(options_.group)},
                           {"the tokens of a completion", message(options_.sampling.max_tokens)},
                           {"the temperature", message(options_.sampling.temperature)},
                           {"the clipping",
                            message(options_.clip, " down, ", options_.clip_high.value_or(options_.clip), " up")},
                           {"the scaling of advantages", options_.scales_advantages ? "on" : "off"},
                           {"the form of the loss", std::string(grpo_loss_names[static_cast<int>(options_.loss)])}},
            .repeats = options_.iterations,
            .has_validation_loss = false};
  }

  /// Samples and rewards all of this rank's completions together.
  void begin_step(const M& model, const StepExamples& step) {
    if (step.is_training && step.step % options_.iterations != 0) return;
    std::vector<CompletionRequest> requests;
    for (const Examples& part : step.parts) {
      for (Index position = part.position; const Index number : part.numbers)
        requests.push_back({prompts_[number], Random(step.seed).fork(step.is_training ? 1 : 0).bits_at(position++)});
    }
    const Index group = step.is_training ? options_.group : 1;
    Generator generator(model, tokenizer_, {.max_sequences = options_.max_sequences});
    const std::vector<Completion> completions = complete(generator, requests, group, options_.sampling);
    std::vector<std::vector<double>> scores;
    scores.reserve(rewards_.size());
    for (const Reward& reward : rewards_) scores.push_back(apply_reward(reward, completions));
    parts_.clear();
    for (Index first = 0; const Examples& part : step.parts) {
      for (std::size_t i = 0; i < part.numbers.size(); ++i, first += group)
        add_group(std::span(completions).subspan(first, group), scores, first, parts_[part.position]);
    }
  }

  /// The completions do not exist yet, so this only says where to find them.
  static Index batch(const Examples& examples) { return examples.position; }

  Loss<B> loss(const M& model, Index position) {
    detail::require(parts_.contains(position), "GRPO has no completions for this batch; call begin_step first");
    Part& part = parts_[position];
    Loss<B> result = part.samples.empty() ? zero_loss(model) : policy_loss(model, part);
    result.count = options_.loss == GrpoLoss::dapo   ? part.tokens
                   : options_.loss == GrpoLoss::grpo ? part.completions
                                                     : part.completions * options_.sampling.max_tokens;
    result.tokens = part.tokens;
    for (const auto& [name, sum] : part.totals)
      result.measures.push_back(measure(model.backend(), name, sum, part.completions));
    if (options_.iterations > 1 && part.samples.empty() && Op<B>(model.backend()).is_training())
      result.measures.push_back(measure(model.backend(), "clipped", 0, part.tokens));
    return result;
  }

 private:
  /// The completions of one micro-batch.
  struct Part {
    Index completions = 0, tokens = 0;
    std::map<std::string, double> totals{};      // of the measures
    std::vector<Sample> samples{};               // of those that have a gradient
    std::vector<float> advantages{}, weights{};  // for each of their tokens
    Tensor<B> sampled{}, reference{};            // log-probabilities, from the first step on them
  };

  /// The group's scores start at `first`.
  void add_group(std::span<const Completion> group, const std::vector<std::vector<double>>& scores, Index first,
                 Part& part) const {
    std::vector<double> rewards(group.size());
    for (std::size_t kind = 0; kind < scores.size(); ++kind) {
      for (Index at = first; double& reward : rewards) {
        if (scores.size() > 1) part.totals["reward_" + rewards_[kind].name] += scores[kind][at];
        reward += scores[kind][at++];
      }
    }
    const double mean = detail::mean_of(rewards), deviation = detail::deviation_of(rewards);
    for (std::size_t i = 0; i < group.size(); ++i) {
      const Index tokens = std::ssize(group[i].ids);
      ++part.completions;
      part.tokens += tokens;
      part.totals["reward"] += rewards[i];
      part.totals["completion_tokens"] += static_cast<double>(tokens);
      part.totals["finished"] += group[i].is_finished ? 1 : 0;
      if (group.size() == 1) continue;
      part.totals["reward_std"] += deviation;
      const double advantage =
          deviation == 0 ? 0 : (rewards[i] - mean) / (options_.scales_advantages ? deviation + 1e-4 : 1);
      if (tokens == 0 || (advantage == 0 && options_.beta == 0)) continue;
      part.samples.push_back(reply_sample(group[i].prompt->ids, group[i].ids));
      part.advantages.insert(part.advantages.end(), tokens, static_cast<float>(advantage));
      part.weights.insert(part.weights.end(), tokens,
                          options_.loss == GrpoLoss::grpo ? 1 / static_cast<float>(tokens) : 1);
    }
  }

  Loss<B> policy_loss(const M& model, Part& part) const {
    const Op<B> op(model.backend());
    const auto score = [&](const M& scorer) {
      return score_labels(scorer, part.samples, options_.sampling.temperature);
    };
    if (options_.beta > 0 && !part.reference && reference_) {
      const NoGradients no_gradients(model.backend());
      part.reference = score(*reference_);
    } else if (options_.beta > 0 && !part.reference) {
      part.reference = detail::score_of_base(model, [&] { return score(model); });
    }
    const Tensor<B> current = score(model);
    if (!part.sampled) part.sampled = current.detached();
    const Tensor<B> ratios = op.exp(current - part.sampled), advantages = detail::upload_like(part.advantages, current);
    const Tensor<B> ones = op.full(current.shape(), 1, current.dtype());
    const Tensor<B> limits =
        op.select(op.greater(advantages, 0), ones + options_.clip_high.value_or(options_.clip), ones - options_.clip);
    const Tensor<B> is_clipped = op.greater((ratios.detached() - limits) * advantages, 0);
    Tensor<B> losses = op.negate(op.select(is_clipped, limits, ratios) * advantages);

    Loss<B> result;
    if (options_.iterations > 1)
      result.measures.push_back({"clipped", op.sum(op.cast(is_clipped, DType::f32)), part.tokens});
    if (options_.beta > 0) {
      // This estimate is never negative. The ratio makes its gradient that of the divergence itself.
      const Tensor<B> gap = part.reference - current, kl = (op.expm1(gap) - gap) * ratios;
      losses = losses + kl * options_.beta;
      result.measures.push_back({"kl", op.sum(kl.detached()), part.tokens});
    }
    result.sum = op.sum(losses * detail::upload_like(part.weights, current));
    return result;
  }

  Tokenizer tokenizer_;
  ExampleSet<Prompt> prompts_;
  std::vector<Reward> rewards_;
  GrpoOptions options_;
  std::optional<M> reference_;
  std::map<Index, Part> parts_;  // by position
};

}  // namespace quern
