// The keys and values of a cache in pages: a pool for each layer, and a table for all the layers with the same window.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "quern/nn/cached_pass.hpp"
#include "quern/nn/page_table.hpp"

namespace quern::detail {

/// The positions that a pass adds to the sequence in a slot, and where its prompt will end.
struct PageWrite {
  Index slot, first, last, planned;
};

template <Backend B>
class PagePools {
 public:
  using Layers = std::span<LayerCache<B>>;

  PagePools(const Op<B>& op, Index page_tokens) : op_(op), page_tokens_(page_tokens) {}

  /// The number of the table for rings of this size.
  Index table_for(Index ring_tokens) {
    const PageTable wanted(page_tokens_, ring_tokens);
    const Index number = std::ranges::find(tables_, wanted.ring_pages(), &PageTable::ring_pages) - tables_.begin();
    if (number == std::ssize(tables_)) tables_.push_back(wanted);
    return number;
  }

  /// The pools will not shrink below this again.
  void reserve(Layers layers, Index slots, Index tokens) {
    least_pages_.resize(tables_.size());
    awaits_more_.resize(std::max<Index>(slots, std::ssize(awaits_more_)));
    for (Index number = 0; number < std::ssize(tables_); ++number) {
      const Index pages = slots * tables_[number].pages_for(tokens);
      if (pages > tables_[number].capacity()) resize(layers, number, pages);
      tables_[number].add_slots(slots);
      least_pages_[number] = std::max(least_pages_[number], pages);
    }
  }

  void truncate(Index slot, Index tokens) {
    for (PageTable& table : tables_) table.truncate(slot, tokens);
    awaits_more_[slot] = false;
  }

  void share(Index from, Index to) {
    for (PageTable& table : tables_) table.share(from, to);
  }

  /// Finds pages for a pass, and gives for each table the pages of its sequences, i32 [sequences, most pages].
  std::vector<Tensor<B>> prepare(Layers layers, std::span<const PageWrite> writes) {
    for (const PageWrite& write : writes) awaits_more_[write.slot] = write.planned > write.last;
    std::vector<Tensor<B>> lists;
    lists.reserve(tables_.size());
    for (Index number = 0; number < std::ssize(tables_); ++number) {
      PageTable& table = tables_[number];
      make_room(layers, number, writes);
      Index width = 0;
      for (const PageWrite& write : writes) {
        table.claim(write.slot, write.first, write.last, copier(layers, number));
        width = std::max<Index>(width, std::ssize(table.pages_of(write.slot)));
      }
      std::vector<std::int32_t> list(writes.size() * width);
      for (Index i = 0; i < std::ssize(writes); ++i)
        std::ranges::copy(table.pages_of(writes[i].slot), list.begin() + i * width);
      lists.push_back(op_.upload(list, {std::ssize(writes), width}));
    }
    return lists;
  }

 private:
  /// Resizing copies a pool, so it leaves a quarter to spare if memory allows, and shrinks only one of twice that size.
  void make_room(Layers layers, Index number, std::span<const PageWrite> writes) {
    constexpr Index least_spare_tokens = 256;
    const PageTable& table = tables_[number];
    Index needed = table.used();
    for (const PageWrite& write : writes) needed += table.needed(write.slot, write.first, write.planned);
    const Index with_spare =
        std::max(needed + std::max(needed / 4, table.pages_for(least_spare_tokens)), least_pages_[number]);
    const bool is_oversized =
        2 * with_spare < table.capacity() && std::count(awaits_more_.begin(), awaits_more_.end(), true) == 0;
    if (needed <= table.capacity() && !is_oversized) return;
    try {
      resize(layers, number, with_spare);
    } catch (const OutOfMemoryError&) {
      if (needed > table.capacity()) resize(layers, number, needed);
    }
  }

  /// If memory runs out, every pool is still at least as large as its table says.
  void resize(Layers layers, Index number, Index pages) {
    const bool shrinks = pages < tables_[number].capacity();
    if (shrinks) tables_[number].resize(pages, copier(layers, number));
    const auto resized = [&](const Tensor<B>& pool) {
      return pages < pool.shape()[0] ? op_.slice(pool, 0, 0, pages) : grown(op_, pool, 0, pages);
    };
    for (LayerCache<B>& cache : layers) {
      if (cache.table == number)
        std::tie(cache.keys, cache.values) = std::pair(resized(cache.keys), resized(cache.values));
    }
    if (!shrinks) tables_[number].resize(pages, copier(layers, number));
  }

  auto copier(Layers layers, Index number) const {
    return [op = op_, layers, number](Index from, Index to) {
      for (const LayerCache<B>& cache : layers) {
        if (cache.table != number) continue;
        for (const Tensor<B>& pool : {cache.keys, cache.values})
          op.update_slice(pool, op.slice(pool, 0, from, 1), 0, to);
      }
    };
  }

  Op<B> op_;
  Index page_tokens_;
  std::vector<PageTable> tables_;
  std::vector<Index> least_pages_;  // by table
  std::vector<bool> awaits_more_;   // by slot: the pools have room for the rest of its prompt, and must not shrink
};

}  // namespace quern::detail
