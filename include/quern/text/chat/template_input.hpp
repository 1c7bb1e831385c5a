// One conversation as a chat template's variables. It renders any start of the conversation, and knows which parts of
// the messages were written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/chat/conversation.hpp"
#include "quern/text/chat/rendering.hpp"
#include "quern/text/jinja/from_json.hpp"
#include "quern/text/jinja/template.hpp"

namespace quern::detail {

/// A template, and the variables that are the same for every conversation.
struct TemplateProgram {
  /// `local_time` is for strftime_now.
  TemplateProgram(std::string_view source, const Tokenizer& tokenizer, Index local_time)
      : code(source), variables(code.variables()), now(local_time) {
    code.set(variables, "documents", jinja::Value::none());
    for (const auto& [name, token] : tokenizer.named_tokens())
      code.set(variables, name, jinja::copied_text(constants, token));
  }

  jinja::Template code;
  jinja::Arena constants;
  jinja::Template::Variables variables;
  Index now;
  bool sets_thinking = false;  ///< the user has chosen enable_thinking
};

/// The shapes in which templates differ in taking a message.
struct MessageShape {
  bool content_as_parts = false;  ///< [{"type": "text", "text": ...}]
  bool arguments_as_text = false;
  bool null_content_with_calls = false;
  std::string_view reasoning_key = "reasoning_content";  ///< empty for a part of the content
};

/// The variables in a JSON object, which may not take the place of the conversation.
inline std::span<const jinja::Entry> template_variables(jinja::Arena& arena, std::string_view json,
                                                        jinja::Source source) {
  if (json.empty()) return {};
  const jinja::Value all = jinja::ValueReader::read(arena, json, source, "the template's variables");
  require(all.is(jinja::Type::dictionary), "the template's variables must be a JSON object, not ", all.type_name());
  for (const char* name : {"messages", "tools", "add_generation_prompt"})
    require(all.find(name) == nullptr, "\"", name, "\" cannot be one of the template's variables");
  return all.entries();
}

class TemplateInput {
 public:
  enum class Field : std::uint8_t { content, reasoning, call, arguments, call_id, name, tools };

  /// A field of a message. Its source is its place in parts() plus one.
  struct Part {
    Field field;
    Index message;            ///< -1 for the context
    std::size_t written = 0;  ///< the most bytes that a rendering has had of it
  };

  /// The source of what is not in parts(), and never becomes a control token either.
  static constexpr jinja::Source untracked = jinja::generation_bit - 1;

  /// The arguments must outlive it.
  TemplateInput(const TemplateProgram& program, const MessageShape& shape, const Conversation& conversation,
                const ChatContext& context)
      : program_(program), shape_(shape), variables_(program.variables), sets_thinking_(program.sets_thinking) {
    parts_.reserve(conversation.size() + 2);
    for (const ChatMessage& turn : conversation) messages_.push(arena_, message_value(turn));
    const Value tools =
        context.tools.empty() ? Value::none() : json(context.tools, track(Field::tools, -1), "the tools");
    require(tools.is_null() || tools.has_items(), "the tools must be a JSON list, not ", tools.type_name());
    program.code.set(variables_, "tools", tools);
    bytes_ += std::ssize(context.variables);
    for (const auto& [name, value] : template_variables(arena_, context.variables, untracked)) {
      program.code.set(variables_, name.view(), value);
      sets_thinking_ = sets_thinking_ || name.view() == "enable_thinking";
      if (!program.code.mentions(name.view())) unused_variables_.emplace(name.view().substr(0, 40));
    }
  }

  const std::vector<Part>& parts() const { return parts_; }
  const std::set<std::string>& unused_variables() const { return unused_variables_; }
  bool leaves_thinking_open() const { return !sets_thinking_ && program_.code.mentions("enable_thinking"); }

  /// The message that a run is from; -1 if none.
  Index message_of(const Rendering::Run& run) const {
    return run.source == jinja::from_template || run.source == untracked ? -1 : parts_[run.source - 1].message;
  }

  Part* find(Field field, Index message) {
    const auto found =
        std::ranges::find_if(parts_, [&](const Part& p) { return p.field == field && p.message == message; });
    return found == parts_.end() ? nullptr : &*found;
  }

  /// The first `count` messages, and if `cued` what asks for a reply.
  Rendering render(std::size_t count, bool cued, std::optional<bool> thinking = {}) {
    const jinja::Template& code = program_.code;
    code.set(variables_, "messages", jinja::Values(messages_.all().first(count)));
    code.set(variables_, "add_generation_prompt", Value::of_bool(cued));
    if (leaves_thinking_open()) code.set(variables_, "enable_thinking", thinking ? Value::of_bool(*thinking) : Value());
    // Some templates look through all the messages for each one.
    const Index pairs = static_cast<Index>(std::min<std::size_t>(count * count, 1 << 24));
    jinja::Arena arena({.bytes = (32 << 20) + 256 * (bytes_ + pairs), .steps = (4 << 20) + 256 * (bytes_ + pairs)});
    const jinja::Text text = code.render(arena, variables_, program_.now);
    Rendering rendering;
    rendering.text.reserve(text.size);
    rendering.runs.reserve(text.buffer->runs.size + 1);
    counts_.assign(parts_.size(), 0);
    text.for_each_run([&](std::string_view bytes, jinja::Source marked) {
      const jinja::Source source = marked & ~jinja::generation_bit;
      rendering.append(bytes, source, source != marked);
      if (source == jinja::from_template || source == untracked) return;
      parts_[source - 1].written = std::max(parts_[source - 1].written, counts_[source - 1] += bytes.size());
    });
    return rendering;
  }

