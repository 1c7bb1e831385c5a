// The BPE tokenizer, which reads and writes Hugging Face's tokenizer.json, and its encoders and decoder for streams.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/cuts.hpp"
#include "quern/text/encoding.hpp"
#include "quern/text/token_id.hpp"
#include "quern/text/tokenizer_files.hpp"

namespace quern {

/// How ids are decoded.
struct DecodeOptions {
  bool skip_special = false;  ///< Leaves control tokens out.
  bool continues = false;     ///< The ids follow others, as a reply follows its prompt, so a leading space is kept.
};

/// Turns text into ids and back. Copies share one vocabulary, and any number of threads may use one at once.
class Tokenizer {
 public:
  /// Reads a tokenizer.json, or a folder with one, and then also its tokenizer_config.json and chat templates.
  static Tokenizer load(const std::filesystem::path& path) { return Tokenizer(detail::read_tokenizer_files(path)); }

  /// Reads the text of a tokenizer.json.
  static Tokenizer from_json(std::string text) { return Tokenizer(detail::TokenizerFiles{.text = std::move(text)}); }

  /// Ids 0 to 255 are the bytes, and there are no others.
  static Tokenizer bytes() { return Tokenizer(detail::byte_level_files(detail::byte_vocabulary(), {}, {})); }

  explicit Tokenizer(detail::TokenizerFiles files) : shared_(std::make_shared<Shared>(std::move(files))) {}

  /// Writes tokenizer.json and tokenizer_config.json, creating the folder.
  void save(const std::filesystem::path& folder) const {
    detail::write_tokenizer_files(shared_->files, pipeline(), folder);
  }

  /// A tokenizer that has these control tokens too. New ones take the next ids, and no id changes.
  [[nodiscard]] Tokenizer with_control_tokens(const std::vector<std::string>& tokens) const {
    return Tokenizer(detail::add_control_tokens(shared_->files, pipeline(), tokens));
  }

  /// A tokenizer with this Jinja template, whose end of text is `end_token`. It must have that token.
  [[nodiscard]] Tokenizer with_chat_template(const std::string& jinja, const std::string& end_token) const {
    detail::TokenizerFiles files = shared_->files;
    files.config["chat_template"] = jinja;
    files.config["eos_token"] = end_token;
    return Tokenizer(std::move(files));
  }

  /// Any bytes are text, valid UTF-8 or not.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options = {}) const {
    std::unique_ptr<detail::Encoding> encoding = shared_->borrow();
    std::vector<TokenId> ids;
    ids.reserve(text.size() / 3);
    shared_->dropped_bytes += encoding->append(text, options, ids);
    shared_->give_back(std::move(encoding));
    return ids;
  }

  /// How many bytes encode() has had no token for, here and in copies. They were left out or became the unknown token.
  Index dropped_bytes() const { return shared_->dropped_bytes; }

  /// The last place where `text`, the start of something longer, can be cut so that the pieces encode to the ids of the
  /// whole; zero if there is none yet. Encode every piece but the first with `continues`.
  Index last_safe_cut(std::string_view text) const {
    return static_cast<Index>(detail::CutFinder(pipeline()).last_cut(text));
  }

  /// The bytes of the ids, even where they are not valid UTF-8.
  std::string decode(std::span<const TokenId> ids, const DecodeOptions& options = {}) const {
    std::string text;
    for (const TokenId id : ids) {
      if (!options.skip_special || !is_special(id)) text += token_bytes(id);
    }
    if (pipeline().strips_leading_space && !options.continues && text.starts_with(' ')) text.erase(0, 1);
    return text;
  }

  /// One more than the highest id, added tokens included.
  Index vocab() const { return pipeline().tokens.size(); }

  /// The configuration's eos_token, else a control token of a usual name, such as <|endoftext|> or </s>.
  std::optional<TokenId> end_of_text() const { return pipeline().end_of_text; }
  std::optional<TokenId> begin_of_text() const { return pipeline().begin_of_text; }
  std::optional<TokenId> padding() const { return pipeline().padding; }

  /// The Jinja source of the default chat template; empty if there is none.
  std::string chat_template() const { return chat_templates()["default"]; }

  /// The Jinja source of each template by its name, such as "default" or "tool_use".
  std::map<std::string, std::string> chat_templates() const {
    const auto field = detail::JsonField(shared_->files.config, shared_->files.config_name)["chat_template"];
    std::map<std::string, std::string> sources;
    if (field.json().is_array()) {
      field.for_each([&](const detail::JsonField& named) { sources[named["name"].text()] = named["template"].text(); });
    } else if (std::string source = field.text_or(""); !source.empty()) {
      sources["default"] = std::move(source);
    }
    return sources;
  }

