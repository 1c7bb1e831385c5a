// A conversation, as messages and as ids.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/core/index.hpp"
#include "quern/text/token_id.hpp"

namespace quern {

/// Who says a message. A tool's is the result of a call.
enum class ChatRole : std::uint8_t { system, user, assistant, tool };

constexpr std::string_view name_of(ChatRole role) {
  return std::array<std::string_view, 4>{"system", "user", "assistant", "tool"}[static_cast<int>(role)];
}

/// The assistant's request to run a tool.
struct ToolCall {
  std::string name{};
  std::string arguments = "{}";  ///< a JSON object
  std::string id{};

  bool operator==(const ToolCall&) const = default;
};

/// One turn of a conversation.
struct ChatMessage {
  ChatRole role = ChatRole::user;
  std::string content{};
  std::string reasoning{};  ///< what the assistant thought first; only formats that have a place for it use it
  bool supervised = true;   ///< false makes an assistant's message context, which is not trained
  std::vector<ToolCall> tool_calls{};
  std::string tool_call_id{};  ///< the call that a tool's message answers
  std::string name{};          ///< of the tool or person that says it

  bool operator==(const ChatMessage&) const = default;
};

/// The messages, oldest first.
using Conversation = std::vector<ChatMessage>;

/// What a chat template is given besides the messages. Both are JSON, or empty.
struct ChatContext {
  std::string tools{};      ///< a list in OpenAI's shape: [{"type": "function", "function": {"name": ...}}]
  std::string variables{};  ///< an object, such as {"enable_thinking": false}; it overrides the format's own

  bool operator==(const ChatContext&) const = default;
};

/// A conversation's ids, and a target for each: the id itself in a reply and at its end of turn, else ignored_label.
struct ChatTokens {
  std::vector<TokenId> ids{};
  std::vector<TokenId> targets{};

  bool operator==(const ChatTokens&) const = default;
};

/// The sequences that train each reply of a conversation after the prompt that generation would give it.
struct ChatSequences {
  std::vector<ChatTokens> all{};
  std::set<std::string> unwritten{};  ///< what the format has no place for, such as "reasoning"
  std::set<std::string> remarks{};    ///< how the sequences differ from the template's text for the whole
};

/// The conversation is valid, but the chat format cannot write any of its kind, such as one with tools.
class UnsupportedConversation : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace quern
