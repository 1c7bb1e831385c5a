// Strings by id, and ids by string.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quern::detail {

inline constexpr std::int32_t no_token = -1;

/// Ids may have gaps, which read as empty strings.
class Vocabulary {
 public:
  /// One more than the highest id.
  std::int32_t size() const { return static_cast<std::int32_t>(spans_.size()); }

  /// How many strings there are.
  std::int32_t count() const { return count_; }

  std::string_view operator[](std::int32_t id) const {
    return id < size() ? std::string_view(bytes_.data() + spans_[id].start, spans_[id].size) : std::string_view();
  }

  /// The id, or no_token.
  std::int32_t find(std::string_view text) const { return slots_[locate(text, hash_of(text))].id; }

  /// The text must be new and not empty, and the id free.
  [[gnu::noinline]] void add(std::string_view text, std::int32_t id) {
    if (2 * static_cast<std::size_t>(++count_) > slots_.size()) grow();
    if (id >= size()) spans_.resize(id + 1);
    spans_[id] = {bytes_.size(), text.size()};
    bytes_ += text;
    const std::uint32_t hash = hash_of(text);
    slots_[locate(text, hash)] = {hash, id};
  }

 private:
  struct Span {
    std::size_t start = 0, size = 0;
  };

  struct Slot {
    std::uint32_t hash = 0;
    std::int32_t id = no_token;
  };

  static std::uint32_t hash_of(std::string_view text) {
    return static_cast<std::uint32_t>(std::hash<std::string_view>{}(text));
  }

  std::size_t locate(std::string_view text, std::uint32_t hash) const {
    for (std::size_t probe = hash;; ++probe) {
      const std::size_t at = probe & (slots_.size() - 1);
      if (slots_[at].id == no_token || (slots_[at].hash == hash && (*this)[slots_[at].id] == text)) return at;
    }
  }

  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.id != no_token) slots_[locate((*this)[slot.id], slot.hash)] = slot;
    }
  }

  std::string bytes_;
  std::vector<Span> spans_;
  std::vector<Slot> slots_ = std::vector<Slot>(16);
  std::int32_t count_ = 0;
};

}  // namespace quern::detail
