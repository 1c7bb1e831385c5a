// The definitions for tokenizer.hpp.
#pragma once

#include <atomic>
#include <mutex>

#include "quern/core/compiled.hpp"
#include "quern/text/tokenizer.hpp"
#include "quern/text/tokenizer/cuts.hpp"
#include "quern/text/tokenizer/encoding.hpp"
#include "quern/text/tokenizer/gguf_files.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"

namespace quern {

/// Encoders are kept between calls, so that many short texts profit from the words cached.
struct Tokenizer::Shared {
  /// A pointer, so that a program with only the tokenizer of bytes does not compile the stages of the others.
  using Encode = std::vector<TokenId> (*)(Shared& shared, std::string_view text, const EncodeOptions& options);

  explicit Shared(detail::TokenizerFiles source)
      : files(std::move(source)), pipeline(files.parse()), encode(encode_by_stages) {}
  Shared()
      : files(detail::byte_level_files(detail::byte_vocabulary(), {}, {})),
        pipeline(detail::byte_pipeline()),
        encode(encode_bytes) {}

  static std::vector<TokenId> encode_by_stages(Shared& shared, std::string_view text, const EncodeOptions& options) {
    std::unique_ptr<detail::Encoding> encoding = shared.borrow();
    std::vector<TokenId> ids;
    ids.reserve(text.size() / 3);
    shared.dropped_bytes += encoding->append(text, options, ids);
    shared.give_back(std::move(encoding));
    return ids;
  }

  static std::vector<TokenId> encode_bytes(Shared& /*shared*/, std::string_view text,
                                           const EncodeOptions& /*options*/) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    return {bytes, bytes + text.size()};
  }

  std::unique_ptr<detail::Encoding> borrow() {
    const std::scoped_lock lock(mutex);
    if (idle.empty()) return std::make_unique<detail::Encoding>(pipeline);
    std::unique_ptr<detail::Encoding> encoding = std::move(idle.back());
    idle.pop_back();
    return encoding;
  }

  void give_back(std::unique_ptr<detail::Encoding> encoding) {
    const std::scoped_lock lock(mutex);
    idle.push_back(std::move(encoding));
  }

  const detail::TokenizerFiles files;
  const detail::Pipeline pipeline;
  const Encode encode;
  std::atomic<Index> dropped_bytes = 0;
  std::mutex mutex;
  std::vector<std::unique_ptr<detail::Encoding>> idle;
};

QUERN_INLINE Tokenizer Tokenizer::load(const std::filesystem::path& path) {
  return Tokenizer(detail::is_gguf(path) ? detail::read_gguf_tokenizer(path) : detail::read_tokenizer_files(path));
}

QUERN_INLINE Tokenizer Tokenizer::from_json(std::string text) {
  return Tokenizer(detail::TokenizerFiles{.text = std::move(text)});
}

QUERN_INLINE Tokenizer Tokenizer::bytes() { return Tokenizer(std::make_shared<Shared>()); }

QUERN_INLINE Tokenizer::Tokenizer(detail::TokenizerFiles files) : shared_(std::make_shared<Shared>(std::move(files))) {}

QUERN_INLINE void Tokenizer::save(const std::filesystem::path& folder) const {
  detail::write_tokenizer_files(shared_->files, pipeline(), folder);
}

QUERN_INLINE Tokenizer Tokenizer::with_control_tokens(const std::vector<std::string>& tokens) const {
  return Tokenizer(detail::add_control_tokens(shared_->files, pipeline(), tokens));
}

QUERN_INLINE Tokenizer Tokenizer::with_chat_template(const std::string& jinja, const std::string& end_token) const {
  detail::require(find(end_token).has_value(), "the end of text cannot be \"", end_token,
                  "\", which tokenizer.json lacks");
  detail::TokenizerFiles files = shared_->files;
  files.config["chat_template"] = jinja;
  files.config["eos_token"] = end_token;
  return Tokenizer(std::move(files));
}

QUERN_INLINE std::vector<TokenId> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  return shared_->encode(*shared_, text, options);
}

QUERN_INLINE Index Tokenizer::dropped_bytes() const { return shared_->dropped_bytes; }

QUERN_INLINE Index Tokenizer::last_safe_cut(std::string_view text) const {
  return static_cast<Index>(detail::CutFinder(pipeline()).last_cut(text));
}

