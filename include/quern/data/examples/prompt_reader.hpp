// Reads the messages that come before a reply, for the rows that have no single reply to learn.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/conversations/row_kind.hpp"
#include "quern/data/conversations/row_styles.hpp"
#include "quern/data/examples/scan.hpp"
#include "quern/text/chat_format.hpp"
#include "quern/text/tokenizer/encode_start.hpp"

namespace quern::detail {

class PromptReader : protected RowReader {
 protected:
  PromptReader(const RowField& field, ChatRow& row) : RowReader(field, row, false) {}

  /// It leaves no turn if the row has none of the usual keys.
  void read_prompt(const std::string& column) {
    refuse_misleading_row();
    const std::string chosen = ascii_lower(strip(column));
    const auto list = column.empty() ? object_.take_filled(message_keys) : object_.take_filled({chosen});
    if (!list && !column.empty()) object_.field().refuse("has no \"", column, "\" for `field`; its keys are ", keys());
    const auto input = object_.peek({"input"});
    if (list && !column.empty()) {
      read_side(*list, ChatRole::user);
    } else if (list) {
      messages_.read_messages(list->unquoted(), false);
      const auto copy = object_.peek({"prompt"});  // Some sets have the request twice.
      if (copy && copy->value().is_string() && std::ranges::count(turns_, copy->text(), &ChatMessage::content) > 0)
        object_.take({"prompt"});
    } else if (input && input->is_object() && input->value().find("messages") != nullptr) {  // OpenAI's
      RowObject request(*object_.take({"input"}));
      messages_.read_messages(request.need({"messages"}), false);
      if (const auto tools = request.take_filled({"tools"})) row_.context.tools = MessageReader::read_tools(*tools);
      request.list_unused(row_.unused_keys);
    } else if (object_.peek({"instruction", "prompt", "question", "input"})) {
      read_request();
    } else if (const auto other = object_.take_filled({"problem", "query"})) {
      read_side(*other, ChatRole::user);
    }
    const auto prompt = column.empty() ? object_.peek({"prompt"}) : list;
    is_text_ = turns_.size() == 1 && (!list || !column.empty()) && !(prompt && prompt->is_list()) &&
               !(input && input->is_object()) && !object_.peek({"system", "system_prompt"});
    if (turns_.size() == 1 && strip(turns_[0].content).empty()) turns_.clear();
  }

  /// Reads the keys beside the turns, of which there must be one by now.
  void finish(const ChatFormat& format, bool is_raw, RowNotes& notes) {
    if (!is_raw) read_context();
    read_system_and_rest();
    notes.unused_keys = row_.unused_keys;
    notes.remarks.insert(row_.remarks.begin(), row_.remarks.end());
    if (is_raw || !is_text_) return;
    const std::vector<TokenId> start =
        format.tokenizer().encode(turns_[0].content.substr(0, 40), {.allow_special = true});
    if (!start.empty() && format.tokenizer().is_special(start[0]))
      notes.remarks.emplace("put into the chat format, though they seem to be in one already; see `raw_text`");
  }

  bool is_text_ = false;  // The prompt is one string, and no list of messages.
};

}  // namespace quern::detail
