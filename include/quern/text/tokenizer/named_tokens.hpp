// The control tokens that tokenizer_config.json names. transformers adds each that tokenizer.json lacks.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/io/json_field.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

/// In the order in which transformers adds them. `vocabulary` shows which would need a new id.
inline std::vector<JsonField> named_tokens(const JsonField& config, const Vocabulary& vocabulary) {
  constexpr std::array<std::string_view, 7> roles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                  "pad_token", "cls_token", "mask_token"};
  const auto is_token = [](const Json& value) {
    return value.is_string() || (value.is_object() && value.contains("content"));
  };
  std::vector<JsonField> tokens;
  for (const std::string_view role : roles) {
    if (!config[std::string(role)].is_null()) tokens.push_back(config[std::string(role)]);
  }
  // A model's own roles are numbered in the order of the file's keys, which the parser does not keep.
  bool has_new_id = false;
  const auto add_role = [&](const JsonField& field) {
    const bool is_new = vocabulary.find(field.json().is_object() ? field["content"].text() : field.text()) == no_token;
    if (is_new && std::exchange(has_new_id, true)) field.refuse("is one of several tokens that tokenizer.json lacks");
    tokens.push_back(field);
  };
  for (const auto& [key, value] : config.object().items()) {
    if (key.ends_with("_token") && std::ranges::count(roles, key) == 0 && is_token(value)) add_role(config[key]);
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    const JsonField more = config[key];
    if (!more.json().is_object()) more.for_each([&](const JsonField& field) { tokens.push_back(field); });
    for (auto role = more.json().begin(); more.json().is_object() && role != more.json().end(); ++role) {
      if (config[role.key()].json() != *role) add_role(more[role.key()]);
    }
  }
  return tokens;
}

}  // namespace quern::detail
