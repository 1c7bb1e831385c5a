// Runs text through a pipeline: added tokens, normalizers, pre-tokenizers, then the model behind a cache of words.
#pragma once

#include <array>
#include <concepts>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/dtype.hpp"
#include "quern/text/tokenizer/encode_options.hpp"
#include "quern/text/tokenizer/pipeline.hpp"
#include "quern/text/tokenizer/word_cache.hpp"

namespace quern::detail {

/// One thread's state for encoding. The pipeline must outlive it.
class Encoding {
 public:
  explicit Encoding(const Pipeline& pipeline) : pipeline_(&pipeline), rewritten_(pipeline.pre_tokenizers.size()) {}

  /// Appends the text's ids, and returns how many of its bytes they do not represent.
  Index append(std::string_view text, const EncodeOptions& options, std::vector<std::int32_t>& ids) {
    ids_ = &ids;
    dropped_ = 0;
    pending_count_ = 0;
    const Place whole = options.continues ? Place::continuation : options.after_token ? Place::inside : Place::start;
    const auto on_token = [&](std::int32_t id) { emit({&id, 1}); };
    const auto on_raw_text = [&](std::size_t start, std::size_t end) {
      const Place place = place_of(start, whole);
      const std::string_view normal =
          pipeline_->normalize(text.substr(start, end - start), place == Place::continuation, normalized_);
      const auto on_text = [&](std::size_t from, std::size_t to) {
        pre_tokenize(0, normal.substr(from, to - from), place_of(from, place));
      };
      pipeline_->normalized_tokens.split(normal, options.allow_special, on_text, on_token);
    };
    if (options.post_process && !options.continues) emit(pipeline_->leading_ids);
    pipeline_->raw_tokens.split(text, options.allow_special, on_raw_text, on_token);
    if (options.post_process) emit(pipeline_->trailing_ids);
    flush();
    if (text.size() > largest_kept_buffer) {
      normalized_.clear();
      normalized_.shrink_to_fit();
      rewritten_ = std::vector<std::string>(rewritten_.size());
    }
    return dropped_;
  }

 private:
  /// Where a piece lies, which decides whether it gets a prefix.
  enum class Place : std::uint8_t { start, inside, continuation };

  static constexpr std::size_t pending_limit = 1024, largest_kept_buffer = 1 << 24;

  static Place place_of(std::size_t offset, Place whole) { return offset == 0 ? whole : Place::inside; }

  /// Passes a piece, which is never empty, through the pre-tokenizers from `index` on, and then to the model.
  [[gnu::noinline]] void pre_tokenize(std::size_t index, std::string_view piece, Place place) {
    const std::vector<PreTokenizer>& stages = pipeline_->pre_tokenizers;
    if (index == stages.size()) {
      encode_unsplit(piece);
      return;
    }
    const PreTokenizer& stage = stages[index];
    if (stage.kind == PreTokenizer::Kind::mark_spaces) {
      rewritten_[index].clear();
      append_replaced(piece, " ", stage.mark, rewritten_[index]);
      pre_tokenize(index + 1, rewritten_[index], place);
    } else if (stage.kind == PreTokenizer::Kind::prefix) {
      const bool wanted = stage.first_only ? place == Place::start : place != Place::continuation;
      if (wanted && !piece.starts_with(stage.mark)) piece = rewritten_[index].assign(stage.mark).append(piece);
      pre_tokenize(index + 1, piece, place);
    } else if (stage.kind == PreTokenizer::Kind::pattern && index + 1 == stages.size()) {
      encode_words(WordScanner(stage.pattern, piece), piece);
    } else if (stage.kind == PreTokenizer::Kind::expression) {
      split_by_expression(index, piece, place);
    } else {
      for_each_part(index, piece, place, [&](std::size_t start) { return part_end(stage, piece, start); });
    }
  }

  [[gnu::noinline]] void split_by_expression(std::size_t index, std::string_view piece, Place place) {
    ExpressionScanner scanner(*pipeline_->pre_tokenizers[index].automaton, piece);
    if (index + 1 == pipeline_->pre_tokenizers.size()) return encode_words(std::move(scanner), piece);
    for_each_part(index, piece, place, [&](std::size_t start) { return scanner.word_end(start); });
  }

  template <std::invocable<std::size_t> EndOf>
  void for_each_part(std::size_t index, std::string_view piece, Place place, const EndOf& end_of) {
    for (std::size_t start = 0, end = 0; start < piece.size(); start = end) {
      end = end_of(start);
      pre_tokenize(index + 1, piece.substr(start, end - start), place_of(start, place));
    }
  }

