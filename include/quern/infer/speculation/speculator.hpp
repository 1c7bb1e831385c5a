// Deciding how many guesses a pass should check, from how often guesses were right and how long passes took.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <vector>

#include "quern/infer/draft.hpp"
#include "quern/infer/speculation/model_drafter.hpp"
#include "quern/infer/speculation/ngram_drafter.hpp"

namespace quern::detail {

/// A sum over recent events divided by their count, which returns to a prior as they fade.
class FadingMean {
 public:
  explicit FadingMean(double prior = 0) : prior_(prior) {}

  double value() const { return (sum_ + prior_ * prior_weight) / (count_ + prior_weight); }
  void add(double sum, double count, double fade) {
    sum_ = sum_ * fade + sum;
    count_ = count_ * fade + count;
  }

 private:
  static constexpr double prior_weight = 4;
  double prior_, sum_ = 0, count_ = 0;
};

class Speculator {
 public:
  static constexpr Index most_guesses = most_exact_rows - 1;

  Speculator(const Draft& draft, Index vocab, Index chunk) : vocab_(vocab) {
    if (draft.make_reader_) {
      drafter_ = std::make_unique<ModelDrafter>(draft.make_reader_(chunk), draft.vocab_, draft.context_, chunk);
    } else {
      drafter_ = std::make_unique<NgramDrafter>();
    }
    std::ranges::transform(drafter_->usual_rates(), rates_.begin(), [](double rate) { return FadingMean(rate); });
  }

  /// Each request has its own allowance, so that none pays for the losses or spends the savings of another.
  void select_request(const Generation& text) {
    if (text.request == request_) return;
    request_ = text.request;
    spare_seconds_ = allowed_share * text.prefill_seconds;
    step_seconds_ = 0;
  }

  /// Up to `most` ids that may follow the text: as many as promise the most tokens a second, and as the request can
  /// afford if all are wrong.
  std::vector<TokenId> guess(std::span<const TokenId> text, Index most) {
    std::vector<TokenId> ids;
    guesses_.clear();
    if (most <= 0 || step_seconds_ == 0 || steps_with_guesses_ == longest_streak) return ids;
    const std::optional<double> catching_up = drafter_->prepare(text, spare_seconds_ / 2);
    if (!catching_up) return ids;
    // Costs are in plain steps.
    const double row_cost = std::max(row_cost_.value(), 0.02),
                 guess_cost = drafter_->seconds_per_guess() / step_seconds_;
    const double most_cost = 1 + (spare_seconds_ - *catching_up) / step_seconds_;
    double chance = 1, tokens = 1, cost = 1;
    while (std::ssize(ids) < most) {
      const bool is_affordable = cost + guess_cost + row_cost <= most_cost;
      const bool may_pay = ids.empty() || chance * any_rate_.value() * cost >= (row_cost + guess_cost) * tokens;
      if (guess_cost > 0 && !(is_affordable && may_pay)) break;
      const std::optional<Guess> next = drafter_->next();
      if (!next || next->id >= vocab_) break;
      guesses_.push_back(*next);  // Even if it is not worth a row, the id that is drawn will show whether it was right.
      chance *= rates_[next->confidence].value();
      cost += guess_cost;
      if (!is_affordable || chance * cost < margin * row_cost * tokens) break;
      ids.push_back(next->id);
      tokens += chance;
      cost += row_cost;
    }
    return ids;
  }

  /// Learns from a step that had so many rows for guesses, and drew these ids.
  void record(Index guess_rows, std::span<const TokenId> drawn, double guess_seconds, double pass_seconds) {
    for (std::size_t i = 0; i < std::min(drawn.size(), guesses_.size()); ++i) {
      const double right = drawn[i] == guesses_[i].id ? 1 : 0;
      rates_[guesses_[i].confidence].add(right, 1, 0.97);
      any_rate_.add(right, 1, 0.97);
    }
    steps_with_guesses_ = guess_rows > 0 ? steps_with_guesses_ + 1 : 0;
    if (guess_rows == 0 || pass_seconds < step_seconds_) update_average(step_seconds_, pass_seconds);
    const auto rows = static_cast<double>(guess_rows);
    row_cost_.add(std::clamp(pass_seconds / step_seconds_ - 1, 0.0, rows), rows, 0.98);
    const double plain_seconds = guess_rows == 0 ? pass_seconds : static_cast<double>(drawn.size()) * step_seconds_;
    spare_seconds_ += (1 + allowed_share) * plain_seconds - guess_seconds - pass_seconds;
  }

 private:
  static constexpr double allowed_share = 0.03;  // of a request's time, which guessing may lose
  static constexpr double margin = 1.15;         // by which a guess must beat its cost, since both are estimates
  static constexpr Index longest_streak = 32;    // after which a plain step is timed again

  std::unique_ptr<Drafter> drafter_;
  Index vocab_, request_ = -1, steps_with_guesses_ = 0;
  std::vector<Guess> guesses_;
  std::array<FadingMean, confidence_levels> rates_;
  FadingMean any_rate_{0.7};
  FadingMean row_cost_{0.25};  // of one more row in a pass, in plain steps
  double step_seconds_ = 0, spare_seconds_ = 0;
};

}  // namespace quern::detail
