// Finds the format that a chat template writes, by running both on the same conversations.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "quern/text/chat/formats.hpp"
#include "quern/text/chat/template_input.hpp"
#include "quern/text/tokenizer.hpp"
#include "quern/text/tokenizer/added_tokens.hpp"

namespace quern::detail {

/// Guesses each family's fields from what the template writes, and takes the first guess that writes the same.
class TemplateRecognizer {
 public:
  /// `now` is for strftime_now.
  TemplateRecognizer(const Tokenizer& tokenizer, Index now) : tokenizer_(tokenizer) {
    using enum ChatRole;
    const ChatMessage rules{system, " (system)\n"}, question{user, " (user)\n"}, answer{assistant, "\n(reply) "};
    const ChatMessage reasoned{assistant, "<think>\n(thought)\n</think>\n\n(reply)"}, other{user, "(more)"};
    const TemplateProgram program(tokenizer.chat_template(), tokenizer, now);
    run(program, {{user, "(user)"}, {assistant, "(reply)"}});
    run(program, {{system, "(system)"}, {user, "(user)"}});
    run(program, {question});
    run(program, {question, answer, other, answer});
    run(program, {rules, question, answer, other});
    run(program, {rules, question, reasoned, other, reasoned});
  }

  std::optional<KnownFormat> format() const {
    for (const KnownFormat& guess : guesses()) {
      const auto agrees = [&](const Probe& probe) { return writes(guess, probe); };
      if (std::all_of(probes_.begin(), probes_.end(), agrees)) return guess;
    }
    return std::nullopt;
  }

 private:
  static constexpr std::size_t most_markers = 8;  // every pair of them is tried

  struct Probe {
    Conversation conversation;
    std::optional<std::string> text;  // none if the template takes no system prompt
  };

  void run(const TemplateProgram& program, const Conversation& conversation) {
    const bool cued = conversation.back().role == ChatRole::user;
    try {
      probes_.push_back(
          {conversation, TemplateInput(program, {}, conversation, {}).render(conversation.size(), cued).text});
    } catch (const jinja::Raised&) {
      if (!starts_with_system(conversation)) throw;
      probes_.push_back({conversation, std::nullopt});
    }
  }

  static bool writes(const KnownFormat& guess, const Probe& probe) {
    // Some templates always end with the cue for a reply, and some never do.
    const auto agrees = [&](const Conversation& conversation) {
      const auto either = [&](const auto& policy) {
        return transcript_of(policy, conversation, false).str() == probe.text ||
               transcript_of(policy, conversation, true).str() == probe.text;
      };
      return std::visit(either, guess);
    };
    if (!probe.text || agrees(probe.conversation)) return true;
    // These templates lose the system prompt once a reply follows. Training must see what generation will.
    const auto* mistral = std::get_if<MistralFormat>(&guess);
    return mistral != nullptr && mistral->system_last && starts_with_system(probe.conversation) &&
           probe.conversation.back().role == ChatRole::assistant &&
           agrees({probe.conversation.begin() + 1, probe.conversation.end()});
  }

  /// What a probe's text has between two strings, unless that is more than plain text.
  std::optional<std::string> between(std::size_t probe, std::string_view left, std::string_view right) const {
    const std::string text = probes_[probe].text.value_or("");
    const std::vector<std::string_view> parts = split_at(text, left);
    if (parts.size() < 2) return std::nullopt;
    const std::string_view found = split_at(parts[1], right).front();
    if (tokenizer_.encode(found) != tokenizer_.encode(found, {.allow_special = true})) return std::nullopt;
    return std::string(found);
  }

  /// Nothing, or a token that the template could write before or after a message.
  std::vector<std::string> markers(bool at_start) const {
    const std::string& text = *probes_[0].text;
    std::vector<std::string> found(at_start ? 1 : 0);
    for (const AddedToken& token : tokenizer_.pipeline().added_tokens) {
      const bool fits = at_start ? text.starts_with(token.content) : text.ends_with(token.content);
      if (fits && found.size() < most_markers) found.push_back(token.content);
    }
    return found;
  }

  std::vector<KnownFormat> guesses() const {
    using enum ChatMlFormat::Reasoning;
    constexpr std::string_view llama_system = "<|start_header_id|>system<|end_header_id|>\n\n";
    const std::optional<std::string> chatml_default = between(0, "<|im_start|>system\n", "<|im_end|>");
    const std::string preamble = between(1, llama_system, "(system)").value_or("");
    std::optional<std::string> llama_default = between(0, llama_system, "<|eot_id|>");
    if (llama_default) llama_default->erase(0, preamble.size());

    std::vector<KnownFormat> all;
    for (const std::string& bos : markers(true)) {
      for (const bool trim : {false, true}) {
        for (const auto reasoning : {none, in_reply, opened_by_prompt}) {
          all.emplace_back(ChatMlFormat{bos, chatml_default, trim, reasoning});
        }
        all.emplace_back(Llama3Format{bos, llama_default, trim, preamble});
      }
      for (const std::string& eos : markers(false)) {
        all.emplace_back(PlainFormat{bos, eos});
        for (int bits = 0; bits < 128; ++bits) {
          const auto has = [bits](int bit) { return (bits >> bit & 1) != 0; };
          const auto gap = [&](int bit) { return has(bit) ? " " : ""; };
          all.emplace_back(MistralFormat{bos, eos, gap(0), gap(1), gap(2), gap(3), has(4), has(5), has(6)});
        }
      }
    }
    return all;
  }

  const Tokenizer& tokenizer_;
  std::vector<Probe> probes_;
};

}  // namespace quern::detail
