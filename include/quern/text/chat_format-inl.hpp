// The definitions for chat_format.hpp.
#pragma once

#include <algorithm>
#include <variant>

#include "quern/core/compiled.hpp"
#include "quern/text/chat/recognition.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

QUERN_INLINE ChatFormat ChatFormat::detect(const Tokenizer& tokenizer) {
  if (tokenizer.chat_template().empty()) return named("plain", tokenizer);
  std::string cause;
  const std::optional<detail::KnownFormat> format = recognize(tokenizer, cause);
  detail::require(format.has_value(), "the model's chat template ", cause,
                  "; choose a format with `ChatFormat::named` chatml, llama3, mistral or plain");
  return of(*format, tokenizer, true);
}

QUERN_INLINE ChatFormat ChatFormat::named(std::string_view name, const Tokenizer& tokenizer) {
  if (name == "auto") return detect(tokenizer);
  const detail::KnownFormat usual = usual_format(name, tokenizer);
  std::string cause;
  const std::optional<detail::KnownFormat> own = recognize(tokenizer, cause);
  const bool has_it = own && own->index() == usual.index();
  return of(has_it ? *own : usual, tokenizer, has_it);
}

QUERN_INLINE std::vector<TokenId> ChatFormat::prompt(const Conversation& conversation) const {
  return tokens_of(write_(conversation, true)).ids;
}

QUERN_INLINE std::string ChatFormat::reply_text(std::string_view decoded) const {
  return std::string(decoded.substr(spaced_ && decoded.starts_with(' ') ? 1 : 0));
}

QUERN_INLINE ChatFormat ChatFormat::of(const detail::KnownFormat& format, const Tokenizer& tokenizer, bool is_own) {
  return std::visit([&](const auto& policy) { return ChatFormat(policy, tokenizer, is_own); }, format);
}

QUERN_INLINE std::optional<detail::KnownFormat> ChatFormat::recognize(const Tokenizer& tokenizer, std::string& cause) {
  cause = "does not write a format that quern knows";
  try {
    return detail::TemplateRecognizer(tokenizer).format();
  } catch (const InputError& error) {
    cause = detail::message("cannot be run (", error.what(), ")");
    return std::nullopt;
  }
}

QUERN_INLINE detail::KnownFormat ChatFormat::usual_format(std::string_view name, const Tokenizer& tokenizer) {
  const auto spelled = [&](TokenId id, const char* otherwise) {
    return std::string(id != detail::no_token ? tokenizer.token(id) : otherwise);
  };
  // A model has a BOS if its tokenizer puts one before every text.
  const std::vector<TokenId>& leading = tokenizer.pipeline().leading_ids;
  const TokenId bos = leading.empty() ? detail::no_token : leading.front();
  const TokenId eos = tokenizer.end_of_text().value_or(detail::no_token);
  if (name == "chatml") return ChatMlFormat{.bos = spelled(bos, "")};
  if (name == "llama3") return Llama3Format{.bos = spelled(bos, "<|begin_of_text|>")};
  if (name == "mistral") return MistralFormat{spelled(bos, "<s>"), spelled(eos, "</s>")};
  detail::require(name == "plain", "there is no chat format called \"", name,
                  "\"; `ChatFormat::named` takes auto, chatml, llama3, mistral or plain");
  return PlainFormat{spelled(bos, ""), spelled(eos, "<|endoftext|>")};
}

QUERN_INLINE void ChatFormat::adapt(std::vector<std::string> controls, const std::string& end_of_turn,
                                    const std::string& jinja) {
  const std::optional<TokenId> end_of_text = tokenizer_.end_of_text();
  const Transcript sample = write_({{ChatRole::user, "a"}, {ChatRole::assistant, "b"}}, false);
  const std::vector<Transcript::Piece>& pieces = sample.pieces();
  const auto reply = std::find_if(pieces.begin(), pieces.end(), [](const auto& piece) { return piece.reply; });
  detail::require(reply != pieces.end(), "the chat format ", name_, " never calls begin_reply");
  spaced_ = reply->text.starts_with(' ');

  // Some tokenizers list a marker as an ordinary added token, which any message could spell.
  for (const Transcript::Piece& piece : pieces) {
    if (piece.marker && added_token(piece.text) != nullptr) controls.push_back(piece.text);
  }
  controls.push_back(end_of_turn);
  std::erase_if(controls, [&](const std::string& name) { return added_token(name) && added_token(name)->special; });
  if (!controls.empty()) tokenizer_ = tokenizer_.with_control_tokens(controls);
  if (!jinja.empty()) tokenizer_ = tokenizer_.with_chat_template(jinja, end_of_turn);
  stop_ids_ = {*tokenizer_.find(end_of_turn)};
  if (end_of_text && *end_of_text != stop_ids_[0]) stop_ids_.push_back(*end_of_text);
}

QUERN_INLINE const detail::AddedToken* ChatFormat::added_token(std::string_view name) const {
  const std::vector<detail::AddedToken>& all = tokenizer_.pipeline().added_tokens;
  const auto found = std::find_if(all.begin(), all.end(), [&](const auto& token) { return token.content == name; });
  return found == all.end() ? nullptr : &*found;
}

QUERN_INLINE ChatTokens ChatFormat::tokens_of(const Transcript& transcript) const {
  ChatTokens tokens;
  std::string held;
  EncodeOptions place;
  Transcript::Piece current;
  const detail::AddedToken* before = nullptr;
  const auto emit = [&](TokenId id) {
    tokens.ids.push_back(id);
    tokens.targets.push_back(current.target ? id : ignored_label);
  };
  const auto release = [&](const detail::AddedToken* after) {
    std::string_view text = before != nullptr && before->strips_right ? detail::strip_left(held) : held;
    if (after != nullptr && after->strips_left) text = detail::strip_right(text);
    for (const TokenId id : tokenizer_.encode(text, place)) emit(id);
    if (after != nullptr) {
      emit(after->id);
      place = {.continues = after->normalized, .after_token = true};
    } else if (!text.empty()) {
      place = {.continues = true};
    }
    if (after != nullptr || !text.empty()) before = after;
    held.clear();
  };
  for (const Transcript::Piece& piece : transcript.pieces()) {
    if (piece.reply != current.reply || piece.target != current.target) release(nullptr);
    current = {.reply = piece.reply, .target = piece.target};
    if (const detail::AddedToken* token = piece.marker ? added_token(piece.text) : nullptr) {
      release(token);
    } else {
      held += piece.text;
    }
  }
  release(nullptr);
  return tokens;
}

}  // namespace quern
