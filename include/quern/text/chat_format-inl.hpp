// The definitions for chat_format.hpp.
#pragma once

#include <algorithm>
#include <variant>

#include "quern/core/compiled.hpp"
#include "quern/text/chat/policy_writer.hpp"
#include "quern/text/chat/recognition.hpp"
#include "quern/text/chat/reply_parser.hpp"
#include "quern/text/chat/template_writer.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

QUERN_INLINE ChatFormat ChatFormat::detect(const Tokenizer& tokenizer) {
  return tokenizer.chat_template().empty() ? named("plain", tokenizer) : from_template(tokenizer);
}

QUERN_INLINE ChatFormat ChatFormat::from_template(const Tokenizer& tokenizer, const TemplateOptions& options) {
  TemplateOptions dated = options;
  if (dated.date.empty()) dated.date = detail::local_date();
  const bool is_default = options.source.empty() && options.name.empty();
  const std::optional<detail::KnownFormat> family = is_default ? recognize(tokenizer, dated.date) : std::nullopt;
  // The family knows which control tokens the template means, even if the tokenizer lacks them.
  const ChatFormat similar = family ? of(*family, tokenizer, true) : ChatFormat(tokenizer);
  const auto writer = std::make_shared<const detail::TemplateWriter>(similar.tokenizer_, dated, similar.writer_);

  ChatFormat format(writer->tokenizer());
  format.writer_ = writer;
  format.name_ = family ? similar.name_ : "template";
  if (writer->mentions("strftime_now")) format.date_ = dated.date;
  format.spaced_ = writer->style().leads_with_space;
  const auto control = [&](const detail::TurnEnd& end) {
    const detail::AddedToken* token = detail::find_added_token(format.tokenizer_, end.mark);
    return token != nullptr ? std::optional(token->id) : std::nullopt;
  };
  const detail::TurnEnd& end = writer->style().after_text;
  if (!control(end) && !end.mark.empty()) format.stop_strings_ = {end.mark};
  format.add_stop(control(end));
  format.add_stop(tokenizer.end_of_text());
  format.add_stop(control(writer->style_with_tools().after_calls));
  return format;
}

QUERN_INLINE ChatFormat ChatFormat::named(std::string_view name, const Tokenizer& tokenizer, const std::string& date) {
  if (name == "auto")
    return tokenizer.chat_template().empty() ? detect(tokenizer) : from_template(tokenizer, {.date = date});
  const detail::KnownFormat usual = usual_format(name, tokenizer);
  const std::string now = date.empty() ? detail::local_date() : date;
  const std::optional<detail::KnownFormat> own = recognize(tokenizer, now);
  const bool has_it = own && own->index() == usual.index();
  ChatFormat format = of(has_it ? *own : usual, tokenizer, has_it);
  if (has_it && tokenizer.chat_template().find("strftime_now") != std::string::npos) format.date_ = now;
  return format;
}

QUERN_INLINE bool ChatFormat::has_variable(std::string_view name) const { return writer_->mentions(name); }

QUERN_INLINE std::string ChatFormat::text(const Conversation& conversation, const ChatContext& context,
                                          bool asks_for_reply) const {
  return writer_->text(conversation, context, asks_for_reply);
}

QUERN_INLINE ChatTokens ChatFormat::encode(const Conversation& conversation, const ChatContext& context) const {
  const auto written = writer_->write(conversation, context, detail::ChatWriter::Purpose::one_sequence);
  return detail::MarkedEncoder::encode(written.sequences[0], tokenizer_);
}

QUERN_INLINE ChatSequences ChatFormat::sequences(const Conversation& conversation, const ChatContext& context,
                                                 std::optional<Index> only) const {
  auto written = writer_->write(conversation, context, detail::ChatWriter::Purpose::sequences);
  ChatSequences result{{}, std::move(written.unwritten), std::move(written.remarks)};
  for (const detail::MarkedText& marked : written.sequences) {
    const bool is_wanted = !only || *only == std::ssize(result.all);
    result.all.push_back(is_wanted ? detail::MarkedEncoder::encode(marked, tokenizer_) : ChatTokens());
  }
  return result;
}

