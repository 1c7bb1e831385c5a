// A flat hash table keyed by two 32-bit numbers, such as two token ids or two characters.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include "quern/core/random.hpp"

namespace quern::detail {

template <std::semiregular Value>
class PairMap {
 public:
  /// The value, or null. It stays where it is until the next insertion.
  const Value* find(std::uint32_t left, std::uint32_t right) const {
    const Slot& slot = slots_[locate(key_of(left, right))];
    return slot.key == vacant ? nullptr : &slot.value;
  }

  /// The value, which starts as Value{}.
  Value& insert(std::uint32_t left, std::uint32_t right) {
    if (2 * size_ >= slots_.size()) grow();
    Slot& slot = slots_[locate(key_of(left, right))];
    if (slot.key == vacant) ++size_;
    slot.key = key_of(left, right);
    return slot.value;
  }

 private:
  static constexpr std::uint64_t vacant = ~std::uint64_t{0};

  struct Slot {
    std::uint64_t key = vacant;
    Value value{};
  };

  static std::uint64_t key_of(std::uint32_t left, std::uint32_t right) { return std::uint64_t{left} << 32 | right; }

  std::size_t locate(std::uint64_t key) const {
    std::size_t at = (key ^ key >> 19) * golden_increment >> shift_;
    while (slots_[at].key != key && slots_[at].key != vacant) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  [[gnu::noinline]] void grow() {
    --shift_;
    for (Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.key != vacant) slots_[locate(slot.key)] = std::move(slot);
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  int shift_ = 60;  // leaves as many bits of a hash as number the slots
  std::size_t size_ = 0;
};

}  // namespace quern::detail
