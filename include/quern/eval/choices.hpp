// Multiple choice by log-likelihood, scored as lm-evaluation-harness scores it.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "quern/data/examples/preferences.hpp"
#include "quern/data/examples/questions.hpp"
#include "quern/eval/estimate.hpp"
#include "quern/eval/scores.hpp"

namespace quern {

struct ChoiceOptions {
  /// Each question follows the first `shots` of these that have its introduction, with their answers.
  std::vector<Question> examples{};
  Index shots = 0;
  Index context = 2048;  ///< A longer text loses its start.
  ScoreOptions scoring{};
};

/// What a model made of one question.
struct ChoiceResult {
  std::vector<double> log_probabilities{};
  Index gold = 0;
  Index picked = 0;
  Index picked_norm = 0;  ///< by the log-probability over the choice's length
};

struct ChoiceResults {
  Estimate accuracy{}, accuracy_norm{};
  std::vector<ChoiceResult> rows{};
  Index cut = 0;  ///< rows that were too long for the context
};

namespace detail {

/// `is_cut` is set if one had to lose its start.
std::vector<Sample> samples_of_question(const Question& question, const Tokenizer& tokenizer,
                                        const ChoiceOptions& options, bool& is_cut);

/// In characters.
std::vector<double> lengths_of_choices(const Question& question);

/// Of equally likely choices, the first is picked.
ChoiceResult pick_choice(std::span<const Score> scores, std::span<const double> lengths, Index gold);

ChoiceResults sum_up_choices(std::vector<ChoiceResult> rows, Index cut);

}  // namespace detail

/// How often the right choice is the likeliest. `accuracy_norm` divides by a choice's length in characters.
template <ScoringModel M>
ChoiceResults evaluate_choices(const M& model, const Tokenizer& tokenizer, const ExampleSet<Question>& questions,
                               const ChoiceOptions& options = {}) {
  Index cut = 0;
  const auto samples_of = [&](Index row) {
    const Question question = questions[row];
    try {
      bool is_cut = false;
      std::vector<Sample> samples = detail::samples_of_question(question, tokenizer, options, is_cut);
      cut += is_cut ? 1 : 0;
      return samples;
    } catch (const InputError& error) {
      detail::fail(questions.place(row), ": ", error.what());
    }
  };
  std::vector<ChoiceResult> rows;
  for (const std::vector<Score>& scores : score_rows(model, questions.size(), samples_of, options.scoring)) {
    const Question question = questions[std::ssize(rows)];
    rows.push_back(detail::pick_choice(scores, detail::lengths_of_choices(question), question.gold));
  }
  return detail::sum_up_choices(std::move(rows), cut);
}

/// How often the chosen reply is likelier than the rejected one. `accuracy_norm` divides by a reply's tokens. The
/// rejected reply is choice 0 and the chosen one choice 1, so a tie counts as wrong.
template <ScoringModel M>
ChoiceResults evaluate_preferences(const M& model, const ExampleSet<Preference>& pairs,
                                   const ScoreOptions& options = {}) {
  const auto samples_of = [&](Index row) {
    Preference pair = pairs[row];
    return std::vector{std::move(pair.rejected), std::move(pair.chosen)};
  };
  std::vector<ChoiceResult> rows;
  for (const std::vector<Score>& scores : score_rows(model, pairs.size(), samples_of, options)) {
    const std::vector lengths{static_cast<double>(scores[0].tokens), static_cast<double>(scores[1].tokens)};
    rows.push_back(detail::pick_choice(scores, lengths, 1));
  }
  return detail::sum_up_choices(std::move(rows), 0);
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/eval/choices-inl.hpp"
#endif
