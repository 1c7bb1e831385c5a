// The definitions for options.hpp.
#pragma once

#include <cmath>

#include "quern/core/compiled.hpp"
#include "quern/core/error.hpp"
#include "quern/data/conversations/options.hpp"

namespace quern {

QUERN_INLINE std::string ConversationReport::summary() const {
  const double share = tokens > 0 ? 100.0 * static_cast<double>(supervised) / static_cast<double>(tokens) : 0;
  return detail::message(
      rows, " rows: ", kept, " kept", sequences > kept ? detail::message(" as ", sequences, " sequences") : "", ", ",
      cut, " cut, ", dropped, " dropped",
      skipped > unwritable ? detail::message(", ", skipped - unwritable, " skipped as broken") : "",
      unwritable > 0 ? detail::message(", ", unwritable, " skipped as the chat format cannot write them") : "",
      tokens > 0 ? detail::message("; ", tokens, " tokens") : "",
      supervised > 0 ? detail::message(", ", std::lround(share), "% supervised") : "",
      empty_replies > 0 ? detail::message("; ", empty_replies, " with an empty reply, which teaches silence") : "",
      cut + dropped > 0 ? detail::message("; a length of ", longest, " would hold every row") : "");
}

QUERN_INLINE std::vector<std::string> ConversationReport::warnings() const {
  std::vector<std::string> lines;
  const auto add = [&](const char* start, const std::map<std::string, Index>& counts) {
    std::string list;
    for (const auto& [name, count] : counts)
      list += detail::message(list.empty() ? "" : "; ", name, " (", count, count == 1 ? " row)" : " rows)");
    if (!list.empty()) lines.push_back(start + list);
  };
  add("keys that were not used: ", unused_keys);
  add("left out, since the chat format has no place for it: ", unwritten);
  add("some conversations are ", remarks);
  return lines;
}

QUERN_INLINE std::vector<bool> PaddedSample::attention_mask() const {
  const Index length = std::ssize(tokens);
  std::vector<bool> forbidden(length * length, true);
  for (Index query = 0; query < length; ++query) {
    for (Index key = query - position_ids[query]; key <= query; ++key) forbidden[query * length + key] = false;
  }
  return forbidden;
}

QUERN_INLINE std::string PaddedSample::json() const {
  const auto list = [](const std::vector<std::int32_t>& values) {
    std::string text;
    for (const std::int32_t value : values) text.append(text.empty() ? "" : ", ").append(std::to_string(value));
    return text;
  };
  return detail::message(R"({"tokens": [)", list(tokens), R"(], "labels": [)", list(labels), R"(], "loss_mask": [)",
                         list(loss_mask), R"(], "position_ids": [)", list(position_ids), "]}");
}

}  // namespace quern
