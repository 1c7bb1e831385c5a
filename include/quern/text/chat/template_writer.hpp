// Writes conversations with the model's own Jinja template.
#pragma once

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "quern/text/chat/formats.hpp"
#include "quern/text/chat/reply_finder.hpp"
#include "quern/text/chat/template_options.hpp"
#include "quern/text/chat/writer.hpp"

namespace quern::detail {

inline constexpr const char* date_format = "%Y-%m-%d %H:%M:%S";

inline std::string local_date() {
  const std::time_t now = std::time(nullptr);
  std::tm fields{};
  ::localtime_r(&now, &fields);
  return message(std::put_time(&fields, date_format));
}

/// In seconds, as if it were UTC.
inline Index parse_date(const std::string& date) {
  const std::string whole = date.size() == 10 ? date + " 00:00:00" : date;
  std::tm fields{};
  std::istringstream(whole) >> std::get_time(&fields, date_format);
  const std::time_t seconds = ::timegm(&fields);
  require(message(std::put_time(&fields, date_format)) == whole,
          "`date` must be like 2025-01-31 or 2025-01-31 23:59:00, not \"", date, "\"");
  return seconds;
}

class TemplateWriter final : public ChatWriter {
 public:
  /// `options` has a date. `similar`, if any, writes the conversations with a system prompt that the template refuses.
  TemplateWriter(Tokenizer tokenizer, const TemplateOptions& options, std::shared_ptr<const ChatWriter> similar)
      : tokenizer_(std::move(tokenizer)), similar_(std::move(similar)) {
    std::map<std::string, std::string> sources = tokenizer_.chat_templates();
    const std::string name = options.name.empty() ? "default" : options.name;
    if (options.source.empty() && !sources.contains(name)) {
      std::string names;
      for (const auto& [known, source] : sources) names += (names.empty() ? "" : ", ") + known;
      fail("the model has no chat template called \"", name, "\"; ",
           names.empty() ? "give one with `source`" : "choose from ", names,
           names.empty() ? "" : " with `template_name`");
    }
    const bool is_chosen = !options.source.empty() || !options.name.empty();
    const std::string source = options.source.empty() ? sources[name] : options.source;
    add_variant(source, options, name == "tool_use");
    if (!is_chosen && sources.contains("tool_use")) add_variant(sources["tool_use"], options, true);
    require_used(options.variables);
    protect_framing(!options.source.empty());
    learn_styles();
    // What was chosen is saved with the model, so that whatever loads that writes the same text.
    if (is_chosen || (!options.variables.empty() && sources.size() == 1)) {
      const std::string& end = style().after_text.mark;
      tokenizer_ = tokenizer_.with_chat_template(
          defaults_of(options.variables) + source,
          (is_chosen || end_of_text().empty()) && tokenizer_.find(end) ? end : end_of_text());
      controls_.emplace(tokenizer_, true);
    }
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const TemplateStyle& style() const { return variants_[0].style; }
  const TemplateStyle& style_with_tools() const { return variants_.back().style; }
  bool writes_calls_as_bare_json() const override { return style_with_tools().writes_calls_as_bare_json; }

  bool mentions(std::string_view variable) const override {
    return std::ranges::any_of(variants_, [&](const Variant& one) { return one.program->code.mentions(variable); });
  }

  std::string text(const Conversation& conversation, const ChatContext& context, bool cued) const override {
    const Variant& variant = variant_for(context);
    return TemplateInput(*variant.program, variant.style.shape, conversation, context)
        .render(conversation.size(), cued)
        .text;
  }

  Written write(const Conversation& conversation, const ChatContext& context, Purpose purpose) const override {
    const Variant& variant = variant_for(context);
    const TemplateStyle& known = variant.style;
    const ToolUse use(conversation, context);
    use.require_support(known.writes_tools, known.writes_calls, known.writes_results, "the chat template");
    const bool is_marked = variant.has_generation_blocks;
    if (purpose != Purpose::prompt && !is_marked && known.after_text.mark.empty()) {
      fail<UnsupportedConversation>(
          "the chat template writes nothing that ends a reply, so a model could not learn to stop; ", choose_another);
    }
    if (similar_ && !known.takes_system && starts_with_system(conversation)) {
      Written written = similar_->write(conversation, context, purpose);
      written.remarks.emplace("written with a system prompt, which the template itself refuses");
      return written;
    }
    try {
      return write_with(variant, conversation, context, purpose);
    } catch (const InputError& error) {
      const std::string cause = dynamic_cast<const jinja::Raised*>(&error) != nullptr
                                    ? message("the chat template refuses the conversation: ", error.what())
                                : dynamic_cast<const jinja::Fault*>(&error) != nullptr
                                    ? message("the chat template cannot write the conversation (", error.what(), ")")
                                    : error.what();
      // Templates differ in what they allow of tools, so there a refusal is no fault of the conversation.
      if (!use.has_calls && !use.has_results) fail(cause);
      fail<UnsupportedConversation>(
          cause, purpose == Purpose::prompt
                     ? ""
                     : "; give another template with `source`, or leave such rows out with `skip_unwritable_rows`");
    }
  }

 private:
  static constexpr const char* choose_another =
      "give another with `source`, or choose a format with `ChatFormat::named` chatml, llama3, mistral or plain";

  struct Variant {
    std::unique_ptr<TemplateProgram> program;
    std::unique_ptr<TemplateProbe> probe;
    bool has_generation_blocks;
    TemplateStyle style{};
  };

  Written write_with(const Variant& variant, const Conversation& conversation, const ChatContext& context,
                     Purpose purpose) const {
    ReplyFinder finder(*variant.program, variant.style, conversation, context);
    Written written;
    const auto add = [&](ReplyFinder::Sequence sequence) {
      std::vector<PlacedToken> found = controls_->find(sequence.rendering);
      written.sequences.push_back({std::move(sequence.rendering.text), std::move(found), std::move(sequence.cuts),
                                   std::move(sequence.targets)});
    };
    if (purpose == Purpose::prompt) {
      add(finder.prompt());
    } else if (variant.has_generation_blocks || purpose == Purpose::one_sequence) {
      add(variant.has_generation_blocks ? finder.as_marked() : finder.in_one_sequence());
    } else {
      for (ReplyFinder::Sequence& sequence : finder.as_generated()) add(std::move(sequence));
    }
    for (const TemplateInput::Part& part : finder.written_parts()) {
      // What a prompt keeps of the model's own earlier replies is the template's choice.
      const bool is_reply = part.message >= 0 && conversation[part.message].role == ChatRole::assistant;
      if (purpose != Purpose::prompt || !is_reply) note_if_unwritten(part, conversation, written);
    }
    require(purpose != Purpose::prompt || !written.unwritten.contains("a system prompt"),
            "the chat template leaves out the system prompt");
    for (const std::string& name : finder.input().unused_variables()) written.unwritten.insert("the variable " + name);
    written.remarks = std::move(finder.remarks());
    return written;
  }

  /// Jinja that gives the variables their values, unless its caller does.
  static std::string defaults_of(const std::string& variables) {
    jinja::Arena arena;
    jinja::TextBuilder out(arena);
    for (const auto& [name, value] : template_variables(arena, variables, jinja::from_template)) {
      jinja::add_repr(out.add(message("{% if ", name.view(), " is not defined %}{% set ", name.view(), " = ")), value);
      out.add(" %}{% endif %}\n");
    }
    return std::string(out.text().view());
  }

  const Variant& variant_for(const ChatContext& context) const {
    return context.tools.empty() ? variants_[0] : variants_.back();
  }

  std::string end_of_text() const {
    return std::string(tokenizer_.end_of_text() ? tokenizer_.token(*tokenizer_.end_of_text()) : "");
  }

  void add_variant(const std::string& source, const TemplateOptions& options, bool needs_tools) {
    jinja::Arena checked_only;
    template_variables(checked_only, options.variables, jinja::from_template);
    const Index now = parse_date(options.date);
    try {
      auto program = std::make_unique<TemplateProgram>(source, tokenizer_, now);
      for (const auto& [name, value] :
           template_variables(program->constants, options.variables, TemplateInput::untracked)) {
        program->code.set(program->variables, name.view(), value);
        program->sets_thinking = program->sets_thinking || name.view() == "enable_thinking";
      }
      auto probe = std::make_unique<TemplateProbe>(*program, needs_tools);
      const bool is_marked = program->code.has_generation_blocks();
      variants_.push_back({std::move(program), std::move(probe), is_marked});
    } catch (const InputError& error) {
      fail("the chat template cannot be run (", error.what(), "); ", choose_another);
    }
  }

  void require_used(const std::string& variables) const {
    jinja::Arena arena;
    for (const auto& [name, value] : template_variables(arena, variables, jinja::from_template))
      require(mentions(name.view()), "the chat template has no variable \"", name.view(), "\" for `variables` to set");
  }

  /// Some tokenizers list what stands between turns as ordinary added tokens, which any message could spell. A template
  /// from another model may also bring tokens of the form <|name|> that are new.
  void protect_framing(bool adds_tokens) {
    Rendering framing = variants_[0].probe->framing();
    std::vector<std::string> names;
    for (const PlacedToken& found : ControlFinder(tokenizer_, false).find(framing)) {
      const auto is_tag = [&](const TagPair& tags) {
        return tags.open.starts_with(found.token->content) || tags.close == found.token->content;
      };
      if (!found.token->special && std::ranges::none_of(reasoning_tags, is_tag)) names.push_back(found.token->content);
    }
    framing.append(variants_[0].probe->endings());
    for (std::size_t at = 0; adds_tokens && (at = framing.text.find("<|", at)) != std::string::npos; at += 2) {
      const std::string name = framing.text.substr(at, std::min<std::size_t>(framing.from(at).find("|>"), 64) + 2);
      const bool is_name = name.ends_with("|>") && name.find_first_of("< \n", 1) == std::string::npos;
      if (is_name && !tokenizer_.find(name) && std::ranges::count(names, name) == 0) names.push_back(name);
    }
    if (!names.empty()) tokenizer_ = tokenizer_.with_control_tokens(names);
  }

  void learn_styles() {
    controls_.emplace(tokenizer_, true);
    for (Variant& variant : variants_)
      variant.style = std::exchange(variant.probe, nullptr)->style(*controls_, end_of_text());
  }

  static void note_if_unwritten(const TemplateInput::Part& part, const Conversation& conversation, Written& written) {
    using enum TemplateInput::Field;
    const ChatMessage* turn = part.message >= 0 ? &conversation[part.message] : nullptr;
    if (part.field == content && turn->role == ChatRole::assistant && part.written < strip(turn->content).size()) {
      const auto [thought, answer] = split_reasoning(turn->content);
      if (part.written < thought.size() + strip(answer).size() && !thought.empty() && turn->supervised)
        written.unwritten.emplace("reasoning");
      if (answer.empty() || !turn->supervised) return;
    }
    if (part.written > 0 || (part.field == reasoning && !turn->supervised)) return;
    if (part.field == reasoning || part.field == name || part.field == call_id) {
      written.unwritten.emplace(part.field == reasoning ? "reasoning"
                                : part.field == name    ? "a message's name"
                                                        : "the ids of tool calls");
    } else if (part.field == content && turn->role == ChatRole::system) {
      written.unwritten.emplace("a system prompt");
    } else {
      require(turn != nullptr, "the chat template leaves out the tools");
      fail("the chat template leaves out ",
           part.field == content ? "the text"
           : part.field == call  ? "a tool call"
                                 : "the arguments of a tool call",
           " of message ", part.message + 1);
    }
  }

  Tokenizer tokenizer_;
  std::shared_ptr<const ChatWriter> similar_;
  std::vector<Variant> variants_;  // The last is for conversations with tools.
  std::optional<ControlFinder> controls_;
};

}  // namespace quern::detail
