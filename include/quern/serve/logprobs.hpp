// The log-probabilities of tokens, in the two shapes that OpenAI's API has for them.
#pragma once

#include <algorithm>
#include <iomanip>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/request.hpp"
#include "quern/io/json.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern::detail::serve {

/// JSON has no infinity, and OpenAI's API gives this for a token that is ruled out.
inline float finite_of(float log_probability) { return std::max(log_probability, -9999.0F); }

inline std::string_view bytes_of_token(const Tokenizer& tokenizer, TokenId id) {
  return tokenizer.contains(id) ? tokenizer.token_bytes(id) : "";
}

/// A token that is not whole characters is spelled out, so that such tokens stay distinct as keys.
inline std::string spelling_of(std::string_view bytes) {
  if (utf8::is_valid(bytes)) return std::string(bytes);
  std::string text = "bytes:";
  for (const char byte : bytes) text += message("\\x", std::hex, std::setfill('0'), std::setw(2), byte & 0xFF);
  return text;
}

inline Json chat_logprobs(std::span<const TokenScores> scores, const Tokenizer& tokenizer) {
  const auto entry_of = [&](const ScoredId& scored) -> Json {
    const std::string_view bytes = bytes_of_token(tokenizer, scored.id);
    return {{"token", spelling_of(bytes)},
            {"logprob", finite_of(scored.log_probability)},
            {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (const TokenScores& place : scores) {
    Json& likeliest = content.emplace_back(entry_of(place.drawn))["top_logprobs"] = Json::array();
    for (const ScoredId& other : place.likeliest) likeliest.push_back(entry_of(other));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

/// `offset` counts the characters of the completion so far.
inline Json completion_logprobs(std::span<const TokenScores> scores, const Tokenizer& tokenizer, Index& offset) {
  Json tokens = Json::array(), values = tokens, likeliest = tokens, offsets = tokens;
  for (const TokenScores& place : scores) {
    const std::string_view bytes = bytes_of_token(tokenizer, place.drawn.id);
    tokens.push_back(spelling_of(bytes));
    values.push_back(finite_of(place.drawn.log_probability));
    Json& others = likeliest.emplace_back(Json::object());
    others[spelling_of(bytes)] = values.back();
    for (const ScoredId& other : place.likeliest)
      others.emplace(spelling_of(bytes_of_token(tokenizer, other.id)), finite_of(other.log_probability));
    offsets.push_back(offset);
    offset += std::ranges::count_if(bytes, [](unsigned char byte) { return !utf8::is_continuation(byte); });
  }
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(values)},
          {"top_logprobs", std::move(likeliest)},
          {"text_offset", std::move(offsets)}};
}

}  // namespace quern::detail::serve
