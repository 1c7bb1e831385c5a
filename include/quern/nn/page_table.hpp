// Which pages of a pool hold each sequence's tokens. Sequences share pages until one of them writes.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "quern/core/shape.hpp"

namespace quern::detail {

/// A sequence's pages form a ring, which grows with it up to `ring_tokens`.
class PageTable {
 public:
  PageTable(Index page_tokens, Index ring_tokens)
      : page_tokens_(page_tokens), ring_pages_(ceil_div(ring_tokens, page_tokens)) {}

  Index ring_pages() const { return ring_pages_; }
  Index capacity() const { return std::ssize(users_); }
  Index used() const { return capacity() - std::ssize(free_); }
  std::span<const std::int32_t> pages_of(Index slot) const { return slots_[slot]; }

  /// How many pages a sequence of so many tokens has.
  Index pages_for(Index tokens) const { return std::min(ceil_div(tokens, page_tokens_), ring_pages_); }

  void add_slots(Index count) { slots_.resize(std::max<Index>(count, std::ssize(slots_))); }

  void truncate(Index slot, Index tokens) {
    std::vector<std::int32_t>& pages = slots_[slot];
    for (; std::ssize(pages) > pages_for(tokens); pages.pop_back()) release(pages.back());
  }

  void share(Index from, Index to) {
    truncate(to, 0);
    slots_[to] = slots_[from];
    for (const std::int32_t page : slots_[to]) ++users_[page];
  }

  /// How many free pages `claim` would take.
  Index needed(Index slot, Index first, Index last) const {
    Index count = 0;
    for_each_place(first, last, [&](Index place) { count += owns(slot, place) ? 0 : 1; });
    return count;
  }

  /// Gives a sequence pages of its own for the positions from `first` to before `last`. One that it shared is copied.
  template <std::invocable<Index, Index> Copy>
  void claim(Index slot, Index first, Index last, const Copy& copy) {
    std::vector<std::int32_t>& pages = slots_[slot];
    for_each_place(first, last, [&](Index place) {
      if (owns(slot, place)) return;
      const std::int32_t fresh = free_.back();
      if (place < std::ssize(pages)) copy(pages[place], fresh);
      free_.pop_back();
      users_[fresh] = 1;
      if (place < std::ssize(pages)) {
        release(std::exchange(pages[place], fresh));
      } else {
        pages.push_back(fresh);
      }
    });
  }

  /// Changes the size of the pool, to at least `used()`. Pages past its new end are copied to free ones before it.
  template <std::invocable<Index, Index> Copy>
  void resize(Index pages, const Copy& copy) {
    std::vector<std::int32_t> users = users_, moved_to(users_.size());
    for (Index page = pages, vacant = 0; page < capacity(); ++page) {
      if (users[page] == 0) continue;
      while (users[vacant] > 0) ++vacant;
      copy(page, vacant);
      users[vacant] = users[page];
      moved_to[page] = static_cast<std::int32_t>(vacant);
    }
    for (std::vector<std::int32_t>& slot : slots_) {
      for (std::int32_t& page : slot) page = page < pages ? page : moved_to[page];
    }
    users.resize(pages);
    users_ = std::move(users);
    free_.clear();
    for (auto page = static_cast<std::int32_t>(pages); page-- > 0;) {
      if (users_[page] == 0) free_.push_back(page);
    }
  }

 private:
  bool owns(Index slot, Index place) const {
    return place < std::ssize(slots_[slot]) && users_[slots_[slot][place]] == 1;
  }

  void release(std::int32_t page) {
    if (--users_[page] == 0) free_.push_back(page);
  }

  /// Visits once each place in a ring of pages that the positions touch.
  template <std::invocable<Index> Visit>
  void for_each_place(Index first, Index last, const Visit& visit) const {
    const Index start = first / page_tokens_, end = std::min(ceil_div(last, page_tokens_), start + ring_pages_);
    for (Index page = start; page < end; ++page) visit(page % ring_pages_);
  }

  Index page_tokens_, ring_pages_;
  std::vector<std::vector<std::int32_t>> slots_;
  std::vector<std::int32_t> users_;  // of each page
  std::vector<std::int32_t> free_;
};

}  // namespace quern::detail
