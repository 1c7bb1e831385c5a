// The definitions for block_runner.hpp.
#pragma once

#include <algorithm>
#include <concepts>

#include "quern/backend/cpu/array/cache.hpp"
#include "quern/backend/cpu/block_runner.hpp"
#include "quern/core/compiled.hpp"

namespace QUERN_CPU_NAMESPACE {

/// Calls copy(offset in the whole array, offset in the dense block, length), in bytes, for each unbroken run.
template <std::invocable<Index, Index, Index> Copy>
void for_each_block_run(const BlockTiling& tiling, Index block, const Copy& copy) {
  const int rank = tiling.whole.rank();
  const Index width = bytes_of(tiling.dtype, 1);
  int cut = std::max(rank - 1, 0);  // the last axis that is cut
  while (cut > 0 && tiling.counts[cut] == 1) --cut;
  Index corner = 0;
  for (int axis = 0; axis < rank; ++axis) corner = corner * tiling.whole[axis] + tiling.start(block, axis);
  const Index length = tiling.block.product(cut, rank) * width;
  for (Index run = 0; run < tiling.block.product(0, cut); ++run) {
    Index offset = corner, rest = run;
    for (int axis = cut - 1; axis >= 0; rest /= tiling.block[axis--])
      offset += rest % tiling.block[axis] * tiling.whole.product(axis + 1, rank);
    copy(offset * width, run * length, length);
  }
}

QUERN_INLINE void copy_from_block(const BlockTiling& tiling, Index block, const std::byte* whole, std::byte* dense) {
  for_each_block_run(tiling, block,
                     [&](Index from, Index to, Index bytes) { std::copy_n(whole + from, bytes, dense + to); });
}

QUERN_INLINE void copy_to_block(const BlockTiling& tiling, Index block, const std::byte* dense, std::byte* whole) {
  const bool streams = arrays::outgrows_cache(bytes_of(tiling.dtype, tiling.whole.size()));
  for_each_block_run(tiling, block, [&](Index to, Index from, Index bytes) {
    if (streams) return arrays::stream(dense + from, bytes, whole + to);
    std::copy_n(dense + from, bytes, whole + to);
  });
  if (streams) arrays::finish_streams();
}

}  // namespace QUERN_CPU_NAMESPACE
