// The tags that models put around their reasoning.
#pragma once

#include <array>
#include <string_view>

#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

struct TagPair {
  std::string_view open, close;
};

inline constexpr std::array<TagPair, 5> reasoning_tags{{{"<think>", "</think>"},
                                                        {"[THINK]", "[/THINK]"},
                                                        {"<|channel>thought", "<channel|>"},
                                                        {"<|START_THINKING|>", "<|END_THINKING|>"},
                                                        {"<seed:think>", "</seed:think>"}}};

/// The tags whose opening one ends the text, or null.
inline const TagPair* reasoning_left_open(std::string_view text) {
  for (const TagPair& tags : reasoning_tags) {
    if (strip_right(text).ends_with(tags.open)) return &tags;
  }
  return nullptr;
}

/// The tags whose opening one starts the text, or null.
inline const TagPair* reasoning_opened_by(std::string_view text) {
  for (const TagPair& tags : reasoning_tags) {
    if (strip_left(text).starts_with(tags.open)) return &tags;
  }
  return nullptr;
}

/// Where the first of the tags stands in the text; npos if none does.
inline std::size_t find_reasoning_tag(std::string_view text) {
  std::size_t first = std::string_view::npos;
  for (const auto& [open, close] : reasoning_tags) first = std::min({first, text.find(open), text.find(close)});
  return first;
}

struct ReasonedText {
  std::string_view reasoning, answer;
};

/// Splits a message that starts with its reasoning. The opening tag may be missing, since a prompt can supply it.
inline ReasonedText split_reasoning(std::string_view text) {
  for (const auto& [open, close] : reasoning_tags) {
    const std::size_t end = text.find(close);
    if (end == std::string_view::npos) continue;
    const std::string_view start = strip_left(text.substr(0, end));
    return {strip(start.substr(start.starts_with(open) ? open.size() : 0)),
            strip_left(text.substr(end + close.size()))};
  }
  return {{}, text};
}

}  // namespace quern::detail
