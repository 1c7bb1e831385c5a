// A conversation, as messages and as ids.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/token_id.hpp"

namespace quern {

/// Who says a message.
enum class ChatRole : std::uint8_t { system, user, assistant };

constexpr std::string_view name_of(ChatRole role) {
  return std::array<std::string_view, 3>{"system", "user", "assistant"}[static_cast<int>(role)];
}

/// One turn of a conversation.
struct ChatMessage {
  ChatRole role = ChatRole::user;
  std::string content{};
  std::string reasoning{};  ///< what the assistant thought first; only formats that have a place for it use it
  bool supervised = true;   ///< false makes an assistant's message context, which is not trained

  bool operator==(const ChatMessage&) const = default;
};

/// The messages, oldest first.
using Conversation = std::vector<ChatMessage>;

/// A conversation's ids, and a target for each: the id itself in a reply and at its end of turn, else ignored_label.
struct ChatTokens {
  std::vector<TokenId> ids{};
  std::vector<TokenId> targets{};

  bool operator==(const ChatTokens&) const = default;
};

}  // namespace quern
