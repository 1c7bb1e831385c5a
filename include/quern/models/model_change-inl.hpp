// The definitions for model_change.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/core/random.hpp"
#include "quern/models/model_change.hpp"

namespace quern::detail {

inline constexpr const char* comparison_text =
    "The mill stood where the river narrows, a mile below the village. Farmers brought their grain in the autumn, and "
    "waited by the door while the stones turned. When the railway came in 1872, cheaper flour came with it, and within "
    "twenty years the wheel had stopped. Today the building is a museum, open from April to October.\n\n"
    "Question: What is the capital of France, and which river runs through it?\n"
    "Answer: The capital of France is Paris, and the river is the Seine.\n\n"
    "Question: A train travels 120 kilometres in two hours. What is its average speed?\n"
    "Answer: Speed is distance divided by time, so it is 120 / 2 = 60 kilometres an hour.\n\n"
    "def mean(values):\n    \"\"\"Returns the average of a list of numbers.\"\"\"\n    if not values:\n"
    "        raise ValueError(\"the list is empty\")\n    return sum(values) / len(values)\n\n"
    "\"Are you coming with us tomorrow?\" she asked. He looked out of the window at the rain, and said that he would "
    "think about it.";

QUERN_INLINE std::vector<TokenId> comparison_ids(const std::optional<Tokenizer>& tokenizer, Index vocab,
                                                 Index context) {
  std::vector<TokenId> ids;
  if (tokenizer) ids = tokenizer->encode(comparison_text, {.post_process = true});
  std::erase_if(ids, [&](TokenId id) { return id >= vocab; });
  const Index most = std::min<Index>(256, context);
  if (ids.empty()) {
    Random random(1);  // another seed than calibration's
    while (std::ssize(ids) < most) ids.push_back(static_cast<TokenId>(random.below(vocab)));
  }
  ids.resize(std::min<Index>(std::ssize(ids), most));
  return ids;
}

QUERN_INLINE ModelChange compare_logits(std::span<const float> original, std::span<const float> changed, Index vocab) {
  const auto log_total = [](std::span<const float> logits) {
    const float largest = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - largest);
    return largest + std::log(total);
  };
  ModelChange change{.agreement = 0, .tokens = std::ssize(original) / vocab};
  const double share = 1 / static_cast<double>(change.tokens);
  for (Index first = 0; first < std::ssize(original); first += vocab) {
    const auto before = original.subspan(first, vocab), after = changed.subspan(first, vocab);
    const double total_before = log_total(before), total_after = log_total(after);
    for (Index id = 0; id < vocab; ++id) {
      const double log_before = before[id] - total_before;
      change.divergence += share * std::exp(log_before) * (log_before - (after[id] - total_after));
    }
    if (std::ranges::max_element(before) - before.begin() == std::ranges::max_element(after) - after.begin())
      change.agreement += share;
  }
  return change;
}

}  // namespace quern::detail
