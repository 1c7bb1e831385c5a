// The cache-blocked matrix product.
//
// A block of B is packed once and stays in the second-level cache while all rows of A pass over it. A is read in place
// unless it is stored transposed. An element's sum is ordered by the depth alone, so any division of the result among
// threads gives the same bits.
#pragma once

#include <algorithm>
#include <concepts>
#include <type_traits>

#include "quern/backend/cpu/context.hpp"
#include "quern/backend/cpu/gemm/division.hpp"
#include "quern/backend/cpu/gemm/packing.hpp"

namespace QUERN_CPU_NAMESPACE {

/// B's block is for the second-level cache: 576 KiB where there is AVX-512, else 432 KiB.
inline constexpr Index block_depth = 384;
inline constexpr Index block_columns = lanes >= 16 ? 384 : 288;
inline constexpr Index block_rows = 16 * tile_rows;
/// Room for both blocks, and for the padding and the strip of sums that packed/ adds.
inline constexpr Index packing_floats = block_depth * (block_columns + block_rows + 40);

/// A tile of the largest size, with its steps through A and B known to the compiler.
template <bool PackedA>
[[gnu::noinline, gnu::flatten]] void multiply_whole_tile(const MatrixView& a, const float* panel, Index depth,
                                                         const Destination& c) {
  const MatrixView rows = PackedA ? MatrixView{a.data, 1, tile_rows} : MatrixView{a.data, a.row_stride, 1};
  multiply_fixed_tile<tile_rows, tile_vectors>(rows, panel, tile_columns, depth, c);
}

/// Up to a tile's rows of A times B's panels. With `fetches_next`, each tile also asks for a share of A's next rows
/// and, if it is too shallow to fetch its own addend in time, as a LoRA update is, for that of the tile below it.
inline void multiply_strip(const MatrixView& a, const float* panels, Index rows, Index columns, Index depth,
                           const Destination& c, bool fetches_next) {
  const Index share = round_up(ceil_div(depth, std::max<Index>(ceil_div(columns, tile_columns), 1)), line_floats);
  for (Index column = 0, fetched = 0; column < columns; column += tile_columns) {
    for (const Index stop = std::min(fetched + share, depth); fetches_next && fetched < stop; fetched += line_floats) {
      for (Index row = 0; row < tile_rows; ++row) __builtin_prefetch(a.at(tile_rows + row, fetched), 0, 2);
    }
    if (fetches_next && depth < tile_rows * steps_per_row && c.addend != nullptr) {
      for (Index row = tile_rows; row < 2 * tile_rows; ++row)
        prefetch_run(c.addend + row * c.stride + column, tile_columns);
    }
    const float* panel = panels + column * depth;
    if (rows < tile_rows || columns - column < tile_columns) {
      multiply_tile(a, panel, tile_columns, rows, std::min(tile_columns, columns - column), depth, c.from(0, column));
    } else if (a.column_stride == 1) {
      multiply_whole_tile<false>(a, panel, depth, c.from(0, column));
    } else {
      multiply_whole_tile<true>(a, panel, depth, c.from(0, column));
    }
  }
}

/// c = a [rows, depth] times b [depth, columns]. Each operand has one stride of 1.
struct Product {
  MatrixView a, b;
  Destination c;
  Index rows, columns, depth;
  bool symmetric = false;  ///< Only the lower triangle is computed. `mirror` gives the rest.

  Tiling tiling() const { return {rows, columns, tile_rows, tile_columns, block_columns, symmetric}; }
};

/// Each worker's space for packed blocks.
class PackingSpace {
 public:
  explicit PackingSpace(Context& context) {
    if (!context.packing)
      context.packing = context.memory.allocate(bytes_of(DType::f32, context.threads.size() * packing_floats));
    base_ = reinterpret_cast<float*>(context.packing->data);
  }
  float* operator[](int worker) const { return base_ + worker * packing_floats; }

 private:
  float* base_;
};

/// Computes a rectangle of the result that is at most `block_columns` wide.
inline void multiply_block(const Product& product, Range rows, Range columns, float* packing) {
  float* packed_b = packing;
  float* packed_a = packing + block_depth * block_columns;
  const bool packs_a = product.a.column_stride != 1;
  const Index slices = std::max<Index>(ceil_div(product.depth, block_depth), 1);
  for (Index slice = 0; slice < slices; ++slice) {
    const Range ks = part_of(product.depth, line_floats, slices, slice);
    const Index depth = ks.size();
    const Destination c = slice == 0 ? product.c : product.c.accumulating();
    pack_columns(product.b.from(ks.first, columns.first), depth, columns.size(), packed_b);
    for (Index row = rows.first; row < rows.last; row += tile_rows) {
      const Index row_in_block = (row - rows.first) % block_rows;
      MatrixView a = product.a.from(row, ks.first);
      if (packs_a) {
        if (row_in_block == 0) pack_rows(a, std::min(block_rows, rows.last - row), depth, packed_a);
        a = {packed_a + row_in_block * depth, 1, tile_rows};
      }
      const Index height = std::min(tile_rows, rows.last - row);
      const Index end = product.symmetric ? std::min(columns.last, round_up(row + height, lanes)) : columns.last;
      const bool fetches_next = !packs_a && row + 2 * tile_rows <= rows.last;
      multiply_strip(a, packed_b, height, end - columns.first, depth, c.from(row, columns.first), fetches_next);
    }
  }
}

/// Copies the part of the lower triangle in `lanes` rows from `first` into the upper one.
inline void mirror_rows(const Product& product, Index first) {
  float* c = product.c.data;
  const Index stride = product.c.stride;
  const Index last = std::min(first + lanes, product.rows);
  transpose_block(c + first * stride, stride, last - first, first, c + first, stride);
  for (Index row = first; row < last; ++row) {
    for (Index column = first; column < row; ++column) c[column * stride + row] = c[row * stride + column];
  }
}

/// Who computes a product: all the threads of a context, or the caller, for its part.
template <class W>
concept Workers = OneOf<std::decay_t<W>, Context, Part>;

/// Calls run(rows, columns, packing space) for each rectangle of a result that falls to these workers.
template <std::invocable<Range, Range, float*> Run>
void for_each_rectangle(const Part& part, const Tiling& tiling, Index /*depth*/, const Run& run) {
  Division(tiling, part.count).visit_part(part.index, [&](Range rows, Range columns) {
    run(rows, columns, part.packing);
  });
}

template <std::invocable<Range, Range, float*> Run>
void for_each_rectangle(Context& context, const Tiling& tiling, Index depth, const Run& run) {
  const PackingSpace packing(context);
  const Index parts = useful_parts(tiling, depth, context.threads.size());
  context.threads.for_each(parts, [&](Index part, int worker) {
    for_each_rectangle(Part{packing[worker], part, parts}, tiling, depth, run);
  });
}

/// Completes a symmetric result, once all of its lower triangle is written.
inline void mirror(const Part& part, const Product& product) {
  for (Index row = part.index * lanes; row < product.rows; row += part.count * lanes) mirror_rows(product, row);
}

inline void mirror(Context& context, const Product& product) {
  const Index tasks = ceil_div(product.rows, lanes);
  context.threads.for_each(tasks, [&](Index task, int) { mirror_rows(product, (tasks - 1 - task) * lanes); });
}

template <Workers Where>
void multiply(Where&& where, const Product& product) {
  for_each_rectangle(where, product.tiling(), product.depth, [&](Range rows, Range columns, float* packing) {
    multiply_block(product, rows, columns, packing);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
