// Guesses from the text itself: what followed the longest earlier match of its end.
#pragma once

#include <algorithm>
#include <array>

#include "quern/infer/speculation/drafter.hpp"

namespace quern::detail {

class NgramDrafter final : public Drafter {
 public:
  std::array<double, confidence_levels> usual_rates() const override {
    return {0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.92};
  }

  /// A plain search takes far less time than attention over as many tokens.
  std::optional<double> prepare(std::span<const TokenId> text, double /*most_seconds*/) override {
    const Index size = std::ssize(text);
    matched_ = guessed_ = 0;
    for (Index end = size - 1; end > 0 && matched_ < least_matched.back(); --end) {
      Index length = 0;
      while (length < std::min(end, least_matched.back()) && text[end - 1 - length] == text[size - 1 - length])
        ++length;
      if (length <= matched_) continue;
      matched_ = length;
      continuation_ = text.subspan(end);
    }
    return matched_ > 0 ? std::optional(0.0) : std::nullopt;
  }

  /// A match near the end suggests a cycle, so its continuation repeats.
  std::optional<Guess> next() override {
    const auto level = std::ranges::upper_bound(least_matched, matched_ + guessed_) - least_matched.begin() - 1;
    return Guess{continuation_[guessed_++ % std::ssize(continuation_)], static_cast<int>(level)};
  }

 private:
  static constexpr std::array<Index, confidence_levels> least_matched{1, 2, 3, 4, 5, 7, 11, 20};

  std::span<const TokenId> continuation_;
  Index matched_ = 0, guessed_ = 0;
};

}  // namespace quern::detail
