// What a chat format is, and the transcript that it writes.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/chat/conversation.hpp"

namespace quern {

/// A conversation written out. Markers are kept apart from text, so that no text can become a control token.
class Transcript {
 public:
  struct Piece {
    std::string text{};
    bool marker = false;
    bool reply = false;   ///< the model writes it
    bool target = false;  ///< and is trained to
  };

  void text(std::string_view text) { add(text, false); }
  /// A control token; text if the tokenizer has none of that name, as Mistral 7B's has no [INST].
  void marker(std::string_view name) { add(name, true); }

  /// What is written until end_reply comes from the model. The prompt before it is tokenized alone, as in generation.
  void begin_reply(bool supervised);
  void end_reply() { reply_ = target_ = false; }

  const std::vector<Piece>& pieces() const { return pieces_; }

  /// What a Jinja template would give.
  std::string str() const;

 private:
  void add(std::string_view text, bool marker);

  std::vector<Piece> pieces_;
  bool reply_ = false, target_ = false;
};

/// A way to write conversations.
/// - `write(conversation, transcript)` writes every message, and `write_cue(transcript)` what asks for one more reply;
/// - `control_tokens()` are the markers that a tokenizer must have, and `end_of_turn()` the one that ends a reply;
/// - `jinja()` is a chat template that writes the same text.
template <class Policy>
concept ChatPolicy = std::copy_constructible<Policy> &&
                     requires(const Policy& policy, const Conversation& conversation, Transcript& transcript) {
                       { policy.name() } -> std::convertible_to<std::string>;
                       { policy.control_tokens() } -> std::convertible_to<std::vector<std::string>>;
                       { policy.end_of_turn() } -> std::convertible_to<std::string>;
                       { policy.jinja() } -> std::convertible_to<std::string>;
                       policy.write(conversation, transcript);
                       policy.write_cue(transcript);
                     };

namespace detail {

using TranscriptWriter = std::function<Transcript(const Conversation&, bool cued)>;

template <ChatPolicy Policy>
Transcript transcript_of(const Policy& policy, const Conversation& conversation, bool cued) {
  Transcript transcript;
  policy.write(conversation, transcript);
  if (cued) policy.write_cue(transcript);
  return transcript;
}

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/text/chat/policy-inl.hpp"
#endif
