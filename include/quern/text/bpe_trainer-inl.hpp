// The definitions for bpe_trainer.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/text/bpe/merge_learner.hpp"
#include "quern/text/bpe_trainer.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"

namespace quern {

struct BpeTrainer::WordCounts {
  detail::Vocabulary words = {};
  std::vector<Index> counts = {};

  void add(std::string_view word, Index count) {
    const std::int32_t id = words.find(word);
    if (id != detail::no_token) {
      counts[id] += count;
      return;
    }
    words.add(word, words.size());
    counts.push_back(count);
  }

  void add_words_of(std::string_view text) {
    const detail::WordScanner scanner(detail::SplitPattern::llama3, text);
    for (std::size_t start = 0, end = 0; start < text.size(); start = end) {
      end = scanner.word_end(start);
      for (; start < end; start += longest_token) add(text.substr(start, std::min(end - start, longest_token)), 1);
    }
  }
};

QUERN_INLINE BpeTrainer::BpeTrainer(BpeTrainerOptions options) : options_(std::move(options)), random_(options_.seed) {
  const std::vector<std::string>& names = options_.control_tokens;
  const Index least = 256 + std::ssize(names);
  detail::require(options_.vocab >= least && options_.vocab <= max_vocab_size, "the vocabulary size must be between ",
                  least, " (the bytes and the control tokens) and ", +max_vocab_size, ", not ", options_.vocab);
  detail::require(options_.sample_bytes > 0 && options_.sample_bytes <= detail::MergeLearner::capacity,
                  "the sample must have between 1 and ", +detail::MergeLearner::capacity, " bytes, not ",
                  options_.sample_bytes);
  for (const std::string& name : names) {
    detail::require_control_token(name);
    detail::require(!detail::utf8::is_one_character(name) && std::count(names.begin(), names.end(), name) == 1,
                    "the control token \"", name, "\" must be given once and be longer than one character");
  }
}

QUERN_INLINE void BpeTrainer::add(std::string_view text) {
  const auto limit = std::min<std::size_t>(block_bytes, options_.sample_bytes);
  while (!text.empty()) {
    const std::size_t size = text.size() <= limit ? text.size() : word_boundary(text, limit);
    if (open_.text.size() + size > limit || open_.ends.size() == limit / 4) close_block();
    open_.text += text.substr(0, size);
    open_.ends.push_back(static_cast<std::uint32_t>(open_.text.size()));
    text.remove_prefix(size);
  }
}

QUERN_INLINE Tokenizer BpeTrainer::train() {
  close_block();
  detail::require(!sample_.empty(), "there is no text to train a tokenizer on");
  detail::MergeLearner learner = count_words();
  detail::Vocabulary tokens = detail::byte_vocabulary();
  std::vector<detail::Merge> merges;
  const Index wanted = options_.vocab - std::ssize(options_.control_tokens) - 256;
  while (tokens.size() - 256 < wanted) {
    const auto best = learner.take_best();
    if (!best) break;
    const std::string token = std::string(tokens[best->first]).append(tokens[best->second]);
    if (is_reserved(token)) continue;
    if (tokens.find(token) == detail::no_token) tokens.add(token, tokens.size());
    merges.push_back({best->first, best->second, tokens.find(token)});
    learner.merge(*best, merges.back().result);
    if (options_.on_progress) options_.on_progress(tokens.size() - 256, wanted);
  }
  detail::TokenizerFiles files = detail::byte_level_files(tokens, merges, options_.control_tokens);
  if (!options_.control_tokens.empty()) files.config["eos_token"] = options_.control_tokens.front();
  return Tokenizer(std::move(files));
}

QUERN_INLINE std::size_t BpeTrainer::word_boundary(std::string_view text, std::size_t limit) {
  namespace utf8 = detail::utf8;
  for (std::size_t at = limit; at > limit / 2; --at) {
    if (utf8::is_continuation(utf8::byte_at(text, at))) continue;
    if (detail::always_ends_word(utf8::character_before(text, at).code, utf8::character_at(text, at).code)) return at;
  }
  return limit;
}

QUERN_INLINE void BpeTrainer::close_block() {
  if (open_.text.empty()) return;
  sampled_bytes_ += std::ssize(open_.text);
  sample_.emplace(random_.bits(), open_);
  open_.text.clear();
  open_.ends.clear();
  while (sampled_bytes_ > options_.sample_bytes) {
    sampled_bytes_ -= std::ssize(sample_.extract(std::prev(sample_.end())).mapped().text);
  }
}

QUERN_INLINE detail::MergeLearner BpeTrainer::count_words() const {
  std::vector<const Block*> blocks;
  blocks.reserve(sample_.size());
  for (const auto& [number, block] : sample_) blocks.push_back(&block);
  ThreadPool pool(options_.threads);
  std::vector<WordCounts> shares(pool.size());
  pool.for_each(std::ssize(blocks), [&](Index index, int worker) {
    for (std::uint32_t start = 0; const std::uint32_t end : blocks[index]->ends) {
      shares[worker].add_words_of(std::string_view(blocks[index]->text).substr(start, end - start));
      start = end;
    }
  });
  WordCounts& all = shares.front();
  for (; shares.size() > 1; shares.pop_back()) {
    const WordCounts& share = shares.back();
    for (std::int32_t id = 0; id < share.words.size(); ++id) all.add(share.words[id], share.counts[id]);
  }
  detail::MergeLearner learner;
  for (std::int32_t id = 0; id < all.words.size(); ++id) learner.add_word(all.words[id], all.counts[id]);
  return learner;
}

QUERN_INLINE bool BpeTrainer::is_reserved(const std::string& token) const {
  const std::vector<std::string>& names = options_.control_tokens;
  return std::find(names.begin(), names.end(), detail::spell_bytes(token)) != names.end();
}

}  // namespace quern
