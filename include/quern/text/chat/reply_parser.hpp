// Reads a generated reply back into content, reasoning and tool calls. Whatever is not a whole call stays content.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/chat/channels.hpp"
#include "quern/text/chat/conversation.hpp"
#include "quern/text/chat/reasoning_tags.hpp"
#include "quern/text/jinja/from_json.hpp"
#include "quern/text/jinja/parser.hpp"

namespace quern::detail {

/// Without a closing tag, calls last until the next opening one.
inline constexpr std::array<TagPair, 7> call_tags{{{"<tool_call>", "</tool_call>"},
                                                   {"<|tool_call|>", "<|/tool_call|>"},
                                                   {"<|tool_call_start|>", "<|tool_call_end|>"},
                                                   {"<|tool_call>", "<tool_call|>"},
                                                   {"<function_calls>", "</function_calls>"},
                                                   {"[TOOL_CALLS]", ""},
                                                   {"<|python_tag|>", ""}}};

class ReplyParser {
 public:
  /// `tools` is a ChatContext's, and gives the types of arguments that are written as plain text.
  explicit ReplyParser(std::string_view tools) {
    if (!tools.empty()) tools_ = json(tools).items();
  }

  /// `open` is the tags of the reasoning that the prompt began, if it did.
  ChatMessage parse(std::string_view text, const TagPair* open, bool may_be_bare_json) {
    ChatMessage reply{.role = ChatRole::assistant};
    if (open == nullptr && channels::open(text) && text.find(channels::body_tags.open) != nowhere) {
      while (!text.empty()) {
        const channels::Header header(take_until(text, channels::body_tags.open));
        add_channel(header, take_until(text, channels::body_tags.close), reply);
      }
      return reply;
    }
    if (const TagPair* own = open == nullptr ? reasoning_opened_by(text) : nullptr) {
      open = own;
      text = strip_left(text).substr(own->open.size());
    }
    if (open != nullptr) {
      reply.reasoning = strip(take_until(text, open->close));
      text = strip_left(text);
    }
    if (may_be_bare_json && !tools_.empty() && strip_left(text).starts_with('{') && add_calls(text, reply))
      return reply;
    for (const auto& [opening, closing] : call_tags) {
      if (text.find(opening) == nowhere) continue;
      reply.content = take_until(text, opening, true);
      while (!text.empty()) {
        const std::string_view rest = text;
        text.remove_prefix(opening.size());
        const std::string_view body = closing.empty() ? take_until(text, opening, true) : take_until(text, closing);
        if (!add_calls(body, reply)) reply.content += rest.substr(0, rest.size() - text.size());
        reply.content += take_until(text, opening, true);
      }
    }
    reply.content += text;
    if (!reply.tool_calls.empty()) reply.content = std::string(strip(reply.content));
    return reply;
  }

  /// Adds the calls that stand between a pair of tags. False, with nothing added, unless all are whole.
  bool add_calls(std::string_view body, ChatMessage& reply) try {
    body = strip(body);
    const bool is_json =
        body.starts_with('{') || (body.starts_with('[') && strip_left(body.substr(1)).starts_with('{'));
    const Calls calls = is_json                                ? json_calls(json(body))
                        : body.starts_with("<function=")       ? tagged_calls(body)
                        : body.starts_with("call:")            ? Calls{gemma_call(body)}
                        : body.find("[ARGS]") < body.find('(') ? Calls{mistral_call(body)}
                                                               : python_calls(body);
    reply.tool_calls.insert(reply.tool_calls.end(), calls.begin(), calls.end());
    return !calls.empty();
  } catch (const InputError&) {
    return false;
  }

  /// Adds the text of one of gpt-oss's messages.
  void add_channel(const channels::Header& header, std::string_view body, ChatMessage& reply) {
    if (!header.function.empty() && Json::accept(body) && add_calls(message(header.function, "[ARGS]", body), reply))
      return;
    (header.is_reasoning ? reply.reasoning : reply.content) += body;
  }

 private:
  using Value = jinja::Value;
  using Type = jinja::Type;
  using Entries = jinja::Growing<jinja::Entry>;
  using Calls = std::vector<ToolCall>;

  static constexpr std::size_t nowhere = std::string_view::npos;

  /// Takes the text before a mark, or all of it.
  static std::string_view take_until(std::string_view& text, std::string_view mark, bool leaves_mark = false) {
    const std::string_view taken = text.substr(0, text.find(mark));
    text.remove_prefix(std::min(text.size(), taken.size() + (leaves_mark ? 0 : mark.size())));
    return taken;
  }

  Value json(std::string_view text) {
    return jinja::ValueReader::read(arena_, text, jinja::from_template, "the reply");
  }

  static Value member(const Value& object, std::string_view key) {
    const Value* found = object.is(Type::dictionary) ? object.find(key) : nullptr;
    return found != nullptr ? *found : Value();
  }

  static ToolCall call_of(std::string_view name, const Value& arguments, std::string_view id = {}) {
    require(!name.empty() && arguments.is(Type::dictionary), "it is no call");
    return {std::string(name), jinja::json_of(arguments), std::string(id)};
  }

