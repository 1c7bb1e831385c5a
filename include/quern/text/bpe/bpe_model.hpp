// The BPE model: a vocabulary and its merges, which turn one word into ids.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/index.hpp"
#include "quern/text/bpe/byte_alphabet.hpp"
#include "quern/text/bpe/merger.hpp"
#include "quern/text/bpe/pair_map.hpp"
#include "quern/text/bpe/vocabulary.hpp"

namespace quern::detail {

/// The model as tokenizer.json states it.
struct BpeDefinition {
  Vocabulary vocabulary = {};
  std::vector<Merge> merges = {};  // by rank
  bool byte_level = false;         // symbols are bytes, spelled in the byte alphabet, instead of characters
  bool byte_fallback = false;      // a character with no token becomes tokens such as <0xE2>
  bool ignore_merges = false;      // a word that is in the vocabulary is taken whole
  bool fuse_unknown = false;
  std::int32_t unknown = no_token;
};

inline std::string fallback_spelling(unsigned char byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return {'<', '0', 'x', digits[byte / 16], digits[byte % 16], '>'};
}

class BpeModel {
 public:
  /// One thread's working memory.
  struct Scratch {
    Merger merger = {};
    std::vector<std::int32_t> symbols = {};
  };

  BpeModel() = default;

  /// `control` marks the ids that merging must not produce from ordinary text.
  BpeModel(BpeDefinition definition, const std::vector<bool>& control)
      : definition_(std::move(definition)), table_(definition_.merges) {
    const Vocabulary& vocabulary = definition_.vocabulary;
    for (int byte = 0; byte < 256; ++byte) {
      const std::string text(1, static_cast<char>(byte));
      byte_ids_[byte] = vocabulary.find(definition_.byte_level ? spell_bytes(text) : text);
      fallback_ids_[byte] = definition_.byte_fallback ? vocabulary.find(fallback_spelling(byte)) : no_token;
    }
    falls_back_always_ = std::find(fallback_ids_.begin(), fallback_ids_.end(), no_token) == fallback_ids_.end();
    for (const Merge& merge : definition_.merges) {
      const std::string_view left = vocabulary[merge.left], right = vocabulary[merge.right];
      seams_.insert(utf8::character_before(left, left.size()).code, utf8::character_at(right, 0).code) = true;
      if (control[merge.result]) control_parts_.insert(merge.result, 0) = merge;
    }
    index_whole_words(control);
  }

  const BpeDefinition& definition() const { return definition_; }

  /// Appends the word's ids, and returns how many of its bytes they do not represent.
  Index encode(std::string_view word, Scratch& scratch, std::vector<std::int32_t>& ids) const {
    if (const std::int32_t id = whole_words_.find(word); id != no_token) {
      ids.push_back(id);
      return 0;
    }
    if (definition_.merges.empty()) return append_symbols(word, ids);
    scratch.symbols.clear();
    scratch.symbols.reserve(word.size());
    const Index dropped = append_symbols(word, scratch.symbols);
    for (const std::int32_t id : scratch.merger.merge(table_, scratch.symbols)) append_as_text(id, ids);
    return dropped;
  }

  /// Whether a word gives the same ids when cut at `at`, a place between two characters: no merge reaches across.
  bool can_cut(std::string_view word, std::size_t at) const {
    if (definition_.ignore_merges) return false;
    char32_t left = 0, right = 0;
    if (definition_.byte_level) {
      const unsigned char before = utf8::byte_at(word, at - 1), after = utf8::byte_at(word, at);
      if (byte_ids_[before] == no_token || byte_ids_[after] == no_token) return false;
      left = byte_alphabet[before];
      right = byte_alphabet[after];
    } else {
      const utf8::Character before = utf8::character_before(word, at), after = utf8::character_at(word, at);
      const bool knows_before = symbol_id(word.substr(at - before.size, before.size)) != no_token;
      const bool knows_after = symbol_id(word.substr(at, after.size)) != no_token;
      if (!(knows_before && knows_after) && !falls_back_always_) return false;
      left = knows_before ? before.code : U'>';  // the ends of a fallback token's spelling
      right = knows_after ? after.code : U'<';
    }
    return seams_.find(left, right) == nullptr;
  }

