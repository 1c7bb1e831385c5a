// Reads a conversation from a row in any of the usual styles: messages, ShareGPT, prompt and completion, Alpaca.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/data/conversations/row_messages.hpp"
#include "quern/io/containers/tables.hpp"

namespace quern::detail {

/// As in ConversationOptions.
struct RowStyle {
  std::string field{};
  bool as_first_release = false;
};

class RowReader {
 public:
  /// Its errors name the key, but not the file.
  static ChatRow read(const jinja::Value& value, jinja::Arena& arena, const RowStyle& style = {}) {
    ChatRow row;
    const RowField field(value, arena);
    if (field.is_list() && style.field.empty()) {
      MessageReader(row, style.as_first_release).read_messages(field, true);
    } else {
      RowReader(field, row, style.as_first_release).read_object(style.field);
    }
    return row;
  }

 protected:
  RowReader(const RowField& field, ChatRow& row, bool as_first_release)
      : object_(field),
        row_(row),
        turns_(row.conversation),
        messages_(row, as_first_release),
        as_first_release_(as_first_release) {}

  void read_object(const std::string& column) {
    refuse_misleading_row();
    const std::string chosen = ascii_lower(strip(column));
    const auto list = column.empty() ? object_.take_filled({"messages", "conversations", "conversation"})
                                     : object_.take_filled({chosen});
    if (!list && !column.empty()) object_.field().refuse("has no \"", column, "\" for `field`; its keys are ", keys());
    if (!list) {
      read_pair();
    } else if (const RowField given = list->unquoted(); given.is_object() && !column.empty()) {
      RowReader(given, row_, as_first_release_).read_object({});
    } else {
      if (given.value().is_string() && !column.empty()) refuse_document();
      messages_.read_messages(given, true);
      if (turns_.empty()) given.refuse("is empty");
      if (const auto reply = turns_.back().role != ChatRole::assistant ? reply_field() : std::nullopt)
        read_reply(*reply);
    }
    if (!as_first_release_) {
      read_context();
      read_marks();
    }
    read_system_and_rest();
  }

  void read_system_and_rest() {
    if (const auto system = object_.peek({"system", "system_prompt"})) {
      const ChatMessage rules{ChatRole::system, messages_.text_of(*system)};
      if (turns_.front().role != ChatRole::system && !rules.content.empty()) turns_.insert(turns_.begin(), rules);
      if (turns_.front().content == rules.content) object_.take({"system", "system_prompt"});
    }
    object_.list_unused(row_.unused_keys);
  }

  std::string keys() const { return object_.names(); }

  [[noreturn]] void refuse_document() const {
    fail("the row is a document, not a conversation; its keys are ", keys(),
         ". Documents are read by `prepare`, or with `tokenize_rows`");
  }

  /// Keys that cannot be left unused as others are, since the text alone would teach the wrong thing.
  void refuse_misleading_row() {
    // A label of 0 is usually a class.
    if (const auto label = object_.peek({"label"}); label && as_switch(*label)) {
      const bool is_boolean =
          label->value().is(jinja::Type::boolean) ||
          (!as_first_release_ && label->value().is_string() && is_one_of(label->text(), {"true", "false"}));
      if (is_boolean && !read_switch(*object_.take({"label"})))
        label->refuse("is false, so this is a reply not to give");
    }
    if (const auto tag = as_first_release_ ? std::nullopt : object_.take_filled({"kto_tag"}); tag && !read_switch(*tag))
      tag->refuse("is false, so this is a reply not to give");
    if (const auto media = object_.take_filled({"image", "images", "video", "videos", "audio", "audios"}))
      media->refuse("is not supported, since a model reads only text");
  }

  void read_context() {
    if (const auto tools = object_.take_filled({"tools", "functions"}))
      row_.context.tools = MessageReader::read_tools(*tools);
    jinja::Arena& arena = object_.field().arena();
    jinja::Growing<jinja::Entry> variables;
    if (const auto given = object_.take_filled({"chat_template_kwargs"}))
      variables.append(arena, given->unquoted().entries());
    if (const auto documents = object_.peek({"documents"}); documents && documents->is_list())
      jinja::put(arena, variables, jinja::borrowed_text(arena, "documents"), object_.take({"documents"})->value());
    if (variables.size > 0) row_.context.variables = jinja::json_of(jinja::Value::of_entries(variables.all()));
  }

