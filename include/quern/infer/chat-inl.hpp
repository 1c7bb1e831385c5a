// The definitions for chat.hpp.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/infer/chat.hpp"
#include "quern/text/chat/reasoning_tags.hpp"

namespace quern {

QUERN_INLINE void Chat::clear() {
  messages_.clear();
  if (options_.system) messages_.push_back({ChatRole::system, *options_.system});
}

QUERN_INLINE Generation Chat::say(std::string_view message, GenerateOptions options) {
  detail::require(!message.empty(), "chat: the message is empty");
  return reply_to({{ChatRole::user, std::string(message)}}, std::move(options));
}

QUERN_INLINE Generation Chat::reply_to(const Conversation& messages, GenerateOptions options) {
  detail::require(!messages.empty(), "chat: there is no message to reply to");
  detail::check_options(options);
  Conversation next = messages_;
  next.insert(next.end(), messages.begin(), messages.end());
  const Index dropped = make_room(next, options.max_tokens);
  const std::vector<TokenId> prompt = format_.prompt(next, options_.context);
  detail::require(std::ssize(prompt) <= generator_.context(), "chat: the message makes a prompt of ", prompt.size(),
                  " tokens, but the context is ", generator_.context(), "; shorten it");
  if (dropped > 0 && options_.on_drop) options_.on_drop(dropped);

  options.stop_ids.insert(options.stop_ids.end(), format_.stop_ids().begin(), format_.stop_ids().end());
  options.stop_strings.insert(options.stop_strings.end(), format_.stop_strings().begin(), format_.stop_strings().end());
  options.stop_at_context = true;
  options.seed += replies_;
  if (options.on_text) options.on_text = without_leading_space(std::move(options.on_text));
  Generation reply = generator_.generate(prompt, options);
  reply.text = format_.reply_text(reply.text);
  // A format may have no place for the parts of a reply, so it is split only where there were tools to call, or where
  // the text alone would have an end of reasoning without its start.
  ChatMessage read = format_.read_reply(prompt, reply.ids, options_.context);
  const bool has_calls = !read.tool_calls.empty() && !options_.context.tools.empty();
  const bool has_hidden_start =
      !read.reasoning.empty() && read.tool_calls.empty() && detail::reasoning_opened_by(reply.text) == nullptr;
  next.push_back(has_calls || has_hidden_start ? std::move(read) : ChatMessage{ChatRole::assistant, reply.text});
  messages_ = std::move(next);
  ++replies_;
  return reply;
}

QUERN_INLINE Index Chat::make_room(Conversation& messages, Index max_tokens) const {
  const Index limit = generator_.context() - std::min(max_tokens, generator_.context() / 4);
  const Index first = options_.system ? 1 : 0;
  Index dropped = 0;
  // What stays must be read again, so once one turn has to go, enough go to make room for the next few.
  while (std::ssize(format_.prompt(messages, options_.context)) > (dropped == 0 ? limit : limit * 3 / 4)) {
    const auto next_turn =
        std::ranges::find(messages.begin() + first + 1, messages.end(), ChatRole::user, &ChatMessage::role);
    if (next_turn == messages.end()) break;
    messages.erase(messages.begin() + first, next_turn);
    ++dropped;
  }
  return dropped;
}

QUERN_INLINE Chat::TextCallback Chat::without_leading_space(TextCallback show) const {
  return [this, show = std::move(show), begun = false](std::string_view piece) mutable {
    const std::string text = std::exchange(begun, true) ? std::string(piece) : format_.reply_text(piece);
    if (!text.empty()) show(text);
  };
}

}  // namespace quern
