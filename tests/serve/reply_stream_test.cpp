// Splitting a reply as it comes.
#include "quern/text/chat/reply_stream.hpp"

#include "support/catch.hpp"

namespace quern::test::reply_stream {

using enum ChatRole;

constexpr const char* tools = R"([{"type": "function", "function": {"name": "f"}}])";
const ToolCall call{"f", R"({"x": "1"})"};

/// It must be the same for pieces of any size.
ChatMessage read(std::string_view text, std::string_view offered = tools, const detail::TagPair* open = nullptr) {
  std::vector<ChatMessage> results;
  for (std::size_t size = 1; size <= text.size(); ++size) {
    detail::ReplyStream stream(offered, open, true);
    ChatMessage& whole = results.emplace_back(ChatMessage{assistant});
    for (std::size_t at = 0; at < text.size() + size; at += size) {
      const ChatMessage added = at < text.size() ? stream.push(text.substr(at, size)) : stream.finish();
      whole.content += added.content;
      whole.reasoning += added.reasoning;
      whole.tool_calls.insert(whole.tool_calls.end(), added.tool_calls.begin(), added.tool_calls.end());
    }
  }
  CHECK(std::ranges::count(results, results[0]) == std::ssize(results));
  return results[0];
}

TEST_CASE("a stream separates reasoning, content and calls in each spelling") {
  for (const char* text : {"<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"1\"}}\n</tool_call>",
                           R"([TOOL_CALLS]f[ARGS]{"x": "1"})", R"(<function_calls>f(x="1")</function_calls>)",
                           R"(<|tool_call>call:f{x:<|"|>1<|"|>}<tool_call|>)"}) {
    INFO(text);
    CHECK(read(detail::message("\n<think>\nR  S\n</think>\n\nA <b\n", text, "\n", text, "\n")) ==
          ChatMessage{assistant, "A <b", "R  S", true, {call, call}});
  }
  CHECK(read(R"( {"name": "f", "parameters": {"x": "1"}})") == ChatMessage{assistant, "", "", true, {call}});
  CHECK(read("R</think> A", tools, detail::reasoning_tags.data()) == ChatMessage{assistant, "A", "R"});
  CHECK(read("<|channel>thought\nR\n<channel|>A") == ChatMessage{assistant, "A", "R"});
  CHECK(read("<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A") ==
        ChatMessage{assistant, "A", "R"});
  CHECK(read(R"( to=functions.f<|channel|>commentary json<|message|>{"x": "1"})") ==
        ChatMessage{assistant, "", "", true, {call}});
}

TEST_CASE("a stream loses no text that only looks like a tag") {
  for (const char* text :
       {" A \n", "<thin", "A <tool_cal", R"({"name": 1})", "to=functions.f is text", " ", "a</think>"})
    CHECK(read(text) == ChatMessage{assistant, text});
  const std::string tagged = R"(<tool_call>{"name": "f", "arguments": {"x": "</tool_call>"}}</tool_call>)";
  CHECK(read(tagged, "") == ChatMessage{assistant, tagged});
  CHECK(read(tagged).tool_calls == std::vector<ToolCall>{{"f", R"({"x": "</tool_call>"})"}});
  for (const char* broken :
       {R"(<tool_call>{"name": "f", "argu)", "use <tool_call> and </tool_call> tags", "a [TOOL_CALLS] b"})
    CHECK(read(broken) == ChatMessage{assistant, broken});
  CHECK(read("<think>R </thi") == ChatMessage{assistant, "", "R </thi"});
}

TEST_CASE("a stream passes on text as soon as it is certain") {
  detail::ReplyStream stream(tools, nullptr, false);
  CHECK(stream.push("<think>R").reasoning == "R");
  CHECK(stream.push("</think>A <tool").content == "A");
  CHECK(stream.push("s").content == " <tools");
}

}  // namespace quern::test::reply_stream
