// Reads messages, their tool calls and the tools, in OpenAI's, ShareGPT's and LLaMA-Factory's shapes.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/data/conversations/row_fields.hpp"
#include "quern/text/chat/conversation.hpp"
#include "quern/text/chat/reasoning_tags.hpp"

namespace quern::detail {

/// What a row says.
struct ChatRow {
  Conversation conversation{};
  ChatContext context{};
  std::set<std::string> unused_keys{}, remarks{};
};

class MessageReader {
 public:
  /// `as_first_release` is as in ConversationOptions.
  MessageReader(ChatRow& row, bool as_first_release) : row_(row), as_first_release_(as_first_release) {}

  /// A string, or a list of text parts. Other data is written as JSON, such as the 42 that a spreadsheet made a number.
  void read_content(const RowField& field, ChatMessage& turn) const {
    if (field.value().is_string()) {
      turn.content += field.text();
    } else if (!is_parts(field)) {
      if (as_first_release_ && !field.value().is(jinja::Type::integer)) field.refuse("is not text");
      if (field.value().is_null()) field.refuse("must be a string, not null");
      turn.content += jinja::json_of(field.value());
    } else if (field.is_object()) {
      read_part(RowObject(field), turn);
    } else {
      if (field.size() > 1 && field[0].value().is_string())
        row_.remarks.emplace("made from a list of strings, joined with nothing between them");
      for (std::size_t at = 0; at < field.size(); ++at) {
        field[at].is_object() ? read_part(RowObject(field[at]), turn) : read_content(field[at], turn);
      }
    }
  }

  std::string text_of(const RowField& field) const {
    ChatMessage turn;
    read_content(field, turn);
    return std::move(turn.content);
  }

  void read_messages(const RowField& list, bool supervised) const {
    for (std::size_t at = 0; at < list.size(); ++at) read_message(RowObject(list[at]), supervised);
  }

  /// Whether a field is one message, as against content.
  static bool is_message(const RowField& field) { return field.is_object() && RowObject(field).peek({"role", "from"}); }
  void read_one(const RowField& message) const { read_message(RowObject(message), true); }

  void read_reasoning(RowObject& object, ChatMessage& turn) const {
    for (const std::string_view key : {"reasoning_content", "reasoning", "thinking", "thought"}) {
      const std::optional<RowField> found = object.peek({key});
      if (!found || (!found->value().is_string() && !is_parts(*found)) ||
          (as_first_release_ && key != "reasoning_content"))
        continue;
      if (turn.reasoning.empty()) turn.reasoning = text_of(*found);
      if (turn.reasoning == text_of(*found)) object.take({key});
    }
  }