  /// {"name": "f", "arguments": {...}}, or a list of those.
  Calls json_calls(const Value& given) {
    Calls calls;
    for (const Value& call : given.has_items() ? given.items() : jinja::Values(&given, 1)) {
      Value arguments = member(call, member(call, "arguments").is_defined() ? "arguments" : "parameters");
      if (arguments.is_string()) arguments = json(arguments.view());
      const Value id = member(call, "id");
      calls.push_back(call_of(member(call, "name").view(), arguments, id.is_string() ? id.view() : ""));
    }
    return calls;
  }

  /// f[CALL_ID]id[ARGS]{...}, where the id may be missing.
  ToolCall mistral_call(std::string_view body) {
    std::string_view id = take_until(body, "[ARGS]");
    const std::string_view name = take_until(id, "[CALL_ID]");
    return call_of(strip(name), json(body), id);
  }

  /// call:f{key:<|"|>text<|"|>}, which is JSON but for its bare keys and its unescaped strings.
  ToolCall gemma_call(std::string_view body) {
    constexpr std::string_view quote = "<|\"|>", punctuation = "{}[],:";
    take_until(body, ":");
    const std::string_view name = take_until(body, "{", true);
    std::string arguments;
    while (!(body = strip_left(body)).empty()) {
      if (body.starts_with(quote)) {
        body.remove_prefix(quote.size());
        arguments += print_json(take_until(body, quote));
        continue;
      }
      const std::size_t size = std::min(body.find_first_of(punctuation), body.size());
      const std::string_view word = strip(body.substr(0, size)), mark = body.substr(size, 1);
      arguments += mark == ":" && !word.empty() ? print_json(word) : std::string(word == "None" ? "null" : word);
      arguments += mark;
      body.remove_prefix(size + mark.size());
    }
    return call_of(strip(name), json(arguments));
  }

  /// <function=f><parameter=key>value</parameter></function>
  Calls tagged_calls(std::string_view body) {
    Calls calls;
    for (; body.starts_with("<function="); body = strip_left(body)) {
      take_until(body, "=");
      const std::string_view name = take_until(body, ">");
      Entries arguments;
      while ((body = strip_left(body)).starts_with("<parameter=")) {
        take_until(body, "=");
        const std::string_view key = take_until(body, ">");
        std::string_view text = take_until(body, "</parameter>");
        if (text.starts_with('\n')) text.remove_prefix(1);
        if (text.ends_with('\n')) text.remove_suffix(1);
        jinja::put(arena_, arguments, jinja::borrowed_text(arena_, key), typed(text, name, key));
      }
      require(body.starts_with("</function>"), "it is cut short");
      take_until(body, ">");
      calls.push_back(call_of(name, Value::of_entries(arguments.all())));
    }
    return body.empty() ? calls : Calls();
  }

  Value typed(std::string_view text, std::string_view function, std::string_view key) {
    const Value as_text = jinja::borrowed_text(arena_, text);
    for (const Value& tool : tools_) {
      const Value schema = member(tool, "function"), name = member(schema, "name");
      const Value type = member(member(member(member(schema, "parameters"), "properties"), key), "type");
      if (name.is_string() && name.view() == function && type.is_string() && type.view() == "string") return as_text;
    }
    if (text == "True" || text == "False" || text == "None")
      return text == "None" ? Value::none() : Value::of_bool(text == "True");
    return Json::accept(text) ? json(text) : as_text;
  }

  /// f(key="value"), one on each line or in a list. Jinja spells calls as Python does. Nothing is evaluated.
  Calls python_calls(std::string_view body) {
    using enum jinja::Node::Kind;
    Calls calls;
    for (const std::string_view line : body.starts_with('[') ? std::vector{body} : split_at(body, "\n")) {
      const jinja::Node tree = jinja::Parser::parse(message("{{ ", line, " }}"), arena_);
      require(tree.parts.size() == 1, "it is no call");
      for (const jinja::Node& node : tree.parts[0].kind == list ? tree.parts[0].parts : tree.parts) {
        require(node.kind == call || node.kind == method, "it is no call");
        Entries arguments;
        for (const jinja::Node& argument : std::span(node.parts).subspan(1)) {
          require(argument.kind == keyword, "an argument has no name");
          jinja::put(arena_, arguments, argument.constant, literal(argument.parts[0]));
        }
        calls.push_back(
            call_of(dotted_name(node.kind == call ? node.parts[0] : node), Value::of_entries(arguments.all())));
      }
    }
    return calls;
  }

  static std::string dotted_name(const jinja::Node& node) {
    using enum jinja::Node::Kind;
    require(node.kind == variable || node.kind == attribute || node.kind == method, "it is no name");
    return node.kind == variable ? node.text : dotted_name(node.parts[0]) + "." + node.text;
  }

  Value literal(const jinja::Node& node) {
    using enum jinja::Node::Kind;
    if (node.kind == constant) return node.constant;
    if (node.kind == variable && node.text == "null") return Value::none();
    require(node.kind == list || node.kind == tuple || node.kind == dictionary, "it is no literal");
    jinja::Growing<Value> items;
    for (const jinja::Node& part : node.parts) items.push(arena_, literal(part));
    if (node.kind != dictionary) return jinja::Values(items.all());
    Entries entries;
    for (std::size_t at = 0; at < items.size; at += 2) jinja::put(arena_, entries, items.data[at], items.data[at + 1]);
    return Value::of_entries(entries.all());
  }

  jinja::Arena arena_;
  jinja::Values tools_;
};

}  // namespace quern::detail
