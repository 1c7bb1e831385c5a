// A chat format that is chosen at run time, together with its tokenizer.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/chat/formats.hpp"
#include "quern/text/chat/template_options.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {
namespace detail {

class ChatWriter;

}  // namespace detail

/// What ChatFormat::named takes.
inline constexpr std::array<std::string_view, 5> chat_format_names{"auto", "chatml", "llama3", "mistral", "plain"};

/// Turns conversations into ids. The text of a message never becomes a control token. Any number of threads may use
/// one.
class ChatFormat {
 public:
  /// Gives the tokenizer the policy's control tokens, template and end token.
  template <ChatPolicy Policy>
  ChatFormat(const Policy& policy, const Tokenizer& tokenizer) : ChatFormat(policy, tokenizer, false) {}

  /// The tokenizer's own template, or the plain format if it has none.
  static ChatFormat detect(const Tokenizer& tokenizer);

  /// A Jinja template, run as transformers runs it. One that `options` chooses becomes the tokenizer's.
  static ChatFormat from_template(const Tokenizer& tokenizer, const TemplateOptions& options = {});

  /// A format of that family: with the settings of the tokenizer's template if that is of the family, else the usual
  /// ones. "auto" is detect(). `date` is as in TemplateOptions.
  static ChatFormat named(std::string_view name, const Tokenizer& tokenizer, const std::string& date = {});

  /// The policy's. For a template it is that of the family which writes the same plain conversations, or "template".
  const std::string& name() const { return name_; }

  /// The date that it writes, for TemplateOptions::date; empty if it writes none.
  const std::string& date() const { return date_; }

  /// The tokenizer to use, and to save with the model. It may have more ids than the one that was given.
  const Tokenizer& tokenizer() const { return tokenizer_; }

  /// The end of a turn, and then the end of text and the end of a tool call, where those are other tokens.
  const std::vector<TokenId>& stop_ids() const { return stop_ids_; }

  /// The end of a turn, if that is plain text to the tokenizer.
  const std::vector<std::string>& stop_strings() const { return stop_strings_; }

  /// Whether its template reads a variable of this name, which ChatContext::variables can then set.
  bool has_variable(std::string_view name) const;

  /// What transformers' apply_chat_template gives as text. It no longer tells messages from control tokens.
  std::string text(const Conversation& conversation, const ChatContext& context = {},
                   bool asks_for_reply = false) const;

  /// A conversation for training, as one sequence.
  ChatTokens encode(const Conversation& conversation, const ChatContext& context = {}) const;

  /// The same as several, if the template rewrites replies once another turn follows, as Qwen3's drops their reasoning.
  /// With `only`, the sequences of any other number are left empty.
  ChatSequences sequences(const Conversation& conversation, const ChatContext& context = {},
                          std::optional<Index> only = {}) const;

  /// The ids after which the model writes the next reply. Those that encode() gives with that reply start with them.
  std::vector<TokenId> prompt(const Conversation& conversation, const ChatContext& context = {}) const;

  /// The content of a message from a reply that was decoded with `continues`: without the space that leads into it.
  std::string reply_text(std::string_view decoded) const;

  /// The ids that were generated after a prompt, as content, reasoning and tool calls.
  ChatMessage read_reply(std::span<const TokenId> prompt, std::span<const TokenId> reply,
                         const ChatContext& context = {}) const;

 private:
  explicit ChatFormat(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  template <ChatPolicy Policy>
  ChatFormat(const Policy& policy, const Tokenizer& tokenizer, bool is_own)
      : name_(policy.name()), tokenizer_(tokenizer) {
    adapt([policy](const Conversation& turns, bool cued) { return detail::transcript_of(policy, turns, cued); },
          policy.control_tokens(), policy.end_of_turn(), is_own ? std::string() : std::string(policy.jinja()));
  }

  static ChatFormat of(const detail::KnownFormat& format, const Tokenizer& tokenizer, bool is_own);
  static std::optional<detail::KnownFormat> recognize(const Tokenizer& tokenizer, const std::string& date);
  static detail::KnownFormat usual_format(std::string_view name, const Tokenizer& tokenizer);

  /// `jinja` is empty if the tokenizer's template is right as it is.
  void adapt(detail::TranscriptWriter write, std::vector<std::string> controls, const std::string& end_of_turn,
             const std::string& jinja);

  void add_stop(std::optional<TokenId> id);

  std::shared_ptr<const detail::ChatWriter> writer_;
  std::string name_, date_;
  Tokenizer tokenizer_;
  std::vector<TokenId> stop_ids_;
  std::vector<std::string> stop_strings_;
  bool spaced_ = false;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/text/chat_format-inl.hpp"
#endif
