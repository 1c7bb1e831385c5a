// The BPE tokenizer, which reads and writes Hugging Face's tokenizer.json, and its encoders and decoder for streams.
#pragma once

#include <any>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Programs also reach Random, write_file and read_text through this header.
#include "quern/core/random.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/text_file.hpp"
#include "quern/text/token_id.hpp"
#include "quern/text/tokenizer/encode_options.hpp"

namespace quern {
namespace detail {

struct Pipeline;
struct TokenizerFiles;

}  // namespace detail

/// How ids are decoded.
struct DecodeOptions {
  bool skip_special = false;  ///< Leaves control tokens out.
  bool continues = false;     ///< The ids follow others, as a reply follows its prompt, so a leading space is kept.
};

/// Turns text into ids and back. Copies share one vocabulary, and any number of threads may use one at once.
class Tokenizer {
 public:
  /// Reads a tokenizer.json, or a folder with one, and then also its tokenizer_config.json and chat templates; or the
  /// tokenizer in a GGUF file.
  static Tokenizer load(const std::filesystem::path& path);

  /// Reads the text of a tokenizer.json.
  static Tokenizer from_json(std::string text);

  /// Ids 0 to 255 are the bytes, and there are no others.
  static Tokenizer bytes();

  explicit Tokenizer(detail::TokenizerFiles files);

  /// Writes tokenizer.json and tokenizer_config.json, creating the folder.
  void save(const std::filesystem::path& folder) const;

  /// A tokenizer that has these control tokens too. New ones take the next ids, and no id changes.
  [[nodiscard]] Tokenizer with_control_tokens(const std::vector<std::string>& tokens) const;

  /// A tokenizer with this Jinja template, whose end of text is `end_token`. It must have that token.
  [[nodiscard]] Tokenizer with_chat_template(const std::string& jinja, const std::string& end_token) const;

  /// Any bytes are text, valid UTF-8 or not.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options = {}) const;

  /// How many bytes encode() has had no token for, here and in copies. They were left out or became the unknown token.
  Index dropped_bytes() const;

  /// The last place where `text`, the start of something longer, can be cut so that the pieces encode to the ids of the
  /// whole; zero if there is none yet. Encode every piece but the first with `continues`.
  Index last_safe_cut(std::string_view text) const;

  /// The bytes of the ids, even where they are not valid UTF-8.
  std::string decode(std::span<const TokenId> ids, const DecodeOptions& options = {}) const;

  /// One more than the highest id, added tokens included.
  Index vocab() const;

  /// The same without the last control tokens, other than the end of text. A model needs at least so many rows: Gemma's
  /// for text alone have none for the token that stands for an image.
  Index text_vocab() const;

  /// The configuration's eos_token, else a control token of a usual name, such as <|endoftext|> or </s>.
  std::optional<TokenId> end_of_text() const;
  std::optional<TokenId> begin_of_text() const;
  std::optional<TokenId> padding() const;

  /// Those three, and the others that the configuration names, by keys such as "eos_token".
  std::map<std::string, std::string> named_tokens() const;

  /// The Jinja source of the default chat template; empty if there is none.
  std::string chat_template() const;

  /// The Jinja source of each template by its name, such as "default" or "tool_use".
  std::map<std::string, std::string> chat_templates() const;

  /// The id of a token as tokenizer.json spells it.
  std::optional<TokenId> find(std::string_view token) const;

  /// False also for a gap in the vocabulary. The functions below refuse such an id.
  bool contains(TokenId id) const;

  /// The token as tokenizer.json spells it.
  std::string_view token(TokenId id) const;

  /// What the token decodes to in the middle of a text.
  std::string_view token_bytes(TokenId id) const;

  /// How many bytes of text the token stands for: none if it is a control token.
  Index byte_length(TokenId id) const;

  bool is_special(TokenId id) const;

  /// The stages and merges, for quern's own exporters. Their form may change.
  const detail::Pipeline& pipeline() const;

 private:
  struct Shared;

  explicit Tokenizer(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}

  TokenId checked(TokenId id) const;

  std::shared_ptr<Shared> shared_;
};

/// Encodes in bulk on one thread, with a cache of words and a count of dropped bytes of its own.
class TextEncoder {
 public:
  explicit TextEncoder(Tokenizer tokenizer);
  void append(std::string_view text, std::vector<TokenId>& ids, const EncodeOptions& options = {});

  /// How many bytes have had no token so far.
  Index dropped_bytes() const { return dropped_bytes_; }

 private:
  Tokenizer tokenizer_;
  std::any encoding_;  // a detail::Encoding, which would bring every stage of the tokenizer into this header
  Index dropped_bytes_ = 0;
};

/// Encodes one text that arrives in pieces cut anywhere. It holds only the text since the last safe cut.
class StreamEncoder {
 public:
  explicit StreamEncoder(Tokenizer tokenizer, const EncodeOptions& options = {});

  /// The ids that no later text can change.
  std::vector<TokenId> push(std::string_view text);

  /// The remaining ids.
  std::vector<TokenId> finish() { return release(held_.size()); }

  Index dropped_bytes() const { return encoder_.dropped_bytes(); }

 private:
  std::vector<TokenId> release(std::size_t size);

  Tokenizer tokenizer_;
  TextEncoder encoder_;
  EncodeOptions options_;
  std::string held_;
  std::size_t searched_ = 0;
};

/// Decodes ids as they come, in whole UTF-8 characters. The pieces and finish() add up to Tokenizer::decode's text.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, const DecodeOptions& options = {});

  /// The text that this id completes, which may be none.
  std::string push(TokenId id);

  /// The bytes of a last character that was never completed.
  std::string finish() { return std::exchange(held_, {}); }

 private:
  Tokenizer tokenizer_;
  DecodeOptions options_;
  std::string held_;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/text/tokenizer-inl.hpp"
#endif
