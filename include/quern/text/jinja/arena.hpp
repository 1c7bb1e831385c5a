// The memory and the time that a template may use. Nothing is freed until the arena ends.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/core/index.hpp"

namespace quern::detail::jinja {

template <class T>
concept PlainData = std::is_trivially_copyable_v<T>;

struct Limits {
  Index bytes = std::numeric_limits<std::uint32_t>::max();  // sizes are 32 bits wide
  Index steps = std::numeric_limits<Index>::max();
};

class Arena {
 public:
  explicit Arena(const Limits& limits = {}) : left_{std::min(limits.bytes, Limits().bytes), limits.steps} {}

  template <PlainData T>
  T* allocate(std::size_t count) {
    const std::size_t words = (count * sizeof(T) + sizeof(Word) - 1) / sizeof(Word);
    if (words > free_.size()) add_block(words);
    Word* start = free_.data();
    free_ = free_.subspan(words);
    return reinterpret_cast<T*>(start);
  }

  template <PlainData T>
  T* make(const T& value) {
    return std::construct_at(allocate<T>(1), value);
  }

  /// A step is about one operation on one value.
  void spend(std::size_t steps) { require((left_.steps -= static_cast<Index>(steps)) >= 0, "it runs too long"); }
  void spend_on_bytes(std::size_t bytes) { spend(bytes / 8); }

 private:
  using Word = std::uint64_t;

  [[gnu::noinline]] void add_block(std::size_t words) {
    words = std::max(words, std::size_t{1024} << std::min<std::size_t>(blocks_.size(), 8));
    require((left_.bytes -= static_cast<Index>(words * sizeof(Word))) >= 0, "it writes too much");
    free_ = {blocks_.emplace_back(std::make_unique_for_overwrite<Word[]>(words)).get(), words};
  }

  std::vector<std::unique_ptr<Word[]>> blocks_;
  std::span<Word> free_;
  Limits left_;
};

/// A list that grows in an arena. A view of it stays valid, since the storage that it outgrows is never reused.
template <PlainData T>
struct Growing {
  T* data = nullptr;
  std::uint32_t size = 0, capacity = 0;

  std::span<T> all() const { return {data, size}; }

  void push(Arena& arena, const T& item) { append(arena, {&item, 1}); }

  void append(Arena& arena, std::span<const T> items) {
    const std::size_t needed = size + items.size();
    if (needed > capacity) {
      const std::size_t room = std::max(2 * needed, 64 / sizeof(T));
      data = std::copy_n(data, size, arena.allocate<T>(room)) - size;
      capacity = static_cast<std::uint32_t>(room);
    }
    std::ranges::copy(items, data + size);
    size = static_cast<std::uint32_t>(needed);
  }
};

}  // namespace quern::detail::jinja
