// The definitions for choices.hpp.
#pragma once

#include <algorithm>
#include <string>

#include "quern/core/compiled.hpp"
#include "quern/eval/choices.hpp"
#include "quern/text/tokenizer/encode_start.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

inline std::string context_of_question(const Question& question, const ChoiceOptions& options) {
  std::string text = question.introduction;
  Index shots = 0;
  for (const Question& example : options.examples) {
    if (shots == options.shots) break;
    if (example.introduction != question.introduction) continue;
    text += message(example.query, ' ', example.choices.at(example.gold), "\n\n");
    ++shots;
  }
  require(shots == options.shots, "there are only ", shots, " examples",
          question.introduction.empty() ? "" : " on its subject", ", and `shots` is ", options.shots);
  return text + question.query;
}

QUERN_INLINE std::vector<Sample> samples_of_question(const Question& question, const Tokenizer& tokenizer,
                                                     const ChoiceOptions& options, bool& is_cut) {
  require(question.gold >= 0 && question.gold < std::ssize(question.choices), "there is no choice ", question.gold);
  const std::string text = context_of_question(question, options);
  // Spaces at the end belong to the first token of the choice.
  const std::vector<TokenId> context = encode_start(tokenizer, strip_right(text), false);
  std::vector<Sample> samples;
  for (const std::string& choice : question.choices) {
    const std::vector<TokenId> whole = encode_start(tokenizer, message(text, ' ', choice), false);
    const Index length = std::ssize(whole) - std::ssize(context);
    require(length > 0, "the choice \"", choice.substr(0, 40), "\" has no token of its own");
    require(length <= options.context, "a choice has ", length, " tokens, more than `sequence_length` ",
            options.context);
    const Index kept = std::min<Index>(std::ssize(context), options.context + 1 - length);
    is_cut = is_cut || kept < std::ssize(context);
    samples.push_back(reply_sample(std::span(context).last(kept), std::span(whole).last(length)));
  }
  return samples;
}

QUERN_INLINE std::vector<double> lengths_of_choices(const Question& question) {
  std::vector<double> lengths;
  lengths.reserve(question.choices.size());
  for (const std::string& choice : question.choices)
    lengths.push_back(static_cast<double>(std::ssize(choice) - std::ranges::count_if(choice, utf8::is_continuation)));
  return lengths;
}

QUERN_INLINE ChoiceResult pick_choice(std::span<const Score> scores, std::span<const double> lengths, Index gold) {
  ChoiceResult result{.gold = gold};
  const auto normalized = [&](Index choice) { return scores[choice].log_probability / lengths[choice]; };
  for (Index choice = 0; choice < std::ssize(scores); ++choice) {
    result.log_probabilities.push_back(scores[choice].log_probability);
    if (scores[choice].log_probability > scores[result.picked].log_probability) result.picked = choice;
    if (normalized(choice) > normalized(result.picked_norm)) result.picked_norm = choice;
  }
  return result;
}

QUERN_INLINE ChoiceResults sum_up_choices(std::vector<ChoiceResult> rows, Index cut) {
  std::vector<double> right, right_norm;
  for (const ChoiceResult& row : rows) {
    right.push_back(row.picked == row.gold ? 1 : 0);
    right_norm.push_back(row.picked_norm == row.gold ? 1 : 0);
  }
  return {estimate_mean(right), estimate_mean(right_norm), std::move(rows), cut};
}

}  // namespace quern::detail
