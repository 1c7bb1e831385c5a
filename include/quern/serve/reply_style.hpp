// Learns how a chat format spells a reply's calls and reasoning, by having it write a sample and reading that back.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/chat/reply_stream.hpp"
#include "quern/text/chat_format.hpp"

namespace quern::detail::serve {

class ReplyStyle {
 public:
  explicit ReplyStyle(const ChatFormat& format) {
    const std::string source = format.tokenizer().chat_template();
    for (const TagPair& tags : reasoning_tags) {
      if (reasoning == nullptr && source.find(tags.close) != std::string::npos) reasoning = &tags;
    }
    if (source.find("<|channel|>final") != std::string::npos) before_answer = "<|channel|>final<|message|>";
    try {
      learn_calls(format);
    } catch (const InputError&) {
      why_no_tools = "this model's chat template has no place for tools";
    }
  }

  std::string why_no_tools;  ///< empty if calls can be written and read
  bool calls_are_bare_json = false;
  std::string call_opening;  ///< the tag, if there is one; `before_name` starts with it
  std::string before_name, before_arguments, after_arguments;  ///< a call whose arguments are JSON
  std::string before_answer;
  const TagPair* reasoning = nullptr;

 private:
  static constexpr std::string_view name = "look_up", arguments = R"({"place": "here"})";
  static constexpr const char* tools =
      R"([{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": {"type": "object",)"
      R"( "properties": {"place": {"type": "string", "description": "Where."}}, "required": ["place"]}}}])";

  static std::string sample_call(const ChatFormat& format) {
    Conversation turns{{ChatRole::user, "Question"}};
    const std::size_t start = format.prompt(turns, {tools}).size();
    turns.push_back(
        {.role = ChatRole::assistant, .tool_calls = {{std::string(name), std::string(arguments), "a1b2c3d4e"}}});
    const ChatSequences written = format.sequences(turns, {tools});
    require(!written.all.empty(), "it writes no reply");
    std::vector<TokenId> ids = written.all.back().targets;
    ids.erase(ids.begin(), ids.begin() + std::min(start, ids.size()));
    std::erase(ids, ignored_label);
    ids.erase(std::ranges::find_first_of(ids, format.stop_ids()), ids.end());
    std::string text = format.tokenizer().decode(ids, {.continues = true});
    for (const std::string& stop : format.stop_strings()) text.resize(std::min(text.size(), text.find(stop)));
    return std::string(strip_right(split_reasoning(text).answer));
  }

  bool is_read_back(std::string_view text) const {
    ReplyStream stream(tools, nullptr, calls_are_bare_json);
    std::vector<ToolCall> calls = stream.push(text).tool_calls;
    for (const ToolCall& call : stream.finish().tool_calls) calls.push_back(call);
    return calls.size() == 1 && calls[0].name == name && calls[0].arguments == arguments;
  }

  void learn_calls(const ChatFormat& format) {
    std::string text = sample_call(format);
    calls_are_bare_json = strip_left(text).starts_with('{');
    if (!is_read_back(text)) {
      why_no_tools = "quern cannot read tool calls as this model's chat template spells them";
      return;
    }
    std::string_view closing;
    for (const TagPair& tags : call_tags) {
      if (text.find(tags.open) == std::string::npos) continue;
      text.erase(0, text.find(tags.open));
      call_opening = tags.open;
      closing = tags.close;
    }
    // Only JSON can be held to a schema. Where the model has another spelling, the parser also takes JSON in its tags.
    if (text.find(arguments, text.find(name)) == std::string::npos)
      text = message(call_opening, R"({"name": ")", name, R"(", "arguments": )", arguments, '}', closing);
    const std::size_t name_end = text.find(name) + name.size(), start = text.find(arguments, name_end);
    before_name = text.substr(0, name_end - name.size());
    before_arguments = text.substr(name_end, start - name_end);
    after_arguments = text.substr(start + arguments.size());
  }
};

}  // namespace quern::detail::serve
