// Writes conversations with a ChatPolicy.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/text/chat/policy.hpp"
#include "quern/text/chat/writer.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

inline const AddedToken* find_added_token(const Tokenizer& tokenizer, std::string_view name) {
  const std::vector<AddedToken>& all = tokenizer.pipeline().added_tokens;
  const auto found = std::ranges::find(all, name, &AddedToken::content);
  return found == all.end() ? nullptr : &*found;
}

class PolicyWriter final : public ChatWriter {
 public:
  PolicyWriter(TranscriptWriter transcript, std::string_view name, Tokenizer tokenizer)
      : transcript_(std::move(transcript)),
        name_(message("the ", name, " chat format")),
        tokenizer_(std::move(tokenizer)) {}

  Written write(const Conversation& conversation, const ChatContext& context, Purpose purpose) const override {
    const Transcript transcript = checked(conversation, context, purpose == Purpose::prompt);
    Written written{.sequences = std::vector<MarkedText>(1)};
    MarkedText& marked = written.sequences[0];
    for (Transcript::Piece before; const Transcript::Piece& piece : transcript.pieces()) {
      const std::size_t start = marked.text.size();
      marked.text += piece.text;
      if (piece.reply != before.reply || piece.target != before.target) marked.cuts.push_back(start);
      if (piece.target && !before.target) marked.targets.push_back({start, start});
      if (piece.target) marked.targets.back().end = marked.text.size();
      if (const AddedToken* token = piece.marker ? find_added_token(tokenizer_, piece.text) : nullptr)
        marked.controls.push_back({start, token});
      before = {.reply = piece.reply, .target = piece.target};
    }
    for (const ChatMessage& turn : conversation) {
      if (marked.text.find(strip(turn.reasoning)) == std::string::npos) written.unwritten.emplace("reasoning");
      if (!turn.name.empty()) written.unwritten.emplace("a message's name");
    }
    if (!context.variables.empty()) written.unwritten.emplace("the template's variables");
    return written;
  }

  std::string text(const Conversation& conversation, const ChatContext& context, bool cued) const override {
    return checked(conversation, context, cued).str();
  }

 private:
  Transcript checked(const Conversation& conversation, const ChatContext& context, bool cued) const {
    ToolUse(conversation, context).require_support(false, false, false, name_);
    return transcript_(conversation, cued);
  }

  TranscriptWriter transcript_;
  std::string name_;
  Tokenizer tokenizer_;
};

}  // namespace quern::detail
