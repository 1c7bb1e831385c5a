// The keys and values of a cache in pages: a pool for each layer, and a table for all the layers with the same window.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <span>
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
    for (Index number = 0; number < std::ssize(tables_); ++number) {
      const Index pages = slots * tables_[number].pages_for(tokens);
      if (pages > tables_[number].capacity()) resize(layers, number, pages);
      tables_[number].add_slots(slots);
      least_pages_[number] = std::max(least_pages_[number], pages);
    }
  }

  void truncate(Index slot, Index tokens) {
    for (PageTable& table : tables_) table.truncate(slot, tokens);
  }

  void share(Index from, Index to) {
    for (PageTable& table : tables_) table.share(from, to);
  }

  /// Finds pages for a pass, and gives for each table the pages of its sequences, i32 [sequences, most pages].
  std::vector<Tensor<B>> prepare(Layers layers, std::span<const PageWrite> writes) {
    std::vector<Tensor<B>> lists;
    lists.reserve(tables_.size());
    for (Index number = 0; number < std::ssize(tables_); ++number) {
      PageTable& table = tables_[number];
      fit(layers, number, writes);
      Index width = 0;
      for (const PageWrite& write : writes) {
        table.claim(write.slot, write.first, write.last, copier(layers, number));
        width = std::max(width, std::ssize(table.pages_of(write.slot)));
      }
      std::vector<std::int32_t> list(writes.size() * width);
      for (Index i = 0; i < std::ssize(writes); ++i)
        std::ranges::copy(table.pages_of(writes[i].slot), list.begin() + i * width);
      lists.push_back(op_.upload(list, {std::ssize(writes), width}));
    }
    return lists;
  }

 private:
  /// Resizing copies a pool, so it leaves room for a quarter more, and shrinks only one that is twice that size.
  void fit(Layers layers, Index number, std::span<const PageWrite> writes) {
    constexpr Index least_spare_tokens = 256;
    const PageTable& table = tables_[number];
    Index needed = table.used();
    for (const PageWrite& write : writes) needed += table.needed(write.slot, write.first, write.planned);
    const Index roomy =
        std::max(needed + std::max(needed / 4, table.pages_for(least_spare_tokens)), least_pages_[number]);
    if (needed > table.capacity() || 2 * roomy < table.capacity()) resize(layers, number, roomy);
  }

  /// If memory runs out, every pool is still as large as its table says.
  void resize(Layers layers, Index number, Index pages) {
    const bool shrinks = pages < tables_[number].capacity();
    if (shrinks) tables_[number].resize(pages, copier(layers, number));
    for_each_pool(layers, number, [&](Tensor<B>& pool) {
      pool = pages < pool.shape()[0] ? op_.slice(pool, 0, 0, pages) : grown(op_, pool, 0, pages);
    });
    if (!shrinks) tables_[number].resize(pages, copier(layers, number));
  }

  auto copier(Layers layers, Index number) const {
    return [op = op_, layers, number](Index from, Index to) {
      for_each_pool(layers, number, [&](Tensor<B>& pool) { op.update_slice(pool, op.slice(pool, 0, from, 1), 0, to); });
    };
  }

  template <std::invocable<Tensor<B>&> Visit>
  static void for_each_pool(Layers layers, Index number, const Visit& visit) {
    for (LayerCache<B>& cache : layers) {
      if (cache.table != number) continue;
      visit(cache.keys);
      visit(cache.values);
    }
  }

  Op<B> op_;
  Index page_tokens_;
  std::vector<PageTable> tables_;
  std::vector<Index> least_pages_;  // by table
};

}  // namespace quern::detail
