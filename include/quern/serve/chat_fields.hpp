// Reads the fields that only a chat request has: messages, tools, the choice among them, and the reply's format.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/serve/request_fields.hpp"
#include "quern/text/chat/conversation.hpp"

namespace quern::detail::serve {

inline constexpr const char* any_object = R"({"type": "object"})";

/// JSON is kept as text, since the order of its keys matters to a model.
struct Tool {
  std::string name{}, definition{}, parameters{};
  bool is_strict = false;
};

struct ToolChoice {
  bool forbids = false, demands = false;
  std::vector<std::string> names{};  ///< empty for all
};

inline std::string read_content(const RowField& field) {
  if (!field.is_list()) return std::string(field.text());
  std::string content;
  for (std::size_t at = 0; at < field.size(); ++at) {
    Members part(field[at]);
    const bool is_refusal = part.text("type") == "refusal";
    if (!is_refusal) part.require_type("text");
    content += part.need(is_refusal ? "refusal" : "text").text();
    part.finish({"prompt_cache_breakpoint", "cache_control"});
  }
  return content;
}

inline ToolCall read_call(const RowField& field) {
  Members outer(field);
  outer.require_type("function");
  Members function(outer.need("function"));
  ToolCall call{.name = std::string(function.need("name").text()), .id = outer.text("id")};
  if (call.name.empty()) field.refuse("has an empty name");
  if (const auto given = function.take("arguments"); given && !given->is_empty_text()) {
    if (!given->is_object()) require_strict_json(given->text(), given->path(true));
    const RowField arguments = given->unquoted();
    if (!arguments.is_object()) given->refuse("must be a JSON object");
    call.arguments = jinja::json_of(arguments.value());
  }
  // Clients send replies back as they hold them, with what they have added.
  function.finish({"parsed_arguments"});
  outer.finish({"index"});
  return call;
}

inline ChatRole read_role(const RowField& field) {
  using enum ChatRole;
  for (const ChatRole role : {system, user, assistant, tool}) {
    if (field.text() == name_of(role)) return role;
  }
  if (field.text() != "developer") field.refuse("must be system, developer, user, assistant or tool");
  return system;
}

inline ChatMessage read_message(const RowField& field) {
  Members members(field);
  ChatMessage turn{.role = read_role(members.need("role")), .name = members.text("name")};
  if (turn.role == ChatRole::tool) turn.tool_call_id = members.need("tool_call_id").text();
  if (turn.role != ChatRole::assistant) {
    turn.content = read_content(members.need("content"));
    members.finish();
    return turn;
  }
  if (const auto content = members.take("content")) turn.content = read_content(*content);
  turn.content += members.text("refusal");
  turn.reasoning = members.text("reasoning_content");
  const std::string reasoning = members.text("reasoning");
  if (turn.reasoning.empty()) turn.reasoning = reasoning;
  if (!reasoning.empty() && reasoning != turn.reasoning) field.refuse("has two different texts of reasoning");
  const auto calls = members.take("tool_calls");
  for (std::size_t at = 0; calls && at < calls->size(); ++at) turn.tool_calls.push_back(read_call((*calls)[at]));
  members.finish({"annotations", "parsed"});
  return turn;
}

inline Conversation read_messages(const RowField& list) {
  constexpr std::size_t most = 4096;  // Some templates take quadratic time.
  if (list.size() == 0 || list.size() > most) list.refuse("must have from 1 to ", most, " messages");
  Conversation messages;
  for (std::size_t at = 0; at < list.size(); ++at) messages.push_back(read_message(list[at]));
  return messages;
}

inline std::string read_schema(const RowField& field) {
  if (!field.is_object()) field.refuse("must be a JSON schema, as an object");
  return jinja::json_of(field.value());
}

/// A call's arguments are always an object. An empty schema says that there are none.
inline std::string read_parameters(const std::optional<RowField>& field) {
  std::string schema = field ? read_schema(*field) : "{}";
  const Json json = Json::parse(schema);
  if (json.empty()) return R"({"type": "object", "properties": {}, "additionalProperties": false})";
  if (!json.contains("type")) return R"({"type": "object", )" + schema.substr(1);
  if (field && json["type"] != "object") field->refuse("must have the type object");
  return schema;
}

inline Tool read_tool(const RowField& field) {
  Members outer(field);
  outer.need("type");
  outer.require_type("function");
  Members function(outer.need("function"));
  const RowField name = function.need("name");
  // The name goes into the text that a forced call is made to start with, where it must spell no control token.
  constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  if (name.text().empty() || name.text().size() > 128 || name.text().find_first_not_of(letters) != std::string::npos)
    name.refuse("must be from 1 to 128 letters, digits, underscores, hyphens and dots");
  const auto parameters = function.take("parameters"), strict = function.take("strict");
  function.text("description");
  function.finish();
  outer.finish({"cache_control"});
  return {std::string(name.text()), jinja::json_of(field.value()), read_parameters(parameters),
          strict && read_flag(*strict)};
}

inline std::vector<Tool> read_tools(const RowField& list) {
  if (list.size() > 128) list.refuse("has more than 128 tools");
  std::vector<Tool> tools;
  for (std::size_t at = 0; at < list.size(); ++at) {
    Tool tool = read_tool(list[at]);
    if (std::ranges::count(tools, tool.name, &Tool::name) > 0) list.refuse("has \"", tool.name, "\" twice");
    tools.push_back(std::move(tool));
  }
  return tools;
}

inline std::string read_named_function(const RowField& field) {
  Members outer(field);
  outer.require_type("function");
  Members function(outer.need("function"));
  std::string name(function.need("name").text());
  function.finish();
  outer.finish();
  return name;
}

inline ToolChoice read_tool_mode(const RowField& field) {
  const std::string_view mode = field.text();
  if (mode != "none" && mode != "auto" && mode != "required") field.refuse("must be none, auto or required");
  return {.forbids = mode == "none", .demands = mode == "required"};
}

inline ToolChoice read_tool_choice(const RowField& field) {
  if (!field.is_object()) return read_tool_mode(field);
  Members outer(field);
  if (outer.text("type") != "allowed_tools") return {.demands = true, .names = {read_named_function(field)}};
  Members allowed(outer.need("allowed_tools"));
  ToolChoice choice = read_tool_mode(allowed.need("mode"));
  const RowField list = allowed.need("tools");
  if (list.size() == 0) list.refuse("is empty");
  for (std::size_t at = 0; at < list.size(); ++at) choice.names.push_back(read_named_function(list[at]));
  allowed.finish();
  outer.finish();
  return choice;
}

/// The schema of the reply; empty for plain text.
inline std::string read_response_format(const RowField& field) {
  Members outer(field);
  const RowField type = outer.need("type");
  std::string schema = type.text() == "text" ? "" : any_object;
  if (type.text() == "json_schema") {
    Members described(outer.need("json_schema"));
    schema = read_schema(described.need("schema"));
    described.finish({"name", "description", "strict"});
  } else if (type.text() != "text" && type.text() != "json_object") {
    type.refuse("must be text, json_object or json_schema");
  }
  outer.finish();
  return schema;
}

}  // namespace quern::detail::serve
