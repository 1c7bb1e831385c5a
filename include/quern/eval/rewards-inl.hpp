// The definitions for rewards.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/eval/rewards.hpp"
#include "quern/io/json.hpp"
#include "quern/text/chat/reasoning_tags.hpp"

namespace quern {
namespace detail {

/// Finds the numbers in a text, from left to right.
class NumberScanner {
 public:
  explicit NumberScanner(std::string_view text) : text_(text) {}

  std::optional<double> next() {
    at_ = std::min(text_.find_first_of("0123456789", at_), text_.size());
    if (at_ == text_.size()) return std::nullopt;
    // The point in "a.5" ends a sentence, and the sign in "3-5" is a dash.
    if (at_ > 0 && text_[at_ - 1] == '.' && !follows_word(at_ - 1)) --at_;
    const std::size_t start = at_ - (at_ > 0 && text_[at_ - 1] == '$' ? 1 : 0);
    const bool is_negative = start > 0 && text_[start - 1] == '-' && !follows_word(start - 1);
    double value = decimal();
    if (is_before_digit('/')) {
      ++at_;
      value /= decimal();
    }
    return is_negative ? -value : value;
  }

 private:
  bool is_digit(std::size_t at) const { return at < text_.size() && text_[at] >= '0' && text_[at] <= '9'; }
  bool is_before_digit(char mark) const { return is_digit(at_ + 1) && text_[at_] == mark; }
  bool follows_word(std::size_t at) const {
    const int before = at > 0 ? text_[at - 1] | 0x20 : ' ';
    return at > 0 && (is_digit(at - 1) || (before >= 'a' && before <= 'z') || text_[at - 1] == '.');
  }

  double decimal() {
    double digits = 0, scale = 1;
    for (; is_digit(at_) || (is_before_digit(',') && is_digit(at_ + 2) && is_digit(at_ + 3) && !is_digit(at_ + 4));
         ++at_) {
      if (is_digit(at_)) digits = 10 * digits + (text_[at_] - '0');
    }
    for (at_ += is_before_digit('.') ? 1 : 0; is_digit(at_); ++at_) {
      digits = 10 * digits + (text_[at_] - '0');
      scale *= 10;
    }
    return digits / scale * power_of_ten();
  }

  double power_of_ten() {
    if (at_ + 1 >= text_.size() || (text_[at_] | 0x20) != 'e') return 1;
    const char sign = text_[at_ + 1];
    const std::size_t first = at_ + (sign == '-' || sign == '+' ? 2 : 1);
    if (!is_digit(first)) return 1;
    double exponent = 0;
    for (at_ = first; is_digit(at_); ++at_) exponent = 10 * exponent + (text_[at_] - '0');
    return std::pow(10, sign == '-' ? -exponent : exponent);
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

inline std::string_view answer_in(const Completion& completion) {
  return strip(split_reasoning(completion.text).answer);
}

inline bool matches_exactly(const Completion& completion) {
  return std::ranges::any_of(completion.prompt->answers,
                             [&](const std::string& answer) { return strip(answer) == answer_in(completion); });
}

inline double number_in_answer(const std::string& answer) {
  const std::optional<double> number = final_number(answer);
  require(number && std::isfinite(*number), "the answer \"", answer.substr(0, 40), "\" has no number");
  return *number;
}

inline bool ends_on_right_number(const Completion& completion) {
  const std::optional<double> given = final_number(answer_in(completion));
  return std::ranges::any_of(completion.prompt->answers, [&](const std::string& answer) {
    const double wanted = number_in_answer(answer);
    return given && std::abs(*given - wanted) <= 1e-14 * std::abs(wanted);
  });
}

/// A bare word or number is JSON too, but not what anyone who asks for it wants.
inline bool is_json_document(const Completion& completion) {
  const std::string_view text = answer_in(completion);
  return text.find_first_of("{[") == 0 && text.find('\0') == std::string_view::npos && Json::accept(text);
}

}  // namespace detail

QUERN_INLINE Reward reward_each(std::string name, std::function<double(const Completion&)> score) {
  return {std::move(name), [one = std::move(score)](std::span<const Completion> completions) {
            std::vector<double> scores(completions.size());
            std::ranges::transform(completions, scores.begin(), one);
            return scores;
          }};
}

QUERN_INLINE Reward reward_named(std::string_view name) {
  constexpr std::array checks{detail::matches_exactly, detail::ends_on_right_number, detail::is_json_document};
  const auto* found = std::ranges::find(reward_names, name);
  detail::require(found != reward_names.end(), "there is no reward called \"", name,
                  "\"; there are exact_match, final_number and valid_json");
  Reward reward = reward_each(std::string(name), checks[found - reward_names.begin()]);
  reward.needs_answer = name != "valid_json";
  if (name == "final_number") reward.check_answer = detail::number_in_answer;
  return reward;
}

QUERN_INLINE PromptOptions prompts_for(const std::vector<Reward>& rewards, Index reply_tokens) {
  const auto check = [rewards](const std::string& answer) {
    for (const Reward& reward : rewards) {
      if (reward.check_answer) reward.check_answer(answer);
    }
  };
  return {.reply_tokens = reply_tokens,
          .needs_answer = std::ranges::any_of(rewards, &Reward::needs_answer),
          .check_answer = check};
}

QUERN_INLINE std::optional<double> final_number(std::string_view text) {
  for (const std::string_view mark : {"####", "\\boxed{"}) {
    const std::size_t at = text.rfind(mark);
    if (at == std::string_view::npos) continue;
    std::string rest(text.substr(at + mark.size()));
    if (const std::size_t bar = rest.find("}{"); bar != std::string::npos && rest.find("frac{") < bar) {
      rest.replace(bar, 2, "/");
      if (rest.starts_with('-')) rest.replace(0, rest.find('{') + 1, "-");
    }
    if (const std::optional<double> first = detail::NumberScanner(rest).next()) return first;
  }
  std::optional<double> last;
  for (detail::NumberScanner numbers(text); const std::optional<double> number = numbers.next();) last = number;
  return last;
}

QUERN_INLINE std::vector<double> apply_reward(const Reward& reward, std::span<const Completion> completions) {
  if (completions.empty()) return {};
  std::vector<double> scores;
  try {
    scores = reward.score(completions);
  } catch (const std::exception& error) {
    detail::fail<Error>("the reward \"", reward.name, "\" failed: ", error.what());
  }
  if (scores.size() != completions.size())
    detail::fail<Error>("the reward \"", reward.name, "\" gave ", scores.size(), " scores for ", completions.size(),
                        " completions");
  for (const double score : scores) {
    if (!(std::abs(score) <= 1e30)) detail::fail<Error>("the reward \"", reward.name, "\" gave the score ", score);
  }
  return scores;
}

}  // namespace quern
