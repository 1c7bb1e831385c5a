// Transpose: a copy of runs if the innermost axis stays, and otherwise of tiles that are turned in registers.
#pragma once

#include <algorithm>
#include <array>

#include "quern/backend/cpu/array/conversion.hpp"
#include "quern/backend/cpu/array/movement.hpp"

namespace QUERN_CPU_NAMESPACE::arrays {

/// Transposes a square of 16 bytes a side. Pitches are the bytes from one row to the next.
template <std::unsigned_integral T>
[[gnu::always_inline]] inline void turn_square(const std::byte* source, Index source_pitch, std::byte* target,
                                               Index target_pitch) {
  constexpr int side = 16 / sizeof(T);
  using Row = xsimd::make_sized_batch_t<T, side>;
  Row rows[side], zipped[side];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) rows[i] = load<Row>(source + i * source_pitch);
#pragma GCC unroll 4
  for (int round = 1; round < side; round *= 2) {  // Each perfect shuffle swaps one bit of row and column.
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; ++i) {
      zipped[2 * i] = xsimd::zip_lo(rows[i], rows[i + side / 2]);
      zipped[2 * i + 1] = xsimd::zip_hi(rows[i], rows[i + side / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) store(target + i * target_pitch, rows[i]);
}

/// A tile is read and written in runs of a few whole lines. Between the two, its rows lie an odd number of lines apart.
inline constexpr Index run_bytes = 256;
inline constexpr Index padded_run = run_bytes + line_bytes;

/// Transposes a source of `rows` by `columns` elements.
template <std::unsigned_integral T>
[[gnu::flatten, gnu::noinline]] void turn_tile(const std::byte* source, Index source_pitch, std::byte* target,
                                               Index target_pitch, Index rows, Index columns) {
  constexpr Index width = sizeof(T), side = 16 / width;
  const Index square_rows = rows / side * side, square_columns = columns / side * side;
  for (Index row = 0; row < square_rows; row += side) {
    // Rows that lie far apart crowd a few sets of the cache, so each is read in one go.
    alignas(line_bytes) std::byte strip[side * padded_run];
    const std::byte* near = source + row * source_pitch;
    const bool crowded = source_pitch > run_bytes && columns * width <= run_bytes;
    const Index ahead = row + 16 < rows ? 16 * source_pitch : (16 - rows) * source_pitch + run_bytes;  // the next tile
    for (Index i = 0; crowded && i < side; ++i)
      copy_run(near + i * source_pitch, square_columns * width, strip + i * padded_run, ahead);
    for (Index column = 0; column < square_columns; column += side) {
      turn_square<T>((crowded ? strip : near) + column * width, crowded ? padded_run : source_pitch,
                     target + column * target_pitch + row * width, target_pitch);
    }
  }
  for (Index column = square_rows == rows ? square_columns : 0; column < columns; ++column) {
    for (Index row = column < square_columns ? square_rows : 0; row < rows; ++row) {
      store(target + column * target_pitch + row * width, load<T>(source + row * source_pitch + column * width));
    }
  }
}

/// `walk` has the strides of the source and then of the target, whose innermost axis is not the source's.
inline void transpose_tiles(Context& context, const Elements& out, const Elements& x, const Walk& walk) {
  int across = 1;  // the source's innermost axis
  while (walk[across].stride != 1) ++across;
  const Index rows = walk[0].extent, columns = walk[across].extent;
  const Index side = run_bytes / x.width;

  // The tiles are numbered like the elements of a smaller array, so a walk of that finds their corners.
  std::array<Index, Shape::max_rank> extents{};
  Strides source_strides{}, target_strides{};
  int rank = 0;
  for (int axis = walk.rank() - 1; axis > 0; --axis) {
    if (axis == across) continue;
    extents[rank] = walk[axis].extent;
    source_strides[rank] = walk[axis].stride;
    target_strides[rank++] = walk[axis].second_stride;
  }
  const Shape others(std::span(extents.data(), rank));
  const Walk matrices(others, source_strides, target_strides);
  const Index down = ceil_div(rows, side), along = ceil_div(columns, side);
  const Index source_pitch = walk[0].stride * x.width, target_pitch = walk[across].second_stride * x.width;
  const Index grain = 4 * items_per_task(std::min(rows, side) * std::min(columns, side));
  const bool streams = outgrows_cache(others.size() * rows * columns * x.width);
  void (*turn)(const std::byte*, Index, std::byte*, Index, Index, Index) = nullptr;
  with_width(x.width, [&]<Element T>(T) { turn = turn_tile<T>; });
  in_parts(context, others.size() * down * along, grain, [&](Index first, Index count) {
    for (Index tile = first; tile < first + count; ++tile) {
      const Walk::Run matrix = matrices.run_from(tile / (down * along));
      const Index row = tile / along % down * side, column = tile % along * side;
      const std::byte* source = x.address(matrix.place + column) + row * source_pitch;
      std::byte* target = out.address(matrix.second_place + row) + column * target_pitch;
      const Index height = std::min(side, rows - row), width = std::min(side, columns - column);
      if (target_pitch <= run_bytes) {
        turn(source, source_pitch, target, target_pitch, height, width);
        continue;
      }
      alignas(line_bytes) std::byte turned[run_bytes * padded_run];
      turn(source, source_pitch, turned, padded_run, height, width);
      for (Index i = 0; i < width; ++i) {
        if (streams) {
          stream(turned + i * padded_run, height * x.width, target + i * target_pitch);
        } else {
          prefetch(target + i * target_pitch, 8 * target_pitch);
          std::copy_n(turned + i * padded_run, height * x.width, target + i * target_pitch);
        }
      }
    }
    if (streams) finish_streams();
  });
}

inline void execute(Context& context, const kernel::Transpose& work) {
  const auto& [out, x, axes] = work;
  if (out.size() == 0) return;
  const int rank = x.shape.rank();
  if (rank > 1 && axes[rank - 1] == rank - 1 && x.shape[-1] > 1 && bits_of(x.dtype) * x.shape[-1] == 32) {
    // Short rows that stay whole move as single words.
    const auto as_words = [](const Array& array) { return Array{array.buffer, DType::u32, array.shape.with(-1, 1)}; };
    return execute(context, kernel::Transpose{as_words(out), as_words(x), axes});
  }
  const Strides dense = strides_of(x.shape, rank);
  Strides strides{};
  for (int axis = 0; axis < rank; ++axis) strides[axis] = dense[axes[axis]];
  const Walk walk(out.shape, strides, strides_of(out.shape, rank));
  if (walk[0].stride <= 1) return copy_view(context, out, View(Elements(x), out.shape, strides));
  if (x.dtype != DType::i4) return transpose_tiles(context, Elements(out), Elements(x), walk);
  const Array unpacked = context.temporary(DType::i8, out.shape);
  transpose_tiles(context, Elements(unpacked), Elements(as_type(context, x, DType::i8)), walk);
  cast(context, out, unpacked);
}

/// A temporary that holds `x`, read as [batch, rows, columns], with its last two axes swapped.
inline Array transposed(Context& context, const Array& x, Index batch, Index rows, Index columns) {
  Array out = context.temporary(x.dtype, {batch, columns, rows});
  execute(context, kernel::Transpose{out, {x.buffer, x.dtype, {batch, rows, columns}}, {0, 2, 1}});
  return out;
}

}  // namespace QUERN_CPU_NAMESPACE::arrays
