// gpt-oss's replies: a series of messages, each with a header that names its channel and perhaps a function.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "quern/text/chat/reasoning_tags.hpp"

namespace quern::detail::channels {

inline constexpr TagPair body_tags{"<|message|>", "<|end|>"};
inline constexpr std::array<std::string_view, 2> openings{"<|channel|>", "to=functions."};

inline bool open(std::string_view reply) {
  return std::ranges::any_of(openings, [&](std::string_view start) { return strip_left(reply).starts_with(start); });
}

struct Header {
  explicit Header(std::string_view text) : is_reasoning(text.find("<|channel|>analysis") != std::string_view::npos) {
    if (const std::size_t at = text.find(openings[1]); at != std::string_view::npos) {
      text.remove_prefix(at + openings[1].size());
      function = text.substr(0, text.find_first_of(" <"));
    }
  }

  bool is_reasoning;
  std::string function;  ///< empty unless the message is a call's arguments
};

}  // namespace quern::detail::channels