  /// For the start of an enormous byte-level word: a place between two tokens that stays one however the word goes on,
  /// or zero. The whole word has some token that ends in the last longest_token_ bytes of its start, and up to there
  /// it merges as that part alone does. So a place is final if it holds for every such ending.
  std::size_t settled_size(std::string_view word) const {
    const std::size_t margin = 4 * longest_token_;
    if (word.size() < std::max<std::size_t>(4096, margin * longest_token_)) return 0;  // else the proof costs too much
    if (!definition_.byte_level) return 0;
    Scratch scratch;
    if (append_symbols(word, scratch.symbols) > 0) return 0;
    scratch.merger.merge(table_, scratch.symbols);
    const std::span<const std::uint32_t> lengths = scratch.merger.lengths();
    std::size_t cut = word.size(), token = lengths.size();
    while (cut > margin && (cut + margin > word.size() || utf8::is_continuation(utf8::byte_at(word, cut)))) {
      cut -= lengths[--token];
    }
    if (cut <= margin) return 0;
    const std::size_t anchor = lengths[token - 1], start = cut - anchor;
    for (std::size_t end = word.size() - longest_token_; end <= word.size(); ++end) {
      scratch.merger.merge(table_, std::span(scratch.symbols).subspan(start, end - start));
      if (scratch.merger.lengths().front() != anchor) return 0;
    }
    return cut;
  }

 private:
  std::int32_t symbol_id(std::string_view symbol) const {
    return symbol.size() == 1 ? byte_ids_[utf8::byte_at(symbol, 0)] : definition_.vocabulary.find(symbol);
  }

  bool append_fallback(std::string_view symbol, std::vector<std::int32_t>& symbols) const {
    const auto id_of = [&](char byte) { return fallback_ids_[static_cast<unsigned char>(byte)]; };
    if (std::any_of(symbol.begin(), symbol.end(), [&](char byte) { return id_of(byte) == no_token; })) return false;
    for (const char byte : symbol) symbols.push_back(id_of(byte));
    return true;
  }

  /// The ids before any merge. As in Hugging Face, an unknown token is written when the next known symbol comes.
  Index append_symbols(std::string_view word, std::vector<std::int32_t>& symbols) const {
    Index dropped = 0;
    bool owes_unknown = false;
    for (std::size_t at = 0; at < word.size();) {
      const std::string_view symbol = word.substr(at, definition_.byte_level ? 1 : utf8::character_at(word, at).size);
      at += symbol.size();
      if (const std::int32_t id = symbol_id(symbol); id != no_token) {
        if (std::exchange(owes_unknown, false)) symbols.push_back(definition_.unknown);
        symbols.push_back(id);
      } else if (!append_fallback(symbol, symbols)) {
        if (owes_unknown && !definition_.fuse_unknown) symbols.push_back(definition_.unknown);
        owes_unknown = definition_.unknown != no_token;
        dropped += std::ssize(symbol);
      }
    }
    if (owes_unknown) symbols.push_back(definition_.unknown);
    return dropped;
  }

  /// Where merges have spelled a control token, gives its parts instead.
  [[gnu::noinline]] void append_as_text(std::int32_t id, std::vector<std::int32_t>& ids) const {
    const Merge* parts = id == definition_.unknown ? nullptr : control_parts_.find(id, 0);
    if (parts == nullptr) {
      ids.push_back(id);
    } else {
      append_as_text(parts->left, ids);
      append_as_text(parts->right, ids);
    }
  }

  /// Most words of a text are one token, so the tokens that merge into themselves are found by one lookup.
  void index_whole_words(const std::vector<bool>& control) {
    Scratch scratch;
    for (std::int32_t id = 0; id < definition_.vocabulary.size(); ++id) {
      const std::string_view spelling = definition_.vocabulary[id];
      const std::string word = definition_.byte_level ? spelled_bytes(spelling).value_or("") : std::string(spelling);
      longest_token_ = std::max(longest_token_, word.size());
      if (word.empty() || control[id]) continue;
      if (!definition_.ignore_merges) {
        scratch.symbols.clear();
        if (append_symbols(word, scratch.symbols) > 0) continue;
        const std::span<const std::int32_t> merged = scratch.merger.merge(table_, scratch.symbols);
        if (merged.size() != 1 || merged[0] != id) continue;
      }
      whole_words_.add(word, id);
    }
  }

  BpeDefinition definition_;
  std::array<std::int32_t, 256> byte_ids_{}, fallback_ids_{};
  bool falls_back_always_ = false;
  std::size_t longest_token_ = 1;  // in bytes
  MergeTable table_;
  Vocabulary whole_words_;
  PairMap<bool> seams_;  // the two characters that meet in each merge
  PairMap<Merge> control_parts_;
};

}  // namespace quern::detail
