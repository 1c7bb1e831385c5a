// Scoring what a model wrote: the rewards of GRPO, and the checks of an evaluation.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/eval/completions.hpp"

namespace quern {

/// Gives a finite number for each completion; a higher one is better.
struct Reward {
  std::string name{};  ///< for its curve and in messages
  std::function<std::vector<double>(std::span<const Completion> completions)> score{};
  bool needs_answer = false;
  std::function<void(const std::string& answer)> check_answer{};  ///< throws an InputError for one that it cannot use
};

/// For read_prompts, so that a row which these rewards cannot use is refused as the file opens.
PromptOptions prompts_for(const std::vector<Reward>& rewards, Index reply_tokens);

/// A reward that looks at one completion at a time.
Reward reward_each(std::string name, std::function<double(const Completion& completion)> score);

inline constexpr std::array<std::string_view, 3> reward_names{"exact_match", "final_number", "valid_json"};

/// One of `reward_names`. Each gives 1 or 0, and looks only at what follows any reasoning.
Reward reward_named(std::string_view name);

/// The first number after the last "####" or in the last \boxed{}, and without either the last of the text. It may have
/// a sign, commas between thousands, decimals and an exponent, or be a fraction such as 3/4.
std::optional<double> final_number(std::string_view text);

/// The reward's scores. It is an error if it throws, or if they are too few, too many or not finite.
std::vector<double> apply_reward(const Reward& reward, std::span<const Completion> completions);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/eval/rewards-inl.hpp"
#endif
