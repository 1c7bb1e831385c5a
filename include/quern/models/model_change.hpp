// How much a conversion has changed what a model predicts.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "quern/text/tokenizer.hpp"

namespace quern {

/// A comparison of two models' next-token distributions, at each position of a text.
struct ModelChange {
  double divergence = 0;  ///< the mean KL divergence from the original, in nats
  double agreement = 1;   ///< the share of positions at which both have the same likeliest token
  Index tokens = 0;
};

namespace detail {

/// A few hundred ids of prose, dialogue and code, or random ids if there is no tokenizer.
std::vector<TokenId> comparison_ids(const std::optional<Tokenizer>& tokenizer, Index vocab, Index context);

/// For logits [tokens, vocab].
ModelChange compare_logits(std::span<const float> original, std::span<const float> changed, Index vocab);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/models/model_change-inl.hpp"
#endif