  static std::size_t part_end(const PreTokenizer& stage, std::string_view piece, std::size_t start) {
    if (stage.kind == PreTokenizer::Kind::pattern) return WordScanner(stage.pattern, piece).word_end(start);
    if (stage.kind == PreTokenizer::Kind::split_at_marks) {
      return std::min(piece.find(stage.mark, start + 1), piece.size());
    }
    const CharacterClasses& classes = CharacterClasses::get();
    const utf8::Character first = utf8::character_at(piece, start);
    const bool digits = classes.is_digit(first.code);
    std::size_t end = start + first.size;
    if (digits && stage.kind == PreTokenizer::Kind::each_digit) return end;
    while (end < piece.size()) {
      const auto [code, size] = utf8::character_at(piece, end);
      if ((code < 0x80 ? code - '0' < 10 : classes.is_digit(code)) != digits) break;
      end += size;
    }
    return end;
  }

  /// The hot loop. Words are found a batch ahead of their lookup, so that their entries are on the way from memory.
  template <OneOf<WordScanner, ExpressionScanner> Scanner>
  void encode_words(Scanner scanner, std::string_view piece) {
    for (std::size_t start = 0; start < piece.size();) {
      std::size_t count = 0;
      for (; count < batch_.size() && start < piece.size(); ++count) {
        const std::string_view word(&piece[start], scanner.word_end(start) - start);
        const WordCache::Key key = WordCache::key_of(word, piece.size() - start);
        cache_.prefetch(key);
        batch_[count] = {word, key};
        start += word.size();
      }
      for (const auto& [word, key] : std::span(batch_).first(count)) encode_word(word, key);
    }
  }

  /// SentencePiece models take a whole text as one word. Cutting it where no merge reaches lets the cache work.
  void encode_unsplit(std::string_view piece) {
    const BpeModel& model = pipeline_->model;
    if (model.definition().merges.empty()) {
      encode_word(piece);
      return;
    }
    const std::string_view mark = model.definition().byte_level ? " " : space_mark;
    std::size_t start = 0;
    for (std::size_t at = piece.find(mark, 1); at != std::string_view::npos; at = piece.find(mark, at + 1)) {
      if (!model.can_cut(piece, at)) continue;
      encode_word(piece.substr(start, at - start));
      start = at;
    }
    encode_word(piece.substr(start));
  }

  void encode_word(std::string_view word) { encode_word(word, WordCache::key_of(word, word.size())); }

  /// A short word with few ids costs one lookup and one store of a fixed size.
  [[gnu::always_inline]] void encode_word(std::string_view word, WordCache::Key key) {
    const WordCache::Entry& entry = cache_.lookup(key);
    const std::size_t count = entry.count;
    if (word.size() > WordCache::short_word || count == 0 || count > WordCache::few_ids) [[unlikely]] {
      encode_rare_word(word, key);
      return;
    }
    std::memcpy(&pending_[pending_count_], entry.ids.data(), sizeof entry.ids);
    pending_count_ += count;
    if (pending_count_ >= pending_limit) flush();
  }

  [[gnu::noinline]] void encode_rare_word(std::string_view word, WordCache::Key key) {
    if (word.size() > WordCache::longest_word) {
      flush();
      BpeModel::Scratch scratch;  // an enormous word's memory is not worth keeping
      dropped_ += pipeline_->model.encode(word, scratch, *ids_);
      return;
    }
    if (const std::span<const std::int32_t> known = cache_.find(key, word); !known.empty()) {
      emit(known);
      return;
    }
    word_ids_.clear();
    const Index dropped = pipeline_->model.encode(word, scratch_, word_ids_);
    if (dropped == 0) cache_.insert(key, word, word_ids_);
    dropped_ += dropped;
    emit(word_ids_);
  }

  void emit(std::span<const std::int32_t> ids) {
    for (const std::int32_t id : ids) {
      pending_[pending_count_++] = id;
      if (pending_count_ >= pending_limit) flush();
    }
  }

  [[gnu::noinline]] void flush() {
    ids_->insert(ids_->end(), pending_.begin(), pending_.begin() + pending_count_);
    pending_count_ = 0;
  }

  const Pipeline* pipeline_;
  WordCache cache_;
  std::array<std::pair<std::string_view, WordCache::Key>, 32> batch_{};
  BpeModel::Scratch scratch_;
  std::vector<std::int32_t> word_ids_;
  std::string normalized_;
  std::vector<std::string> rewritten_;  // by pre-tokenizer

  std::vector<std::int32_t>* ids_ = nullptr;
  Index dropped_ = 0;
  std::array<std::int32_t, pending_limit + WordCache::few_ids> pending_{};
  std::size_t pending_count_ = 0;
};

}  // namespace quern::detail
