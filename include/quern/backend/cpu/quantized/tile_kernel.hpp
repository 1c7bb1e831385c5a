// One tile of weights times a few rows of rounded inputs. Each output has a lane, so nothing is summed across lanes,
// and a row's bits do not depend on the rows beside it.
#pragma once

#include <cstring>

#include "quern/backend/cpu/quantized/rounded_inputs.hpp"

namespace QUERN_CPU_NAMESPACE::quantized {

inline constexpr Index tile_height = kernel::TiledMatmul::height;

/// The most rows that share a pass over a tile. Their integer sums fill half of the registers.
inline constexpr int most_tile_rows = lanes == tile_height ? 8 : 4;

/// A tile's codes lie in planes that are far apart, since a core reads four long streams about 50% faster than one.
inline constexpr Index tile_planes = kernel::TiledMatmul::planes;

struct WeightTile {
  const std::uint8_t* codes;      ///< in the first plane: a cache line for each word
  const float *scales, *offsets;  ///< [groups, tile_height]; the offsets are null if the scheme is symmetric
  Index plane_bytes, runs;
  int run_shift;  ///< turns a run into its group
};

/// Codes to fetch meanwhile: from this place in each plane, so many bytes for each line that is read.
struct CodesAhead {
  const std::uint8_t* next;
  Index pace;
};

/// Multiplies a tile by inputs [runs, Rows], into sums [Rows, tile_height]. `SharingRuns` have one step, and are
/// scaled together. `Starts` says that the codes have a zero to take off.
template <int Bits, int Rows, Index SharingRuns, bool Starts>
  requires CodeWidth<Bits>
[[gnu::noinline]] void multiply_tile(const WeightTile& tile, const RoundedRun* x, CodesAhead ahead, float* sums) {
  constexpr int parts = 8 / Bits;
  constexpr Index vectors = tile_height / lanes;
  constexpr Index count = Rows * vectors;  // Sum i is of row i / vectors and vector i % vectors.
  const auto [first_codes, scales, offsets, plane_bytes, runs, run_shift] = tile;

  Floats shifts[count] = {};
  for (Index group = 0; offsets != nullptr && group < runs >> run_shift; ++group) {
    const RoundedRun* rows = x + (group << run_shift) * Rows;
#pragma GCC unroll 16
    for (Index i = 0; i < count; ++i) {
      const Floats offset = Floats::load_aligned(offsets + group * tile_height + i % vectors * lanes);
      shifts[i] = xsimd::fma(Floats(rows[i / vectors].total), offset, shifts[i]);
    }
  }
#pragma GCC unroll 16
  for (Index i = 0; i < count; ++i) shifts[i].store_aligned(sums + i * lanes);

  const std::uint8_t* codes = first_codes;
  for (Index run = 0; run < runs; run += SharingRuns, x += SharingRuns * Rows) {
    TileDot<Bits> dots[count];
#pragma GCC unroll 16
    for (Index i = 0; i < count; ++i) dots[i] = {0};
#pragma GCC unroll 8
    for (Index word = 0; word < SharingRuns * Bits; ++word) {  // A run has as many words as a code has bits.
      const Index plane = word % tile_planes * plane_bytes;
      __builtin_prefetch(ahead.next + plane);
#pragma GCC unroll 2
      for (int part = 0; part < parts; ++part) {
        Ints unpacked[vectors];
#pragma GCC unroll 4
        for (Index i = 0; i < vectors; ++i)
          unpacked[i] = unpack_codes<Bits, TileDot<Bits>>(load_bytes(codes + plane + i * vector_bytes), part);
#pragma GCC unroll 16
        for (Index i = 0; i < count; ++i) {
          const RoundedRun& inputs = x[word / Bits * Rows + i / vectors];
          std::int32_t four = 0;
          std::memcpy(&four, inputs.levels + part * run_length / 2 + word % Bits * 4, sizeof four);
          dots[i].add(unpacked[i % vectors], four);
        }
      }
      if (word % tile_planes + 1 < tile_planes) continue;
      codes += line_bytes;
      ahead.next += ahead.pace;
    }
    Floats products[count];
#pragma GCC unroll 16
    for (Index i = 0; i < count; ++i) {
      const RoundedRun& inputs = x[i / vectors];
      products[i] = xsimd::to_float(Starts ? dots[i].total() + inputs.start : dots[i].total()) * inputs.step;
    }
    const float* own_scales = scales + (run >> run_shift) * tile_height;
#pragma GCC unroll 16
    for (Index i = 0; i < count; ++i) {
      const Floats scale = Floats::load_aligned(own_scales + i % vectors * lanes);
      xsimd::fma(products[i], scale, Floats::load_aligned(sums + i * lanes)).store_aligned(sums + i * lanes);
    }
  }
}

}  // namespace QUERN_CPU_NAMESPACE::quantized