 private:
  using Value = jinja::Value;
  using Entries = jinja::Growing<jinja::Entry>;

  jinja::Source track(Field field, Index message) {
    parts_.push_back({field, message});
    return static_cast<jinja::Source>(parts_.size());
  }

  Value word(std::string_view text) { return jinja::borrowed_text(arena_, text); }

  /// A template may trim blank text away, so that is not tracked.
  Value quoted(std::string_view text, Field field) {
    bytes_ += std::ssize(text);
    require(bytes_ <= max_json_bytes, "the conversation is too long: the limit is ", max_json_bytes >> 20, " MiB");
    return jinja::borrowed_text(arena_, text, strip_left(text).empty() ? untracked : track(field, messages_.size));
  }

  Value json(std::string_view text, jinja::Source source, std::string_view name) {
    bytes_ += std::ssize(text);
    return jinja::ValueReader::read(arena_, text, source, name);
  }

  void add(Entries& entries, std::string_view key, const Value& value) { entries.push(arena_, {word(key), value}); }

  Value typed_part(std::string_view type, const Value& value) {
    Entries entries;
    add(entries, "type", word(type));
    add(entries, type, value);
    return Value::of_entries(entries.all());
  }

  Value call_value(const ToolCall& call) {
    Entries function, entries;
    add(function, "name", quoted(call.name, Field::call));
    const bool is_empty = call.arguments.find('"') == std::string::npos;
    const jinja::Source source = is_empty ? untracked : track(Field::arguments, messages_.size);
    const Value arguments = json(call.arguments, source, "the arguments of a tool call");
    require(arguments.is(jinja::Type::dictionary), "the arguments of a tool call must be a JSON object");
    add(function, "arguments",
        shape_.arguments_as_text ? jinja::copied_text(arena_, jinja::json_of(arguments), source) : arguments);
    if (!call.id.empty()) add(entries, "id", quoted(call.id, Field::call_id));
    add(entries, "type", word("function"));
    add(entries, "function", Value::of_entries(function.all()));
    return Value::of_entries(entries.all());
  }

  Value content_value(const ChatMessage& turn) {
    if (shape_.null_content_with_calls && !turn.tool_calls.empty() && turn.content.empty()) return Value::none();
    const Value text = quoted(turn.content, Field::content);
    const bool holds_reasoning = shape_.reasoning_key.empty() && !turn.reasoning.empty();
    if (!shape_.content_as_parts && !holds_reasoning) return text;
    jinja::Growing<Value> parts;
    if (holds_reasoning) parts.push(arena_, typed_part("thinking", quoted(turn.reasoning, Field::reasoning)));
    parts.push(arena_, typed_part("text", text));
    return jinja::Values(parts.all());
  }

  Value message_value(const ChatMessage& turn) {
    Entries entries;
    add(entries, "role", word(name_of(turn.role)));
    add(entries, "content", content_value(turn));
    if (!turn.reasoning.empty() && !shape_.reasoning_key.empty())
      add(entries, shape_.reasoning_key, quoted(turn.reasoning, Field::reasoning));
    jinja::Growing<Value> calls;
    for (const ToolCall& call : turn.tool_calls) calls.push(arena_, call_value(call));
    if (calls.size > 0) add(entries, "tool_calls", jinja::Values(calls.all()));
    if (!turn.tool_call_id.empty()) add(entries, "tool_call_id", quoted(turn.tool_call_id, Field::call_id));
    if (!turn.name.empty()) add(entries, "name", quoted(turn.name, Field::name));
    return Value::of_entries(entries.all());
  }

  const TemplateProgram& program_;
  MessageShape shape_;
  jinja::Arena arena_;
  jinja::Template::Variables variables_;
  jinja::Growing<Value> messages_;
  std::vector<Part> parts_;
  std::vector<std::size_t> counts_;
  std::set<std::string> unused_variables_;
  Index bytes_ = 0;
  bool sets_thinking_;
};

/// Where the text from messages `first` to `last` lies in a rendering. If there is none, it starts at npos and ends at
/// 0.
inline ByteRange extent_of(const TemplateInput& input, const Rendering& rendering, Index first, Index last) {
  ByteRange extent{std::string::npos, 0};
  for (const Rendering::Run& run : rendering.runs) {
    const Index message = input.message_of(run);
    if (message >= first && message <= last) extent = {std::min(extent.start, run.start), run.end};
  }
  return extent;
}

}  // namespace quern::detail
