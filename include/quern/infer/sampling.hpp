// Drawing the next id from a row of logits.
#pragma once

#include <limits>
#include <span>

#include "quern/core/random.hpp"
#include "quern/infer/request.hpp"

namespace quern {
namespace detail {

inline constexpr float no_logit = -std::numeric_limits<float>::infinity();

/// The log-probability of an id under the logits, and those of the `count` likeliest.
TokenScores scores_of(std::span<const float> logits, TokenId id, Index count);

}  // namespace detail

/// Draws the id that follows `history`, and may change the logits as it does. A logit of -infinity is never drawn. The
/// options that depend on where the prompt ends, from `presence_penalty` on, are a Generator's to apply.
TokenId sample_token(std::span<float> logits, std::span<const TokenId> history, const GenerateOptions& options,
                     Random& random);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/infer/sampling-inl.hpp"
#endif