QUERN_INLINE std::vector<TokenId> ChatFormat::prompt(const Conversation& conversation,
                                                     const ChatContext& context) const {
  const auto written = writer_->write(conversation, context, detail::ChatWriter::Purpose::prompt);
  return detail::MarkedEncoder::encode(written.sequences[0], tokenizer_).ids;
}

QUERN_INLINE ChatMessage ChatFormat::read_reply(std::span<const TokenId> prompt, std::span<const TokenId> reply,
                                                const ChatContext& context) const {
  if (!reply.empty() && std::ranges::count(stop_ids_, reply.back()) > 0) reply = reply.first(reply.size() - 1);
  std::string text;
  for (const TokenId id : reply) text += tokenizer_.contains(id) ? tokenizer_.token_bytes(id) : "";
  for (const std::string& stop : stop_strings_) text.resize(std::min(text.size(), text.find(stop)));
  const std::string cue = tokenizer_.decode(prompt.last(std::min<std::size_t>(prompt.size(), 32)));
  return detail::ReplyParser(context.tools)
      .parse(reply_text(text), detail::reasoning_left_open(cue), writer_->writes_calls_as_bare_json());
}

QUERN_INLINE std::string ChatFormat::reply_text(std::string_view decoded) const {
  return std::string(decoded.substr(spaced_ && decoded.starts_with(' ') ? 1 : 0));
}

QUERN_INLINE ChatFormat ChatFormat::of(const detail::KnownFormat& format, const Tokenizer& tokenizer, bool is_own) {
  return std::visit([&](const auto& policy) { return ChatFormat(policy, tokenizer, is_own); }, format);
}

QUERN_INLINE std::optional<detail::KnownFormat> ChatFormat::recognize(const Tokenizer& tokenizer,
                                                                      const std::string& date) {
  const Index now = detail::parse_date(date);
  try {
    return detail::TemplateRecognizer(tokenizer, now).format();
  } catch (const InputError&) {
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

QUERN_INLINE void ChatFormat::adapt(detail::TranscriptWriter write, std::vector<std::string> controls,
                                    const std::string& end_of_turn, const std::string& jinja) {
  const std::optional<TokenId> end_of_text = tokenizer_.end_of_text();
  const Transcript sample = write({{ChatRole::user, "a"}, {ChatRole::assistant, "b"}}, false);
  const std::vector<Transcript::Piece>& pieces = sample.pieces();
  const auto reply = std::find_if(pieces.begin(), pieces.end(), [](const auto& piece) { return piece.reply; });
  detail::require(reply != pieces.end(), "the chat format ", name_, " never calls begin_reply");
  spaced_ = reply->text.starts_with(' ');

  const auto added_token = [&](std::string_view name) { return detail::find_added_token(tokenizer_, name); };
  // Some tokenizers list a marker as an ordinary added token, which any message could spell.
  for (const Transcript::Piece& piece : pieces) {
    if (piece.marker && added_token(piece.text) != nullptr) controls.push_back(piece.text);
  }
  controls.push_back(end_of_turn);
  std::erase_if(controls, [&](const std::string& name) { return added_token(name) && added_token(name)->special; });
  if (!controls.empty()) tokenizer_ = tokenizer_.with_control_tokens(controls);
  if (!jinja.empty()) tokenizer_ = tokenizer_.with_chat_template(jinja, end_of_turn);
  add_stop(tokenizer_.find(end_of_turn));
  add_stop(end_of_text);
  writer_ = std::make_shared<const detail::PolicyWriter>(std::move(write), name_, tokenizer_);
}

QUERN_INLINE void ChatFormat::add_stop(std::optional<TokenId> id) {
  if (id && std::ranges::count(stop_ids_, *id) == 0) stop_ids_.push_back(*id);
}

}  // namespace quern
