// Encoding a text that a model is to continue.
#pragma once

#include <string_view>
#include <vector>

#include "quern/text/tokenizer.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

/// With what the tokenizer puts before a text, but not what it puts after, which would say that it is over.
inline std::vector<TokenId> encode_start(const Tokenizer& tokenizer, std::string_view text, bool allow_special) {
  std::vector<TokenId> ids = tokenizer.encode(text, {.allow_special = allow_special, .post_process = true});
  ids.resize(ids.size() - tokenizer.pipeline().trailing_ids.size());
  return ids;
}

}  // namespace quern::detail
