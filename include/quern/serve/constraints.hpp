// Holds a reply to a JSON schema, or to a call of one of some tools.
#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/json_schema.hpp"
#include "quern/serve/api_request.hpp"
#include "quern/serve/constraint_hooks.hpp"
#include "quern/serve/reply_style.hpp"

namespace quern::detail::serve {

/// One model's. Any number of threads may use it.
class Constraints {
 public:
  /// `style` must outlive it.
  Constraints(Tokenizer tokenizer, std::vector<TokenId> stop_ids, const ReplyStyle& style)
      : tokenizer_(std::move(tokenizer)), stop_ids_(std::move(stop_ids)), style_(style) {}

  /// The id of the tag that opens a call, if that is one token.
  std::optional<TokenId> call_opening() const { return tokenizer_.find(style_.call_opening); }

  /// For a text that is one JSON value.
  LogitsHook for_completion(const std::string& schema) {
    return blaming("response_format", [&] { return hook_of(schema, {}); });
  }

  /// `tools` are those that may be called, and `cue` is the end of the prompt. Empty if the reply is free.
  LogitsHook for_chat(const ApiRequest& request, const std::vector<Tool>& tools, std::string_view cue) {
    const bool is_bound = request.tool_choice.demands || !request.schema.empty();
    if (!is_bound && std::ranges::none_of(tools, &Tool::is_strict)) return {};
    Preamble preamble = preamble_after(cue);
    SchemaOptions around;
    if (const TagPair* open = reasoning_left_open(cue); open != nullptr && !preamble.is_reasoning && is_bound)
      around.free_until = open->close;
    if (!is_bound) {
      preamble.trigger = call_opening();
      if (!preamble.trigger)
        throw ApiError(400, "with this model, strict tools need a tool_choice that demands a call", {}, "tools");
    }
    std::vector<LogitsHook> rules;
    if (!request.tool_choice.demands && !request.schema.empty()) {
      around.prefix = style_.before_answer;
      rules.push_back(blaming("response_format", [&] { return hook_of(request.schema, around); }));
    }
    around.suffix = style_.after_arguments;
    for (const Tool& tool : tools) {
      around.prefix = style_.before_name.substr(is_bound ? 0 : style_.call_opening.size()) + tool.name;
      around.prefix += style_.before_arguments;
      try {
        rules.push_back(hook_of(tool.is_strict || request.tool_choice.demands ? tool.parameters : any_object, around));
      } catch (const InputError& error) {
        throw ApiError(400, message("the parameters of ", tool.name, ": ", error.what()), {}, "tools");
      }
    }
    return AfterPreamble(std::move(preamble), AnyOf(rules));
  }

 private:
  static constexpr std::size_t kept_schemas = 32;

  /// Reasoning is followed by its tags' ids, so this knows of none whose tags are several tokens.
  Preamble preamble_after(std::string_view cue) const {
    const TagPair* open = reasoning_left_open(cue);
    const TagPair* tags = open != nullptr ? open : style_.reasoning;
    if (tags == nullptr || !tokenizer_.find(tags->close)) return {};
    Preamble preamble{.is_reasoning = open != nullptr, .closing = tokenizer_.find(tags->close), .stop_ids = stop_ids_};
    // Gemma 4's tag is a token and then a word.
    const std::string_view first = tags->open.substr(0, tags->open.find_first_of(">]") + 1);
    if (!strip_right(cue).ends_with(tags->close)) preamble.opening = tokenizer_.find(first);
    for (const char* gap : {"\n", "\n\n"}) {
      const std::vector<TokenId> ids = tokenizer_.encode(gap, {.continues = true});
      if (ids.size() == 1) preamble.gaps.push_back(ids[0]);
    }
    return preamble;
  }

  /// Recent schemas are kept, since a schema's copies share the masks that any of them has computed.
  LogitsHook hook_of(const std::string& schema, const SchemaOptions& around) {
    std::string key = message(around.free_until, '\0', around.prefix, '\0', around.suffix, '\0', schema);
    std::unique_lock lock(mutex_);
    if (const auto found = std::ranges::find(recent_, key, &Recent::first); found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
      return found->second.hook();
    }
    if (!vocabulary_) vocabulary_.emplace(tokenizer_, stop_ids_);
    lock.unlock();
    const std::lock_guard turn(compiling_);  // A large schema takes tens of megabytes meanwhile.
    const JsonSchema compiled(schema, *vocabulary_, around);
    lock.lock();
    recent_.emplace_front(std::move(key), compiled);
    if (recent_.size() > kept_schemas) recent_.pop_back();
    return compiled.hook();
  }

  using Recent = std::pair<std::string, JsonSchema>;

  Tokenizer tokenizer_;
  std::vector<TokenId> stop_ids_;
  const ReplyStyle& style_;
  std::mutex mutex_, compiling_;
  std::optional<TokenVocabulary> vocabulary_;  // made when it is first needed
  std::list<Recent> recent_;
};

}  // namespace quern::detail::serve
