// Some dozens of rows times a large transposed matrix, as an expert gets them. Packing the matrix would add a quarter
// to the time, so the product is turned round: the matrix is read in place as A, once, and the rows are packed as B.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "quern/backend/cpu/gemm/gemm.hpp"
#include "quern/tensor/kernels/primitives.hpp"

namespace QUERN_CPU_NAMESPACE {

/// Floats of packed rows, which stay in the second-level cache.
inline constexpr Index most_packed = Index{64} << 10;
static_assert(2 * most_packed <= packing_floats, "a slice is rounded up");

/// Fewer rows would leave most lanes idle, and more repay the packing.
inline bool suits_streamed_weights(Index rows, Index outputs, Index depth) {
  return rows > most_exact_rows && rows <= 160 && outputs >= 2 * rows && depth >= 256;
}

/// Rows of the matrix to fetch while a tile computes: `lines` cache lines with every `line_floats` steps.
struct UpcomingWeights {
  const float* next;
  Index lines;
};

template <int Vectors>
[[gnu::noinline, gnu::flatten]] void multiply_streamed_tile(const MatrixView& weights, const float* panel, Index depth,
                                                            const Destination& c, UpcomingWeights upcoming) {
  Tile<tile_rows, Vectors> tile({weights.data, weights.row_stride, 1}, panel, tile_columns);
  for (Index done = 0; done + line_floats <= depth; done += line_floats) {
    for (Index line = 0; line < upcoming.lines; ++line)
      __builtin_prefetch(upcoming.next + line * weights.row_stride + done, 0, 2);
    tile.advance(line_floats);
  }
  tile.advance(depth % line_floats);
  tile.store(c);
}

/// `product.b` is stored transposed, and `product.c` has no addend.
inline void multiply_by_streamed_weights(Context& context, const Product& product) {
  static constexpr auto kernels = []<int... Id>(std::integer_sequence<int, Id...>) {
    return std::array{&multiply_streamed_tile<Id + 1>...};
  }(std::make_integer_sequence<int, tile_vectors>{});
  const Index width = round_up(product.rows, lanes), panels = ceil_div(width, tile_columns);
  const Index lines = ceil_div(tile_rows, panels);
  const Index slices = ceil_div(product.depth * panels * tile_columns, most_packed);
  const Scratch turned(context, product.columns * width, 1);
  const PackingSpace packing(context);
  const Index parts = std::min<Index>(context.threads.size(), product.columns / tile_rows);
  context.threads.for_each(parts, [&](Index part, int worker) {
    const Range outputs = part_of(product.columns, tile_rows, parts, part);
    for (Index slice = 0; slice < slices; ++slice) {
      const Range ks = part_of(product.depth, line_floats, slices, slice);
      pack_columns(product.a.from(0, ks.first).transposed(), ks.size(), product.rows, packing[worker]);
      const Destination c{turned[0], width, slice == 0 ? nullptr : turned[0]};
      for (Index output = outputs.first; output < outputs.last; output += tile_rows) {
        const MatrixView weights = product.b.transposed().from(output, ks.first);
        if (outputs.last - output < tile_rows) {
          multiply_strip(weights, packing[worker], outputs.last - output, width, ks.size(), c.from(output, 0), false);
          break;
        }
        for (Index panel = 0; panel < panels; ++panel) {
          const Index column = panel * tile_columns, fetched = std::min(panel * lines, tile_rows);
          kernels[std::min(tile_columns, width - column) / lanes - 1](
              weights, packing[worker] + column * ks.size(), ks.size(), c.from(output, column),
              {weights.at(tile_rows + fetched, 0), std::min(lines, tile_rows - fetched)});
        }
      }
    }
    transpose_block(turned[0] + outputs.first * width, width, outputs.size(), product.rows,
                    product.c.data + outputs.first, product.c.stride);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