QUERN_INLINE std::string Tokenizer::decode(std::span<const TokenId> ids, const DecodeOptions& options) const {
  std::string text;
  for (const TokenId id : ids) {
    if (!options.skip_special || !is_special(id)) text += token_bytes(id);
  }
  if (pipeline().strips_leading_space && !options.continues && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

QUERN_INLINE Index Tokenizer::vocab() const { return pipeline().tokens.size(); }

QUERN_INLINE Index Tokenizer::text_vocab() const {
  Index count = vocab();
  while (count > 0 && pipeline().special[count - 1] && count - 1 != end_of_text()) --count;
  return count;
}

QUERN_INLINE std::optional<TokenId> Tokenizer::end_of_text() const { return pipeline().end_of_text; }

QUERN_INLINE std::optional<TokenId> Tokenizer::begin_of_text() const { return pipeline().begin_of_text; }

QUERN_INLINE std::optional<TokenId> Tokenizer::padding() const { return pipeline().padding; }

QUERN_INLINE std::map<std::string, std::string> Tokenizer::named_tokens() const {
  std::map<std::string, std::string> tokens;
  const detail::Json& config = shared_->files.config;
  for (const detail::Json& roles : {config.value("extra_special_tokens", detail::Json()), config}) {
    for (const auto& [key, value] : roles.items()) {
      const detail::Json spelling = value.is_object() ? value.value("content", detail::Json()) : value;
      if (key.ends_with("_token") && spelling.is_string()) spelling.get_to(tokens[key]);
    }
  }
  if (begin_of_text()) tokens["bos_token"] = token(*begin_of_text());
  if (end_of_text()) tokens["eos_token"] = token(*end_of_text());
  if (padding()) tokens["pad_token"] = token(*padding());
  return tokens;
}

QUERN_INLINE std::string Tokenizer::chat_template() const { return chat_templates()["default"]; }

QUERN_INLINE std::map<std::string, std::string> Tokenizer::chat_templates() const {
  const auto field = detail::JsonField(shared_->files.config, shared_->files.config_name)["chat_template"];
  std::map<std::string, std::string> sources;
  if (field.json().is_array()) {
    field.for_each([&](const detail::JsonField& named) { sources[named["name"].text()] = named["template"].text(); });
  } else if (std::string source = field.text_or(""); !source.empty()) {
    sources["default"] = std::move(source);
  }
  return sources;
}

QUERN_INLINE std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  const TokenId id = pipeline().tokens.find(token);
  return id == detail::no_token ? std::nullopt : std::optional(id);
}

QUERN_INLINE bool Tokenizer::contains(TokenId id) const { return id >= 0 && !pipeline().tokens[id].empty(); }

QUERN_INLINE std::string_view Tokenizer::token(TokenId id) const { return pipeline().tokens[checked(id)]; }

QUERN_INLINE std::string_view Tokenizer::token_bytes(TokenId id) const { return pipeline().token_bytes[checked(id)]; }

QUERN_INLINE Index Tokenizer::byte_length(TokenId id) const { return is_special(id) ? 0 : std::ssize(token_bytes(id)); }

QUERN_INLINE bool Tokenizer::is_special(TokenId id) const { return pipeline().special[checked(id)]; }

QUERN_INLINE const detail::Pipeline& Tokenizer::pipeline() const { return shared_->pipeline; }

QUERN_INLINE TokenId Tokenizer::checked(TokenId id) const {
  if (!contains(id)) detail::fail("the tokenizer has no token with the id ", id, "; its size is ", vocab());
  return id;
}

QUERN_INLINE TextEncoder::TextEncoder(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), encoding_(detail::Encoding(tokenizer_.pipeline())) {}

QUERN_INLINE void TextEncoder::append(std::string_view text, std::vector<TokenId>& ids, const EncodeOptions& options) {
  dropped_bytes_ += std::any_cast<detail::Encoding&>(encoding_).append(text, options, ids);
}

QUERN_INLINE StreamEncoder::StreamEncoder(Tokenizer tokenizer, const EncodeOptions& options)
    : tokenizer_(std::move(tokenizer)), encoder_(tokenizer_), options_(options) {
  detail::require(!options.post_process, "a stream cannot be post-processed; add its BOS yourself");
}

QUERN_INLINE std::vector<TokenId> StreamEncoder::push(std::string_view text) {
  held_ += text;
  // Searching only when the text has doubled keeps the time linear where there is no cut.
  if (held_.size() < 2 * searched_) return {};
  return release(tokenizer_.last_safe_cut(held_));
}

QUERN_INLINE std::vector<TokenId> StreamEncoder::release(std::size_t size) {
  std::vector<TokenId> ids;
  encoder_.append(std::string_view(held_).substr(0, size), ids, options_);
  options_.continues = options_.continues || size > 0;
  searched_ = held_.erase(0, size).size();
  return ids;
}

QUERN_INLINE StreamDecoder::StreamDecoder(Tokenizer tokenizer, const DecodeOptions& options)
    : tokenizer_(std::move(tokenizer)), options_(options) {}

QUERN_INLINE std::string StreamDecoder::push(TokenId id) {
  std::string text = held_ + tokenizer_.decode({&id, 1}, options_);
  options_.continues = options_.continues || !options_.skip_special || !tokenizer_.is_special(id);
  const std::size_t whole = text.size() - detail::utf8::unfinished_size(text);
  held_ = text.substr(whole);
  text.resize(whole);
  return text;
}

}  // namespace quern
