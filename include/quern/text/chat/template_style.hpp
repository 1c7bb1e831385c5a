// Learns how a chat template takes messages and ends turns, by running it on a few short conversations.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/chat/reasoning_tags.hpp"
#include "quern/text/chat/template_input.hpp"

namespace quern::detail {

/// What the model writes last in a turn.
struct TurnEnd {
  std::string mark{};  ///< a control token if the template has one there; empty if it has nothing
  /// The template writes it only with the next turn, as GLM's writes <|user|>. This is the text up to and with it.
  std::string missing{};
};

struct TemplateStyle {
  MessageShape shape{};
  bool writes_tools = false, writes_calls = false, writes_results = false;
  bool writes_calls_as_bare_json = false, takes_system = false;
  TurnEnd after_text{}, after_calls{};
  std::string before_reply{};  ///< from the last control token before it
  bool leads_with_space = false;
};

class TemplateProbe {
 public:
  /// Throws if the template cannot write the simplest conversation. One that `needs_tools` always gets some.
  TemplateProbe(const TemplateProgram& program, bool needs_tools)
      : program_(program), plain_(needs_tools ? with_tools_ : ChatContext()) {
    for (const bool as_parts : {false, true}) {
      style_.shape.content_as_parts = as_parts;
      if (run({question_, answer_}, plain_).has(Field::content, 1)) return;
    }
    style_.shape.content_as_parts = false;
    const Conversation alone{question_};
    TemplateInput input(program_, style_.shape, alone, plain_);
    input.render(1, true);
    require(input.parts()[0].written > 0, "it does not write the user's message");
  }

  /// What the template writes around plain messages, without a default system prompt.
  Rendering framing() const {
    Rendering all;
    const Trial turns = run({question_, answer_, question_}, plain_, true);
    all.append(turns.text, turns.extent(0).end);
    const Trial ruled = run({{ChatRole::system, "Rules"}, question_}, plain_);
    if (const std::size_t start = ruled.extent(0).start; start != std::string::npos)
      all.append(ruled.text, ruled.text.text.rfind('\n', start < 2 ? 0 : start - 2) + 1, start);
    return all;
  }

  /// What it writes around a last reply, and around a call and its result.
  std::string endings() {
    choose_call_shape();
    std::string all;
    for (const Trial& trial : {run({question_, answer_}, plain_), run({question_, call_, result_}, with_tools_)})
      all += trial.text.from(trial.extent(0).end);
    return all;
  }

  TemplateStyle style(const ControlFinder& controls, std::string_view end_of_text) {
    choose_reasoning_key();
    choose_call_shape();
    style_.takes_system = !run({{ChatRole::system, "Rules"}, question_}, plain_, true).text.text.empty();
    style_.writes_tools = run({question_}, with_tools_, true).has(Field::tools, -1);
    const Trial last = run({question_, answer_}, plain_), followed = run({question_, answer_, question_}, plain_);
    style_.after_text = end_of_text_turn(last, followed, controls, end_of_text);
    const Trial called = run({question_, call_}, with_tools_), answered = run({question_, call_, result_}, with_tools_);
    style_.writes_results = answered.has(Field::content, 2);
    if (style_.writes_calls) style_.after_calls = end_of_calls(called, answered, controls);
    if (!last.has(Field::content, 0) || !last.has(Field::content, 1)) return style_;
    std::string_view opening = last.between(0, 1);
    opening = opening.substr(0, find_reasoning_tag(opening));
    const std::size_t start = last.extent(0).end;
    const std::vector<PlacedToken> found = controls.find(last.text, {start, start + opening.size()});
    style_.before_reply = strip_right(opening.substr(found.empty() ? 0 : found.back().start - start), " ");
    const Trial cued = run({question_}, plain_, true);
    style_.leads_with_space = last.between(0, 1) == message(cued.between(0, 1), " ");
    style_.writes_calls_as_bare_json = called.between(0, 1).ends_with(style_.before_reply + R"({"name": ")");
    return style_;
  }

 private:
  using Field = TemplateInput::Field;

  /// It is empty if the template refused.
  struct Trial {
    Rendering text{};
    std::vector<TemplateInput::Part> parts{};
    std::vector<ByteRange> extents{};

    bool has(Field field, Index message) const {
      return std::ranges::any_of(parts,
                                 [&](auto& p) { return p.field == field && p.message == message && p.written > 0; });
    }
    ByteRange extent(std::size_t message) const {
      return message < extents.size() ? extents[message] : ByteRange{std::string::npos, 0};
    }
    ByteRange gap(std::size_t before, std::size_t after) const {
      return {extent(before).end, std::max(extent(before).end, std::min(extent(after).start, text.text.size()))};
    }
    std::string_view between(std::size_t before, std::size_t after) const {
      const auto [start, end] = gap(before, after);
      return text.from(start).substr(0, end - start);
    }
  };