  void read_marks() {
    for (const std::string_view key :
         {"train", "training", "trainable", "loss", "loss_mask", "weight", "loss_weight", "masked"}) {
      std::optional<RowField> mark = object_.peek({key});
      if (mark) mark = mark->unquoted();
      if (!mark || (!mark->is_list() && !as_switch(*mark))) continue;
      if (mark->is_list() && mark->size() != turns_.size())
        mark->refuse("must have a 0 or 1 for each of the ", turns_.size(), " messages");
      for (std::size_t at = 0; at < turns_.size(); ++at)
        turns_[at].supervised =
            turns_[at].supervised && read_switch(mark->is_list() ? (*mark)[at] : *mark) != (key == "masked");
      object_.take({key});
    }
  }

  /// The one of these keys that is not empty, or else one that is. Two that differ leave it open which was meant.
  std::optional<RowField> only_key(KeyNames names) {
    std::optional<RowField> chosen = object_.peek(names);
    std::string_view chosen_name;
    for (const std::string_view name : names) {
      const std::optional<RowField> field = object_.take_filled({name});
      if (!field) continue;
      if (!chosen_name.empty() && !jinja::are_equal(field->arena(), chosen->value(), field->value()))
        object_.field().refuse("has both \"", chosen_name, "\" and \"", name, "\", which differ; keep one");
      chosen = field;
      chosen_name = name;
    }
    return chosen;
  }

  std::optional<RowField> reply_field() { return only_key({"completion", "output", "response", "answer"}); }

  /// Either side of a pair is one message's text, or a list of messages.
  void read_side(const RowField& field, ChatRole role) {
    // A cell of CSV holds them as JSON.
    const bool is_json =
        !as_first_release_ && field.value().is_string() && field.text().starts_with('[') && Json::accept(field.text());
    const RowField list = is_json ? field.unquoted() : field;
    if (list.is_list() && list.size() > 0 && list[0].is_object()) {
      const RowObject first(list[0]);
      if (first.peek({"role", "from"}) && (!is_json || first.peek({"content", "value", "tool_calls"})))
        return messages_.read_messages(list, role == ChatRole::assistant);
    }
    if (role == ChatRole::assistant && field.is_list() && field.size() > 1 && field[0].value().is_string())
      field.refuse("lists ", field.size(), " replies, which may be alternatives; keep one, or join them");
    messages_.read_content(field, turns_.emplace_back(ChatMessage{.role = role}));
  }

  void read_reply(const RowField& field) {
    read_side(field, ChatRole::assistant);
    if (!as_first_release_ && turns_.back().role == ChatRole::assistant)
      messages_.read_reasoning(object_, turns_.back());
  }

  void read_pair() {
    const auto reply = reply_field();
    if (!reply || !object_.peek({"instruction", "prompt", "question", "input"})) {
      if (object_.peek({"text"})) refuse_document();
      object_.field().refuse(R"(needs a list of "messages" or "conversations", a "prompt" and a "completion", or an )",
                             R"("instruction" and an "output"; its keys are )", keys(),
                             " (`field` names a list of messages)");
    }
    read_request();
    read_reply(*reply);
  }

  /// All that comes before the reply of a pair.
  void read_request() {
    if (const auto given = object_.take_filled({"history"})) {
      const RowField history = given->unquoted();
      for (std::size_t at = 0; at < history.size(); ++at) {
        if (history[at].size() > 2 && !as_first_release_) history[at].refuse("must be a pair");
        read_side(history[at][0], ChatRole::user);
        read_side(history[at][1], ChatRole::assistant);
      }
    }
    if (const auto request = only_key({"instruction", "prompt"})) {
      read_side(*request, ChatRole::user);
    } else {
      turns_.push_back({.role = ChatRole::user});
    }
    std::string& text = turns_.back().content;
    for (const std::string_view name : {"question", "input", "context"}) {
      const auto field = object_.take({name});
      const std::string more = field ? messages_.text_of(*field) : "";
      if (!more.empty() && more != text) text.append(text.empty() ? "" : "\n\n").append(more);
    }
  }

  RowObject object_;
  ChatRow& row_;
  Conversation& turns_;
  MessageReader messages_;
  bool as_first_release_;
};

}  // namespace quern::detail
