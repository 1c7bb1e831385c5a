// What is asked of a generation, and what comes back.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/io/utf8.hpp"

namespace quern {

/// Gets the ids drawn so far and the logits of the next, and may change those: -infinity rules an id out. It is called
/// once for each id that is drawn, in order. Each request has its own copy, so it can keep a state by value.
using LogitsHook = std::function<void(std::span<const TokenId> drawn, std::span<float> logits)>;

struct ScoredId {
  TokenId id = 0;
  float log_probability = 0;
};

/// An id that was drawn, and the likeliest at its place, in order. Their probabilities are the model's own, before any
/// bias, penalty, hook or temperature.
struct TokenScores {
  ScoredId drawn{};
  std::vector<ScoredId> likeliest{};
};

/// How one text is continued. The bias, the penalties and the hook apply first, and then, as in transformers, the
/// temperature, top-k, top-p and min-p.
struct GenerateOptions {
  Index max_tokens = 128;
  double temperature = 1;  ///< 0 always takes the likeliest id
  Index top_k = 0;         ///< only so many of the likeliest ids can be drawn; 0 for all
  double top_p = 1;        ///< only the fewest likeliest ids whose probabilities reach this sum
  double min_p = 0;        ///< only ids with at least this share of the likeliest one's probability
  /// Divides the positive logits, and multiplies the negative ones, of the ids in the prompt and the text so far.
  double repetition_penalty = 1;
  std::uint64_t seed = 0;
  std::vector<TokenId> stop_ids{};          ///< Any of them ends the text, and is not returned.
  std::vector<std::string> stop_strings{};  ///< The text ends before the first of them. They need a tokenizer.
  bool ignore_eos = false;                  ///< goes on past the model's own stop ids
  bool stop_at_context = false;             ///< ends a text that fills the context, instead of forgetting its start
  Index vocab = 0;  ///< Ids from this one on are never drawn; 0 for the tokenizer's size, or else the model's.
  std::function<void(TokenId id)> on_token{};
  /// Gets the text as it comes, in whole UTF-8 characters, and never a part of a stop string. It needs a tokenizer.
  std::function<void(std::string_view piece)> on_text{};
  /// Asked before each step, so it can pass on a flag that another thread or a signal handler sets.
  std::function<bool()> should_stop{};
  double presence_penalty = 0;   ///< is taken off the logit of each id that has been drawn, as in OpenAI's API
  double frequency_penalty = 0;  ///< likewise, once for each time
  std::map<TokenId, float> logit_bias{};
  LogitsHook on_logits{};
  std::optional<Index> top_scores{};  ///< If given, each new id gets TokenScores, with so many of the likeliest.
  std::function<void(const TokenScores& scores)> on_scores{};  ///< is called before `on_token`
};

/// Why a text ended.
enum class FinishReason : std::uint8_t { stop_id, stop_string, max_tokens, context, cancelled };

constexpr std::string_view name_of(FinishReason reason) {
  constexpr std::string_view names[] = {"stop_id", "stop_string", "max_tokens", "context", "cancelled"};
  return names[static_cast<int>(reason)];
}

/// A finished text.
struct Generation {
  Index request = 0;           ///< as Generator::submit numbered it
  std::vector<TokenId> ids{};  ///< the new ones, with those that spell a stop string
  std::string text{};          ///< valid UTF-8, with U+FFFD for bytes that are not; empty without a tokenizer
  FinishReason finish = FinishReason::max_tokens;
  Index prompt_tokens = 0;
  Index reused_tokens = 0;     ///< of the prompt, which were in the cache already
  Index forgotten_tokens = 0;  ///< at the start of the prompt and text, which the context had no room for
  Index decode_steps = 0;      ///< one for each id drawn after the first
  /// The time of the passes that it took part in, up to its first id and after.
  double prefill_seconds = 0, decode_seconds = 0;
  std::optional<TokenId> stop_id{};               ///< the one that ended it
  std::vector<TokenScores> scores{};              ///< one for each of `ids`, if the options have `top_scores`
  Index drafted_tokens = 0, accepted_tokens = 0;  ///< guessed ahead, and how many of those were right

  double prefill_tokens_per_s() const { return rate(prompt_tokens - reused_tokens, prefill_seconds); }
  double decode_tokens_per_s() const { return rate(decode_steps, decode_seconds); }

 private:
  static double rate(Index tokens, double seconds) { return seconds > 0 ? static_cast<double>(tokens) / seconds : 0; }
};

namespace detail {

void check_options(const GenerateOptions& options);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/infer/request-inl.hpp"
#endif
