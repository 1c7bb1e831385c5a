// A conversation with a model, which keeps its cache from turn to turn.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/infer/generator.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// What holds for a whole Chat. Each reply has GenerateOptions of its own.
struct ChatOptions {
  std::optional<std::string> system{};  ///< the format's own system prompt, if it has one, by default
  GeneratorOptions generator{};
  /// Called before a reply for which the oldest turns, each a message and its reply, had to leave the context.
  std::function<void(Index turns)> on_drop{};
  ChatContext context{};  ///< the tools that the model may call
};

/// A conversation with a model, which must outlive it. Each turn reads only what is new.
class Chat {
 public:
  template <GenerativeModel M>
  Chat(const M& model, ChatFormat format, ChatOptions options = {})
      : format_(std::move(format)),
        options_(std::move(options)),
        generator_(model, format_.tokenizer(), options_.generator) {
    detail::require(format_.tokenizer().vocab() <= model.vocab(), "chat: the ", format_.name(), " format needs ",
                    format_.tokenizer().vocab(), " tokens, but the model has ", model.vocab(),
                    "; fine-tune it on conversations first");
    clear();
  }
  /// In the format of the tokenizer's chat template.
  template <GenerativeModel M>
  Chat(const M& model, const Tokenizer& tokenizer, ChatOptions options = {})
      : Chat(model, ChatFormat::detect(tokenizer), std::move(options)) {}
  template <GenerativeModel M, detail::OneOf<ChatFormat, Tokenizer> Format>
  Chat(const M&&, Format, ChatOptions = {}) = delete;

  /// The turns that the model still sees.
  const Conversation& messages() const { return messages_; }

  /// Starts again.
  void clear();

  /// Adds the user's message and the model's reply, even a cancelled one, to the conversation. If it throws, the
  /// conversation is as it was. The seed rises by one with each reply.
  Generation say(std::string_view message, GenerateOptions options = {});

  /// The same after any messages, such as the results of the tools that the last reply called. The reply's calls are
  /// in messages().back().
  Generation reply_to(const Conversation& messages, GenerateOptions options = {});

 private:
  using TextCallback = decltype(GenerateOptions::on_text);

  /// Drops old turns unless the reply has room for its limit, or for a quarter of the context. Returns how many.
  Index make_room(Conversation& messages, Index max_tokens) const;

  TextCallback without_leading_space(TextCallback show) const;

  ChatFormat format_;
  ChatOptions options_;
  Generator generator_;
  Conversation messages_;
  std::uint64_t replies_ = 0;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/infer/chat-inl.hpp"
#endif
