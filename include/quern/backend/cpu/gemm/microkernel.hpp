// The innermost product: one tile of the result, summed in registers.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <utility>

#include "quern/backend/cpu/simd.hpp"

namespace QUERN_CPU_NAMESPACE {

/// A tile's sums, one row of B and one broadcast element of A fill the registers: 29 of 32, or 15 of 16.
inline constexpr Index tile_rows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr Index tile_vectors = 4;
#else
inline constexpr Index tile_vectors = 2;
#endif
inline constexpr Index tile_columns = tile_vectors * lanes;
inline constexpr Index line_floats = 16;

/// A matrix with any strides.
struct MatrixView {
  const float* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  const float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  MatrixView from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
  MatrixView transposed() const { return {data, column_stride, row_stride}; }
};

/// Where a product goes: data = scale * product + addend_scale * addend. The addend is optional, has the same row
/// stride, and may be `data` itself.
struct Destination {
  float* data = nullptr;
  Index stride = 0;
  const float* addend = nullptr;
  float scale = 1;
  float addend_scale = 1;

  Destination from(Index row, Index column) const {
    const Index offset = row * stride + column;
    return {data + offset, stride, addend != nullptr ? addend + offset : nullptr, scale, addend_scale};
  }
  /// The same place, adding to what it holds.
  Destination accumulating() const { return {data, stride, data, scale, 1}; }
};

/// The sums of `Rows` rows of A times `Vectors` whole vectors of B's rows, which are `b_stride` apart.
template <int Rows, int Vectors>
class Tile {
 public:
  [[gnu::always_inline]] Tile(const MatrixView& a, const float* b, Index b_stride)
      : b_(b), a_step_(a.column_stride), b_step_(b_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      a_rows_[row] = a.at(row, 0);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums_[row][v] = 0.0F;
    }
  }

  [[gnu::always_inline]] void advance(Index steps) {
#pragma GCC unroll 2
    for (; steps > 0; --steps, along_ += a_step_, b_ += b_step_) {
      Floats b_row[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) b_row[v] = Floats::load_unaligned(b_ + v * lanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Floats factor(a_rows_[row][along_]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums_[row][v] = xsimd::fma(factor, b_row[v], sums_[row][v]);
      }
    }
  }

  [[gnu::always_inline]] void store(const Destination& c) const {
    const Destination out = c;
    if (out.addend == nullptr) return store_each(out, [&](WholeVector, Floats sum) { return sum * out.scale; });
    store_each(out, [&](WholeVector vector, Floats sum) {
      return xsimd::fma(vector.load(out.addend), Floats(out.addend_scale), sum * out.scale);
    });
  }

  template <std::invocable<WholeVector, Floats> Result>
  [[gnu::always_inline]] void store_each(const Destination& c, const Result& result) const {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const WholeVector vector{row * c.stride + v * lanes};
        vector.store(c.data, result(vector, sums_[row][v]));
      }
    }
  }

 private:
  Floats sums_[Rows][Vectors];
  const float* a_rows_[Rows];
  const float* b_;
  Index a_step_, b_step_, along_ = 0;
};

/// A deep product fetches its destination as it goes, a row at a time: all at once would hold up the loads of B.
inline constexpr Index steps_per_row = 24;

template <int Rows, int Vectors>
[[gnu::flatten]] void multiply_fixed_tile(const MatrixView& a, const float* b, Index b_stride, Index depth,
                                          const Destination& c) {
  Tile<Rows, Vectors> tile(a, b, b_stride);
  if (depth >= Rows * steps_per_row) {
    for (int row = 0; row < Rows; ++row) {
      for (Index column = 0; column < Vectors * lanes; column += line_floats) {
        __builtin_prefetch(c.data + row * c.stride + column, 1, 2);
        if (c.addend != nullptr) __builtin_prefetch(c.addend + row * c.stride + column, 0, 2);
      }
      tile.advance(steps_per_row);
    }
    depth -= Rows * steps_per_row;
  }
  tile.advance(depth);
  tile.store(c);
}

/// A tile of any size up to the largest. B must be readable up to a whole vector; the destination need not be.
inline void multiply_tile(const MatrixView& a, const float* b, Index b_stride, Index rows, Index columns, Index depth,
                          const Destination& c) {
  static constexpr auto kernels = []<int... Id>(std::integer_sequence<int, Id...>) {
    return std::array{&multiply_fixed_tile<Id / tile_vectors + 1, Id % tile_vectors + 1>...};
  }(std::make_integer_sequence<int, tile_rows * tile_vectors>{});
  const auto kernel = kernels[(rows - 1) * tile_vectors + (columns - 1) / lanes];
  if (columns % lanes == 0) return kernel(a, b, b_stride, depth, c);

  alignas(Floats) float padded[tile_rows * tile_columns] = {};
  for (Index row = 0; row < rows && c.addend != nullptr; ++row) {
    std::copy_n(c.addend + row * c.stride, columns, padded + row * tile_columns);
  }
  kernel(a, b, b_stride, depth,
         {padded, tile_columns, c.addend != nullptr ? padded : nullptr, c.scale, c.addend_scale});
  for (Index row = 0; row < rows; ++row) std::copy_n(padded + row * tile_columns, columns, c.data + row * c.stride);
}

/// The whole tiles of a `multiply_small`. Its depth is short, so calls and unused options would show.
template <bool Adds>
[[gnu::noinline, gnu::flatten]] void multiply_panel(MatrixView a, const float* b, Index b_stride, Index tiles,
                                                    Index depth, float* c, Index c_stride) {
  for (; tiles > 0; --tiles, a = a.from(tile_rows, 0), c += tile_rows * c_stride) {
    Tile<tile_rows, tile_vectors> tile(a, b, b_stride);
    tile.advance(depth);
    tile.store_each({c, c_stride}, [c](WholeVector vector, Floats sum) { return Adds ? vector.load(c) + sum : sum; });
  }
}

/// A product small enough to sit in the cache as it is, so that nothing is packed. It is stored in `c`, or added to it.
template <bool Adds>
void multiply_small(const MatrixView& a, const float* b, Index b_stride, Index rows, Index columns, Index depth,
                    float* c, Index c_stride) {
  const Destination target{c, c_stride, Adds ? c : nullptr};
  for (Index column = 0; column < columns; column += tile_columns) {
    const Index width = std::min(tile_columns, columns - column);
    const Index tiles = width == tile_columns ? rows / tile_rows : 0;
    multiply_panel<Adds>(a, b + column, b_stride, tiles, depth, c + column, c_stride);
    for (Index row = tiles * tile_rows; row < rows; row += tile_rows) {
      multiply_tile(a.from(row, 0), b + column, b_stride, std::min(tile_rows, rows - row), width, depth,
                    target.from(row, column));
    }
  }
}

}  // namespace QUERN_CPU_NAMESPACE