  /// The id of a token as tokenizer.json spells it.
  std::optional<TokenId> find(std::string_view token) const {
    const TokenId id = pipeline().tokens.find(token);
    return id == detail::no_token ? std::nullopt : std::optional(id);
  }

  /// False also for a gap in the vocabulary. The functions below refuse such an id.
  bool contains(TokenId id) const { return id >= 0 && !pipeline().tokens[id].empty(); }

  /// The token as tokenizer.json spells it.
  std::string_view token(TokenId id) const { return pipeline().tokens[checked(id)]; }

  /// What the token decodes to in the middle of a text.
  std::string_view token_bytes(TokenId id) const { return pipeline().token_bytes[checked(id)]; }

  /// How many bytes of text the token stands for: none if it is a control token.
  Index byte_length(TokenId id) const { return is_special(id) ? 0 : std::ssize(token_bytes(id)); }

  bool is_special(TokenId id) const { return pipeline().special[checked(id)]; }

  /// The stages and merges, for quern's own exporters. Their form may change.
  const detail::Pipeline& pipeline() const { return shared_->pipeline; }

 private:
  /// Encoders are kept between calls, so that many short texts profit from the words cached.
  struct Shared {
    explicit Shared(detail::TokenizerFiles source) : files(std::move(source)), pipeline(files.parse()) {}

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
    std::atomic<Index> dropped_bytes = 0;
    std::mutex mutex;
    std::vector<std::unique_ptr<detail::Encoding>> idle;
  };

  TokenId checked(TokenId id) const {
    if (!contains(id)) detail::fail("the tokenizer has no token with the id ", id, "; its size is ", vocab());
    return id;
  }

  std::shared_ptr<Shared> shared_;
};

/// Encodes in bulk on one thread, with a cache of words and a count of dropped bytes of its own.
class TextEncoder {
 public:
  explicit TextEncoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)), encoding_(tokenizer_.pipeline()) {}

  void append(std::string_view text, std::vector<TokenId>& ids, const EncodeOptions& options = {}) {
    dropped_bytes_ += encoding_.append(text, options, ids);
  }

  /// How many bytes have had no token so far.
  Index dropped_bytes() const { return dropped_bytes_; }

 private:
  Tokenizer tokenizer_;
  detail::Encoding encoding_;
  Index dropped_bytes_ = 0;
};

/// Encodes one text that arrives in pieces cut anywhere. It holds only the text since the last safe cut.
class StreamEncoder {
 public:
  explicit StreamEncoder(Tokenizer tokenizer, const EncodeOptions& options = {})
      : tokenizer_(std::move(tokenizer)), encoder_(tokenizer_), options_(options) {
    detail::require(!options.post_process, "a stream cannot be post-processed; add its BOS yourself");
  }

  /// The ids that no later text can change.
  std::vector<TokenId> push(std::string_view text) {
    held_ += text;
    // Searching only when the text has doubled keeps the time linear where there is no cut.
    if (held_.size() < 2 * searched_) return {};
    return release(tokenizer_.last_safe_cut(held_));
  }

  /// The remaining ids.
  std::vector<TokenId> finish() { return release(held_.size()); }

  Index dropped_bytes() const { return encoder_.dropped_bytes(); }

 private:
  std::vector<TokenId> release(std::size_t size) {
    std::vector<TokenId> ids;
    encoder_.append(std::string_view(held_).substr(0, size), ids, options_);
    options_.continues = options_.continues || size > 0;
    searched_ = held_.erase(0, size).size();
    return ids;
  }

  Tokenizer tokenizer_;
  TextEncoder encoder_;
  EncodeOptions options_;
  std::string held_;
  std::size_t searched_ = 0;
};

/// Decodes ids as they come, in whole UTF-8 characters. The pieces and finish() add up to Tokenizer::decode's text.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, const DecodeOptions& options = {})
      : tokenizer_(std::move(tokenizer)), options_(options) {}

  /// The text that this id completes, which may be none.
  std::string push(TokenId id) {
    std::string text = held_ + tokenizer_.decode({&id, 1}, options_);
    options_.continues = options_.continues || !options_.skip_special || !tokenizer_.is_special(id);
    const std::size_t whole = text.size() - detail::utf8::unfinished_size(text);
    held_ = text.substr(whole);
    text.resize(whole);
    return text;
  }

  /// The bytes of a last character that was never completed.
  std::string finish() { return std::exchange(held_, {}); }

 private:
  Tokenizer tokenizer_;
  DecodeOptions options_;
  std::string held_;
};

}  // namespace quern
