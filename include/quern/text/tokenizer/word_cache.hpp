// Remembers the ids of words, in bounded memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/random.hpp"

namespace quern::detail {

/// A short word and its few ids lie together in half a cache line. Entries are kept in the order of their arrival,
/// which packs the frequent words at the front, and a sparse table of small slots leads to them. When full, it starts
/// afresh.
class WordCache {
 public:
  static constexpr std::size_t short_word = 15, longest_word = 255, few_ids = 3;

  /// A short word's bytes, with its length in the last. For a longer word, its hash and length.
  struct Key {
    std::uint64_t low = 0, high = 0;
  };

  struct alignas(32) Entry {
    Key key = {};
    std::array<std::int32_t, few_ids> ids = {};  // or, in the first, where more ids lie
    std::uint32_t count : 9 = 0;
    std::uint32_t text_start : 23 = 0;  // of a word that is not short
  };

  WordCache() { entries_.reserve(max_entries); }  // costs nothing until it is touched

  /// `readable` bytes may be read from the word's start. With 16, a short word's key is two loads and two masks.
  [[gnu::always_inline]] static Key key_of(std::string_view word, std::size_t readable) {
    const std::size_t size = word.size();
    if (size > short_word) [[unlikely]] {
      return {std::hash<std::string_view>{}(word.substr(0, longest_word)), std::uint64_t{0xFF} << 56 | size};
    }
    std::array<std::uint64_t, 2> halves{};
    const char* bytes = word.data();
    if (readable >= sizeof halves) [[likely]] {
      std::memcpy(halves.data(), bytes, sizeof halves);
    } else {
      std::memcpy(halves.data(), bytes, size);
    }
    return {halves[0] & masks[size][0], (halves[1] & masks[size][1]) | std::uint64_t{size} << 56};
  }

  void prefetch(Key key) const { __builtin_prefetch(&slots_[hash_of(key) >> shift_]); }

  /// The first entry with this key, or a vacant one, whose count is zero. For a short word that is the whole answer.
  const Entry& lookup(Key key) const { return entries_[slots_[locate(key)] & number_mask]; }

  /// Empty if the word is not here.
  std::span<const std::int32_t> find(Key key, std::string_view word) const {
    const Entry& entry = lookup(key);
    if (entry.count == 0) return {};
    if (word.size() > short_word && std::string_view(texts_).substr(entry.text_start, word.size()) != word) return {};
    return {entry.count <= few_ids ? entry.ids.data() : &more_ids_[entry.ids[0]], entry.count};
  }

  /// The word has at most longest_word bytes, and at most as many ids.
  void insert(Key key, std::string_view word, std::span<const std::int32_t> ids) {
    if (entries_.size() == max_entries || texts_.size() + 4 * more_ids_.size() >= max_overflow_bytes) clear();
    if (4 * entries_.size() > slots_.size()) grow();
    Entry& entry = entries_.emplace_back();
    entry.key = key;
    link(entries_.size() - 1);
    entry.count = ids.size();
    entry.text_start = texts_.size();
    if (word.size() > short_word) texts_ += word;
    if (ids.size() <= few_ids) {
      std::copy(ids.begin(), ids.end(), entry.ids.begin());
    } else {
      entry.ids[0] = static_cast<std::int32_t>(more_ids_.size());
      more_ids_.insert(more_ids_.end(), ids.begin(), ids.end());
    }
  }

 private:
  static constexpr std::size_t max_entries = 1 << 18, max_overflow_bytes = 1 << 22;

  /// A slot holds an entry's number, and above it some bits of its hash. A vacant slot is zero.
  static constexpr std::uint32_t number_mask = max_entries - 1;

  /// For each length, ones in as many bytes.
  static constexpr auto masks = [] {
    std::array<std::array<std::uint64_t, 2>, short_word + 1> table{};
    for (std::size_t byte = 0; byte < short_word; ++byte) {
      table[byte + 1] = table[byte];
      table[byte + 1][byte / 8] |= std::uint64_t{0xFF} << 8 * (byte % 8);
    }
    return table;
  }();

  static std::uint64_t hash_of(Key key) {
    return key.low * golden_increment + (key.high ^ key.low >> 31) * 0xBF58476D1CE4E5B9U;
  }

  static std::uint32_t tag_of(std::uint64_t hash) { return static_cast<std::uint32_t>(hash >> 8) & ~number_mask; }

  [[gnu::always_inline]] std::size_t locate(Key key) const {
    const std::uint64_t hash = hash_of(key);
    for (std::size_t at = hash >> shift_;; at = (at + 1) & (slots_.size() - 1)) {
      if (const std::uint32_t number = slots_[at] ^ tag_of(hash); number <= number_mask) [[likely]] {
        const Key found = entries_[number].key;
        if (((found.low ^ key.low) | (found.high ^ key.high)) == 0) return at;
      }
      if (slots_[at] == 0) return at;
    }
  }

  void link(std::size_t number) {
    const Key key = entries_[number].key;
    slots_[locate(key)] = tag_of(hash_of(key)) | static_cast<std::uint32_t>(number);
  }

  void grow() {
    shift_ -= 2;
    slots_.assign(4 * slots_.size(), 0);
    for (std::size_t number = 1; number < entries_.size(); ++number) link(number);
  }

  void clear() {
    std::fill(slots_.begin(), slots_.end(), 0);
    entries_.resize(1);
    texts_.clear();
    more_ids_.clear();
  }

  std::vector<Entry> entries_ = std::vector<Entry>(1);  // the first stays vacant
  std::vector<std::uint32_t> slots_ = std::vector<std::uint32_t>(1 << 12);
  int shift_ = 64 - 12;  // leaves as many bits of a hash as number the slots
  std::string texts_;
  std::vector<std::int32_t> more_ids_;
};

}  // namespace quern::detail