  /// The ways in which trainers say that something is not to be trained.
  bool is_trained(RowObject& object) const {
    bool trained = true;
    if (const auto weight = object.take_filled({"weight"})) trained = read_switch(*weight);
    if (as_first_release_) return trained;
    for (const std::string_view key :
         {"train", "training", "trainable", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"}) {
      if (const auto mark = object.take_filled({key})) trained = read_switch(*mark) && trained;
    }
    if (const auto mark = object.take_filled({"masked"})) trained = !read_switch(*mark) && trained;
    if (const auto mark = object.peek({"loss"}); mark && as_switch(*mark))
      trained = read_switch(*object.take({"loss"})) && trained;
    if (const auto mark = object.take_filled({"train_detail", "training_detail", "train_details"}))
      mark->refuse("trains only a part of a message, which is not supported");
    if (const auto mark = object.take_filled({"mask"}))
      mark->refuse(R"(means "train" to some trainers and "do not train" to others; use "train" instead)");
    return trained;
  }

  /// As JSON. A bare function gets the wrapper that templates expect.
  static std::string read_tools(const RowField& field) {
    const RowField list = field.unquoted();
    std::string json;
    for (std::size_t at = 0; at < (list.is_object() ? 1 : list.size()); ++at) {
      const RowField tool = list.is_object() ? list : list[at].unquoted();
      const RowObject object(tool);
      const bool is_bare = !object.peek({"function"});
      if (is_bare && !object.peek({"name"})) tool.refuse(R"(has no "function" or "name")");
      json.append(at == 0 ? "[" : ", ").append(is_bare ? R"({"type": "function", "function": )" : "");
      json.append(jinja::json_of(tool.value())).append(is_bare ? "}" : "");
    }
    return json.empty() ? json : json + "]";
  }

 private:
  /// An object with a "text" among other keys, and no type, is data.
  bool is_part(const RowField& field) const {
    if (!field.is_object()) return false;
    const jinja::Value* type = field.value().find("type");
    if (type == nullptr || type->is_null())
      return field.value().find("text") != nullptr && (as_first_release_ || field.entries().size() == 1);
    return type->is_string() &&
           is_one_of(type->view(), {"text",        "input_text", "output_text", "thinking",    "reasoning",
                                    "image",       "image_url",  "input_image", "audio",       "audio_url",
                                    "input_audio", "video",      "video_url",   "file",        "input_file",
                                    "binary",      "tool_use",   "tool_call",   "tool_result", "refusal"});
  }

  /// A list is data too, unless it has a part in it, or only strings.
  bool is_parts(const RowField& field) const {
    if (!field.is_list()) return is_part(field);
    for (std::size_t at = 0; at < field.size(); ++at) {
      if (is_part(field[at])) return true;
    }
    return as_first_release_ || std::ranges::all_of(field.value().items(), &jinja::Value::is_string);
  }

  void read_part(RowObject part, ChatMessage& turn) const {
    const std::optional<RowField> given = part.take({"type"});
    const std::string_view type = given ? given->text() : "text";
    if (is_one_of(type, {"thinking", "reasoning"}) && !as_first_release_) {
      turn.reasoning += text_of(part.need({"thinking", "reasoning", "text", "value"}));
    } else {
      if (!is_one_of(type, {"text", "input_text", "output_text"}))
        part.field().refuse("has the type \"", type.substr(0, 40), "\", not text");
      turn.content += (as_first_release_ ? part.need({"text"}) : part.need({"text", "value", "content"})).text();
    }
    if (!as_first_release_ && turn.role == ChatRole::assistant && !is_trained(part))
      part.field().refuse("is not to be trained, but only a whole message can be left out");
    part.list_unused(row_.unused_keys);
  }

  ToolCall read_call(const RowField& field) const {
    RowObject outer(field);
    outer.take({"type"});
    outer.take({"index"});
    const std::optional<RowField> id = outer.take({"id", "call_id"}), function = outer.take({"function"});
    std::optional<RowObject> inner;
    RowObject& named = function ? inner.emplace(function->unquoted()) : outer;
    ToolCall call{.name = std::string(named.need({"name"}).text()), .id = id ? text_of(*id) : ""};
    if (call.name.empty()) field.refuse("has an empty name");
    if (const auto given = named.take_filled({"arguments", "parameters", "args", "input"})) {
      const RowField arguments = given->unquoted();
      if (!arguments.is_object()) given->refuse("must be an object, or one as JSON in a string");
      call.arguments = jinja::json_of(arguments.value());
    }
    outer.list_unused(row_.unused_keys);
    named.list_unused(row_.unused_keys);
    return call;
  }

  void read_calls(const RowField& field, ChatMessage& turn) const {
    if (as_first_release_) field.refuse("calls a tool");
    const RowField calls = field.unquoted();
    if (calls.is_object()) return turn.tool_calls.push_back(read_call(calls));
    for (std::size_t at = 0; at < calls.size(); ++at) turn.tool_calls.push_back(read_call(calls[at].unquoted()));
  }

  /// ShareGPT's kind of message, whose text is the calls, perhaps after reasoning and in tags.
  void read_calls_in_content(const RowField& content, ChatMessage& turn) const {
    if (!content.value().is_string() || strip_left(content.text()).find_first_of("[{") == 0)
      return read_calls(content, turn);
    const auto [thought, calls] = split_reasoning(content.text());
    if (!thought.empty() && !turn.reasoning.empty() && thought != turn.reasoning)
      content.refuse("has other reasoning than its message");
    if (!thought.empty()) turn.reasoning = thought;
    for (const std::string_view tagged : split_at(calls, "</tool_call>")) {
      std::string_view json = strip(tagged);
      if (json.starts_with("<tool_call>")) json.remove_prefix(json.find('>') + 1);
      if (!json.empty()) read_calls(content.parsed(json), turn);
    }
    if (turn.tool_calls.empty()) content.refuse("holds no tool call");
  }

  ChatRole read_role(const RowField& field) const {
    const std::string_view name = field.text();
    if (is_one_of(name, {"user", "human"})) return ChatRole::user;
    if (is_one_of(name, {"assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"}))
      return ChatRole::assistant;
    if (is_one_of(name, {"system", "developer"})) return ChatRole::system;
    if (!as_first_release_ && is_one_of(name, {"tool", "function", "observation", "ipython", "tool_response",
                                               "tool_result", "function_response"}))
      return ChatRole::tool;
    field.refuse("is \"", name.substr(0, 40), "\", but must be system, user, assistant or tool");
  }

  void read_message(RowObject object, bool supervised) const {
    const RowField role = object.need({"role", "from"});
    ChatMessage turn{.role = read_role(role), .supervised = supervised};
    const bool is_reply = turn.role == ChatRole::assistant;
    const bool is_only_calls = is_reply && is_one_of(role.text(), {"function_call", "tool_call"});
    if (const auto calls = object.take_filled({"tool_calls", "function_call"})) {
      if (!is_reply) calls->refuse("must be the assistant's");
      read_calls(*calls, turn);
    }
    if (is_reply) read_reasoning(object, turn);
    if (is_only_calls) {
      read_calls_in_content(object.need({"content", "value"}), turn);
    } else if (turn.role == ChatRole::tool) {
      read_result(object, turn);
    } else if (turn.tool_calls.empty() || object.peek({"content", "value"})) {
      read_content(object.need({"content", "value"}), turn);
    }
    if (is_reply) turn.supervised = is_trained(object) && supervised;
    // Another's message is never trained, so a mark there that asks for it stays unused.
    for (const std::string_view key : {"weight", "train", "training", "loss_mask", "step_loss_mask", "loss"}) {
      if (const auto mark = is_reply ? std::nullopt : object.peek({key}); mark && as_switch(*mark) == false)
        object.take({key});
    }
    if (const auto name = as_first_release_ ? std::nullopt : object.take({"name"})) turn.name = text_of(*name);
    object.list_unused(row_.unused_keys);
    // Calls that follow the assistant's words are part of the same turn.
    ChatMessage* before = row_.conversation.empty() ? nullptr : &row_.conversation.back();
    if (is_only_calls && before != nullptr && before->role == turn.role && before->supervised == turn.supervised &&
        turn.reasoning.empty()) {
      before->tool_calls.insert(before->tool_calls.end(), turn.tool_calls.begin(), turn.tool_calls.end());
    } else {
      row_.conversation.push_back(std::move(turn));
    }
  }

  /// A result that is not text is data, even an empty list or a list of strings.
  void read_result(RowObject& object, ChatMessage& turn) const {
    if (const auto id = object.take({"tool_call_id", "call_id"})) turn.tool_call_id = text_of(*id);
    if (const jinja::Value* given = object.field().value().find("content");
        given != nullptr && given->has_items() && !given->is_true()) {
      turn.content = "[]";
      return;
    }
    const RowField content = object.need({"content", "value"});
    const bool is_data =
        content.is_object() ||
        (content.is_list() && !(is_part(content[0]) && RowObject(content[0]).peek({"text", "image", "image_url"})));
    is_data ? void(turn.content = jinja::json_of(content.value())) : read_content(content, turn);
  }

  ChatRow& row_;
  bool as_first_release_;
};

}  // namespace quern::detail
