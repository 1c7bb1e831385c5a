// Reads a conversation from a row in any of the usual styles: messages, ShareGPT, prompt and completion, Alpaca.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "quern/io/json_field.hpp"
#include "quern/text/chat/conversation.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail {

inline bool is_empty_text(const JsonField& field) { return field.json().is_string() && field.text().empty(); }

using KeyNames = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view word, KeyNames names) {
  return std::count(names.begin(), names.end(), ascii_lower(strip(word))) > 0;
}

/// The first of these keys that the object has, in any case. Tables write null or an empty list where a row has none.
inline std::optional<JsonField> find_key(const JsonField& field, KeyNames names) {
  for (const std::string_view name : names) {
    for (auto entry = field.object().begin(); entry != field.json().end(); ++entry) {
      const bool vacant = entry->is_null() || (entry->is_array() && entry->empty());
      if (!vacant && is_one_of(entry.key(), {name})) return field[entry.key()];
    }
  }
  return std::nullopt;
}

inline JsonField needed_key(const JsonField& field, KeyNames names) {
  const std::optional<JsonField> found = find_key(field, names);
  if (!found) field.refuse("has no \"", *names.begin(), "\"");
  return *found;
}

/// A string, or a list of text parts. A spreadsheet makes a number of an answer such as 42.
inline std::string read_content(const JsonField& field) {
  if (field.json().is_number_integer()) return field.json().dump();
  if (field.json().is_object()) {
    const std::string type = field["type"].text_or("text");
    if (!is_one_of(type, {"text", "input_text", "output_text"})) field.refuse("has the type \"", type, "\", not text");
    return field["text"].text();
  }
  if (!field.json().is_array()) return field.text();
  std::string text;
  field.for_each([&](const JsonField& part) { text += read_content(part); });
  return text;
}

inline ChatRole read_chat_role(const JsonField& field) {
  const std::string name = field.text();
  if (is_one_of(name, {"system", "developer"})) return ChatRole::system;
  if (is_one_of(name, {"user", "human"})) return ChatRole::user;
  if (is_one_of(name, {"assistant", "gpt", "chatgpt", "model", "bot"})) return ChatRole::assistant;
  field.refuse("is \"", name.substr(0, 40), "\", but must be system, user or assistant");
}

inline bool read_switch(const JsonField& field) {
  const Json& value = field.json();
  if (!value.is_boolean() && value != 0 && value != 1) field.refuse("must be 0, 1, true or false");
  return value == true || value == 1;
}

inline void read_messages(const JsonField& list, bool supervised, Conversation& conversation) {
  list.for_each([&](const JsonField& entry) {
    if (find_key(entry, {"tool_calls", "function_call"})) entry.refuse("calls a tool, which is not supported");
    ChatMessage turn{.role = read_chat_role(needed_key(entry, {"role", "from"})),
                     .content = read_content(needed_key(entry, {"content", "value"})),
                     .supervised = supervised};
    if (const auto thought = find_key(entry, {"reasoning_content"})) turn.reasoning = read_content(*thought);
    if (const auto weight = find_key(entry, {"weight"})) turn.supervised = read_switch(*weight) && supervised;
    conversation.push_back(std::move(turn));
  });
}

/// Either side of a pair is one message's text, or a list of messages.
inline void read_side(const JsonField& field, ChatRole role, Conversation& conversation) {
  const Json& value = field.json();
  if (value.is_array() && !value.empty() && value[0].is_object() && find_key(field.element(0), {"role", "from"})) {
    read_messages(field, role == ChatRole::assistant, conversation);
  } else {
    if (role == ChatRole::assistant && value.is_array() && value.size() > 1 && value[0].is_string()) {
      field.refuse("lists ", value.size(), " replies, which may be alternatives; keep one, or join them");
    }
    conversation.push_back({role, read_content(field)});
  }
}

[[noreturn]] inline void refuse_row_style(const JsonField& row) {
  std::string keys;
  for (auto entry = row.json().begin(); entry != row.json().end() && keys.size() < 100; ++entry) {
    keys += message(keys.empty() ? "" : ", ", '"', entry.key().substr(0, 40), '"');
  }
  row.refuse(R"(needs a list of "messages" or "conversations", a "prompt" and a "completion", or an "instruction" )",
             R"(and an "output"; its keys are )", keys.empty() ? "none" : keys);
}

/// The one of these keys that is not empty, or else one that is. Two that differ leave it open which was meant.
inline std::optional<JsonField> only_key(const JsonField& row, KeyNames names) {
  std::optional<JsonField> chosen = find_key(row, names);
  std::string_view chosen_name;
  for (const std::string_view name : names) {
    const std::optional<JsonField> field = find_key(row, {name});
    if (!field || is_empty_text(*field)) continue;
    if (!chosen_name.empty() && chosen->json() != field->json()) {
      row.refuse("has both \"", chosen_name, "\" and \"", name, "\", which differ; keep one");
    }
    chosen = field;
    chosen_name = name;
  }
  return chosen;
}

inline std::optional<JsonField> reply_of(const JsonField& row) {
  return only_key(row, {"completion", "output", "response", "answer"});
}

inline void read_pair(const JsonField& row, Conversation& conversation) {
  const auto reply = reply_of(row);
  if (!reply || !find_key(row, {"instruction", "prompt", "question", "input"})) refuse_row_style(row);
  if (const auto history = find_key(row, {"history"}); history && !is_empty_text(*history)) {
    history->for_each([&](const JsonField& pair) {
      read_side(pair.element(0), ChatRole::user, conversation);
      read_side(pair.element(1), ChatRole::assistant, conversation);
    });
  }
  if (const auto request = only_key(row, {"instruction", "prompt"})) {
    read_side(*request, ChatRole::user, conversation);
  } else {
    conversation.push_back({.role = ChatRole::user});
  }
  std::string& text = conversation.back().content;
  for (const std::string_view name : {"question", "input", "context"}) {
    const auto field = find_key(row, {name});
    const std::string more = field ? read_content(*field) : "";
    if (!more.empty() && more != text) text.append(text.empty() ? "" : "\n\n").append(more);
  }
  read_side(*reply, ChatRole::assistant, conversation);
}

/// Keys that cannot be ignored as others are, since the text alone would teach the wrong thing.
inline void refuse_misleading_row(const JsonField& row) {
  if (const auto label = find_key(row, {"label"}); label && label->json() == false) {
    label->refuse("is false, so this is a reply not to give");
  }
  for (const std::string_view name : {"image", "images", "video", "videos", "audio", "audios"}) {
    const auto media = find_key(row, {name});
    if (media && !is_empty_text(*media)) media->refuse("is not supported, since a model reads only text");
  }
}

/// `place` names the file and line in errors.
inline Conversation read_conversation(const Json& value, const std::string& place) {
  const JsonField row(value, place);
  Conversation conversation;
  if (value.is_array()) {
    read_messages(row, true, conversation);
    return conversation;
  }
  refuse_misleading_row(row);
  if (const auto list = find_key(row, {"messages", "conversations", "conversation"})) {
    read_messages(*list, true, conversation);
    if (conversation.back().role != ChatRole::assistant) {
      if (const auto reply = reply_of(row)) read_side(*reply, ChatRole::assistant, conversation);
    }
  } else {
    read_pair(row, conversation);
  }
  const auto system = find_key(row, {"system", "system_prompt"});
  if (system && conversation.front().role != ChatRole::system && !read_content(*system).empty()) {
    conversation.insert(conversation.begin(), {ChatRole::system, read_content(*system)});
  }
  return conversation;
}

}  // namespace quern::detail
