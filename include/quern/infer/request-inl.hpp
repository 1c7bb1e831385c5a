// The definitions for request.hpp.
#pragma once

#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/infer/request.hpp"

namespace quern::detail {

QUERN_INLINE void check_options(const GenerateOptions& options) {
  const auto check = [](bool holds, const char* name, const char* range, auto value) {
    require(holds, "generate: ", name, " must be ", range, ", not ", value);
  };
  check(options.max_tokens >= 0, "max_tokens", "0 or more", options.max_tokens);
  check(options.temperature >= 0 && std::isfinite(options.temperature), "temperature", "finite and 0 or more",
        options.temperature);
  check(options.top_k >= 0, "top_k", "0 or more", options.top_k);
  check(options.top_p >= 0 && options.top_p <= 1, "top_p", "from 0 to 1", options.top_p);
  check(options.min_p >= 0 && options.min_p <= 1, "min_p", "from 0 to 1", options.min_p);
  check(options.repetition_penalty >= 1e-6 && options.repetition_penalty <= 1e6, "repetition_penalty",
        "from 1e-6 to 1e6 (1 for none)", options.repetition_penalty);
  check(options.vocab >= 0, "vocab", "0 or more", options.vocab);
  check(std::abs(options.presence_penalty) <= 1e6, "presence_penalty", "from -1e6 to 1e6", options.presence_penalty);
  check(std::abs(options.frequency_penalty) <= 1e6, "frequency_penalty", "from -1e6 to 1e6", options.frequency_penalty);
  check(options.top_scores.value_or(0) >= 0, "top_scores", "0 or more", options.top_scores.value_or(0));
  require(options.top_scores || !options.on_scores, "generate: on_scores needs top_scores");
  for (const std::string& stop : options.stop_strings) {
    require(!stop.empty() && utf8::is_valid(stop), "generate: a stop string must be UTF-8, and not empty");
  }
}

}  // namespace quern::detail