  Trial run(const Conversation& conversation, const ChatContext& context, bool cued = false,
            std::optional<bool> thinking = {}) const try {
    TemplateInput input(program_, style_.shape, conversation, context);
    Trial trial{input.render(conversation.size(), cued, thinking)};
    trial.parts = input.parts();
    for (Index at = 0; at < std::ssize(conversation); ++at)
      trial.extents.push_back(extent_of(input, trial.text, at, at));
    return trial;
  } catch (const InputError&) {
    return {};
  }

  void choose_reasoning_key() {
    ChatMessage reasoned = answer_, reasoned_call = call_;
    reasoned.reasoning = reasoned_call.reasoning = "Thought";
    for (const std::string_view key : {"reasoning_content", "thinking", "reasoning", "thought", ""}) {
      style_.shape.reasoning_key = key;
      for (const ChatMessage& reply : {reasoned, reasoned_call}) {
        const Trial trial = run({question_, reply}, plain_, false, true);
        // A template that takes no list of parts may still print one.
        if (trial.has(Field::reasoning, 1) && trial.between(0, 1).find("type") == std::string_view::npos) return;
      }
    }
    style_.shape.reasoning_key = MessageShape().reasoning_key;
  }

  void choose_call_shape() {
    for (const bool as_text : {false, true}) {
      for (const bool null_content : {false, true}) {
        style_.shape.arguments_as_text = as_text;
        style_.shape.null_content_with_calls = null_content;
        const Trial trial = run({question_, call_}, with_tools_);
        style_.writes_calls =
            trial.has(Field::call, 1) && trial.has(Field::arguments, 1) &&
            trial.text.text.find("{'place'") == std::string::npos;  // Python's text, where JSON is meant
        if (style_.writes_calls) return;
      }
    }
    style_.shape.arguments_as_text = style_.shape.null_content_with_calls = false;
  }

  static TurnEnd opening_of_next(const Trial& last, const Trial& followed, const ControlFinder& controls) {
    if (!followed.between(1, 2).starts_with(last.between(1, 2))) return {};
    const std::size_t start = followed.extent(1).end + last.between(1, 2).size();
    const std::vector<PlacedToken> found = controls.find(followed.text, {start, followed.gap(1, 2).end});
    if (found.empty()) return {};
    return {found[0].token->content, followed.text.text.substr(start, found[0].end() - start)};
  }

  /// Of the control tokens after a reply, the end of text if another turn keeps it there, and else the first.
  static TurnEnd end_of_text_turn(const Trial& last, const Trial& followed, const ControlFinder& controls,
                                  std::string_view end_of_text) {
    if (!last.has(Field::content, 1)) return {};
    const std::vector<PlacedToken> found = controls.find(last.text, last.gap(1, 2));
    const std::size_t kept = last.extent(1).end + common_prefix(last.between(1, 2), followed.between(1, 2));
    const auto ends_text = [&](const PlacedToken& one) {
      return one.token->content == end_of_text && one.end() <= kept;
    };
    if (std::ranges::any_of(found, ends_text)) return {std::string(end_of_text)};
    if (!found.empty()) return {found[0].token->content};
    const std::string_view tail = strip(last.between(1, 2));
    if (tail.empty()) return opening_of_next(last, followed, controls);
    return {std::string(tail.substr(0, std::min(tail.find('>'), tail.size() - 1) + 1))};
  }

  TurnEnd end_of_calls(const Trial& last, const Trial& followed, const ControlFinder& controls) const {
    if (!style_.after_text.missing.empty()) return opening_of_next(last, followed, controls);
    if (last.between(1, 2).find(style_.after_text.mark) != std::string_view::npos) return style_.after_text;
    const std::vector<PlacedToken> found = controls.find(last.text, last.gap(1, 2));
    return found.empty() ? TurnEnd() : TurnEnd{found.back().token->content};
  }

  const ChatMessage question_{ChatRole::user, "Question"}, answer_{ChatRole::assistant, "Answer"};
  const ChatMessage call_{.role = ChatRole::assistant, .tool_calls = {{"look", R"({"place": "here"})", "a1b2c3d4e"}}};
  const ChatMessage result_{.role = ChatRole::tool, .content = "Result", .tool_call_id = "a1b2c3d4e"};
  const ChatContext with_tools_{
      R"([{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object",)"
      R"( "properties": {"place": {"type": "string", "description": "Where."}}, "required": ["place"]}}}])"};
  const TemplateProgram& program_;
  const ChatContext plain_;
  TemplateStyle style_;
};

}  // namespace quern::detail
