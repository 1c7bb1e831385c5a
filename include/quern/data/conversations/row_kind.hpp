// What a row is for, so that one given to the wrong objective is refused with the name of the right one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "quern/data/conversations/row_fields.hpp"
#include "quern/text/chat/conversation.hpp"

namespace quern::detail {

enum class RowKind : std::uint8_t { conversation, preference, prompt, answered_prompt, question };

inline constexpr auto message_keys = std::to_array<std::string_view>({"messages", "conversations", "conversation"});
inline constexpr auto reply_keys = std::to_array<std::string_view>({"completion", "output", "response"});
inline constexpr auto chosen_keys =
    std::to_array<std::string_view>({"chosen", "chosen_response", "response_chosen", "preferred_output"});
inline constexpr auto rejected_keys =
    std::to_array<std::string_view>({"rejected", "rejected_response", "response_rejected", "non_preferred_output"});

/// Going by its keys, and by who speaks last. Nothing if it could be of several kinds, or of none.
inline std::optional<RowKind> kind_of(const RowField& row) try {
  std::optional<RowField> messages = row;
  if (row.is_object()) {
    RowObject object(row);
    if (object.take_filled(rejected_keys)) return RowKind::preference;
    if (object.take_filled({"choices", "endings", "answerkey"}) || (object.peek({"a"}) && object.peek({"b"})))
      return RowKind::question;
    if (object.take_filled(reply_keys)) return RowKind::conversation;
    if (object.peek(chosen_keys) || object.peek(reply_keys)) return std::nullopt;
    if (object.peek({"answer"}))
      return object.peek({"prompt", "question"}) ? std::optional(RowKind::answered_prompt) : std::nullopt;
    messages = object.take_filled(message_keys);
    if (!messages) return object.take_filled({"prompt"}) ? std::optional(RowKind::prompt) : std::nullopt;
  }
  const RowField list = messages->unquoted();
  const RowField last = RowObject(list[list.size() - 1]).need({"role", "from"});
  if (is_one_of(last.text(), {"assistant", "gpt", "model"})) return RowKind::conversation;
  return is_one_of(last.text(), {"user", "human"}) ? std::optional(RowKind::prompt) : std::nullopt;
} catch (const InputError&) {
  return std::nullopt;
}

inline const char* advice_for(RowKind kind) {
  switch (kind) {
    case RowKind::conversation: return "the row has one reply to learn, so it is for `NextToken`";
    case RowKind::preference: return "the row has a chosen and a rejected reply, so it is for `Dpo`";
    case RowKind::prompt: return "the row is a prompt with no reply, so it is for `Grpo`";
    case RowKind::answered_prompt:
      return "the row is a prompt with its answer, so it is for `NextToken`; or for `Grpo`";
    case RowKind::question: break;
  }
  return "the row is a question with choices, so it is for `evaluate_choices`";
}

/// Call it in a handler. It puts the place before an InputError's message.
[[noreturn]] inline void rethrow_at(const std::string& place) try {
  throw;
} catch (const UnsupportedConversation& error) {
  fail<UnsupportedConversation>(place, ": ", error.what());
} catch (const InputError& error) {
  fail(place, ": ", error.what());
}

/// The same for a row that could not be read as `wanted`. One of another kind is refused as such.
[[noreturn]] inline void rethrow_for_kind(const std::string& place, const RowField& row, RowKind wanted) try {
  throw;
} catch (const UnsupportedConversation&) {
  rethrow_at(place);
} catch (const InputError& error) {
  const RowKind kind = kind_of(row).value_or(wanted);
  const bool takes_answers = wanted == RowKind::conversation || wanted == RowKind::prompt;
  if (kind == wanted || (kind == RowKind::answered_prompt && takes_answers)) rethrow_at(place);
  fail(place, ": ", advice_for(kind), " (", error.what(), ")");
}

}  // namespace quern::detail
