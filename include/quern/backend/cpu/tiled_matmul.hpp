// The products with tiled weights. Each thread streams a range of the tiles, once, past all the rows.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <optional>

#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/quantized/tile_kernel.hpp"

namespace QUERN_CPU_NAMESPACE {
namespace quantized {

/// How many of the rows that are left the next pass over a tile takes.
constexpr Index rows_of_pass(Index left) { return left >= most_tile_rows ? most_tile_rows : std::min<Index>(left, 4); }

/// The products of one TiledMatmul as a single list of tiles, in plain addresses that each worker gets a copy of.
template <int Bits>
  requires CodeWidth<Bits>
class TiledProducts {
 public:
  TiledProducts(const WeightView& format, const float* x, Index rows, Index inputs)
      : input_{nullptr, x, format, rows, 0, inputs} {}

  void add(const WeightView& weights, float* out, const float* addend, Index outputs) {
    targets_[count_++] = {
        weights.codes, weights.scales, weights.offsets, out,
        addend,        outputs,        tiles_,          weights.outputs * weights.row_bytes / tile_planes};
    tiles_ += weights.outputs / tile_height;
  }

  void run(Context& context) const {
    constexpr Index most_own_rows = 8;
    // Each worker rounds a few rows for itself while its first weights arrive, which is faster than waiting for
    // another.
    if (input_.rows <= most_own_rows) return multiply(context, {0, input_.rows}, nullptr);
    constexpr Index most_rows = 256;  // few enough to stay in the cache
    const ScratchOf<RoundedRun> x(context, std::min(input_.rows, most_rows) * runs());
    for (Index first = 0; first < input_.rows; first += most_rows) {
      const Range rows{first, std::min(first + most_rows, input_.rows)};
      share_out(context, ceil_div(rows.size(), most_tile_rows), most_tile_rows * input_.inputs * 4,
                [&](Range part, int) {
                  const Index skipped = part.first * most_tile_rows;
                  round({first + skipped, std::min(first + part.last * most_tile_rows, rows.last)},
                        x.data() + skipped * runs());
                });
      multiply(context, rows, x.data());
    }
  }

 private:
  static constexpr Index prefetch_distance = 512;  // in each plane

  struct Target {
    const std::uint8_t* codes;
    const std::byte *scales, *offsets;
    float* out;
    const float* addend;
    Index outputs, first_tile, plane_bytes;
  };

  Index runs() const { return input_.inputs / run_length; }
  bool runs_share_steps() const { return Bits == 4 && input_.weights.run_shift() > 0; }
  /// Of a tile in one plane.
  Index strip_bytes() const { return tile_height * input_.weights.row_bytes / tile_planes; }
  Index table_floats() const { return tile_height * input_.weights.groups; }
  Index table_bytes() const { return bytes_of(input_.weights.scale_dtype, table_floats()); }

  const Target& target_of(Index tile) const {
    const Target* target = &targets_[count_ - 1];
    while (tile < target->first_tile) --target;
    return *target;
  }

  void round(Range rows, RoundedRun* x) const {
    for (Index row = rows.first; row < rows.last;) {
      const Index count = rows_of_pass(rows.last - row);
      (runs_share_steps() ? round_rows<Bits, TileDot<Bits>, 8 / Bits>
                          : round_rows<Bits, TileDot<Bits>>)(input_, row, count, x + (row - rows.first) * runs());
      row += count;
    }
  }

  /// Without `rounded`, each worker rounds the rows.
  void multiply(Context& context, Range rows, const RoundedRun* rounded) const {
    const Index own_runs = rounded == nullptr ? rows.size() * runs() : 0;
    const WarmScratch scratch(context, 2 * table_floats() + own_runs * Index{sizeof(RoundedRun)} / 4);
    share_stream(context, tiles_, tile_planes * strip_bytes() * ceil_div(rows.size(), 2),
                 [self = *this, space = scratch.floats(), rows, rounded](StreamShare& share, int worker) {
                   self.prefetch_start(share.first());
                   auto* own = reinterpret_cast<RoundedRun*>(space[worker] + 2 * self.table_floats());
                   if (rounded == nullptr) self.round(rows, own);
                   for (Range tiles{}; share.take(tiles);) {
                     for (Index tile = tiles.first; tile < tiles.last; ++tile)
                       self.multiply_by_tile(tile, rows, rounded == nullptr ? own : rounded, space[worker]);
                   }
                 });
  }

  void prefetch_start(Index tile) const {
    if (tile >= tiles_) return;
    const Target& target = target_of(tile);
    tile -= target.first_tile;
    for (const std::byte* table : {target.scales, target.offsets}) {
      if (table != nullptr) prefetch_bytes(table + tile * table_bytes(), table_bytes());
    }
    for (Index plane = 0; plane < tile_planes; ++plane)
      prefetch_bytes(target.codes + plane * target.plane_bytes + tile * strip_bytes(), prefetch_distance);
  }

  const float* widened(const std::byte* table, Index tile, float* wide) const {
    if (table == nullptr) return nullptr;
    const Index count = table_floats();
    with_stored_float(input_.weights.scale_dtype, [=]<StoredFloat T>(T) {
      const T* stored = reinterpret_cast<const T*>(table) + tile * count;
      for (Index at = 0; at < count; at += tile_height) {
        __builtin_prefetch(stored + count + at);
#pragma GCC unroll 4
        for (Index i = at; i < at + tile_height; i += lanes) load_widened(stored + i).store_aligned(wide + i);
      }
    });
    return wide;
  }

  void multiply_by_tile(Index number, Range rows, const RoundedRun* x, float* tables) const {
    const Target& target = target_of(number);
    const Index own = number - target.first_tile, output = own * tile_height;
    const WeightTile tile{target.codes + own * strip_bytes(),
                          widened(target.scales, own, tables),
                          widened(target.offsets, own, tables + table_floats()),
                          target.plane_bytes,
                          runs(),
                          input_.weights.run_shift()};
    // One pass fetches just ahead of itself. Several share out the fetching of the next tile.
    const Index passes = ceil_div(rows.size(), most_tile_rows);
    CodesAhead ahead{tile.codes + (passes == 1 ? prefetch_distance : strip_bytes()), ceil_div(line_bytes, passes)};
    for (Index row = rows.first; row < rows.last;) {
      const Index count = rows_of_pass(rows.last - row);
      alignas(Floats) float sums[most_tile_rows * tile_height];
      kernel_for(count)(tile, x, ahead, sums);
      ahead.next += strip_bytes() / line_bytes * ahead.pace;
      x += count * tile.runs;
      for (Index i = 0; i < count; ++i, ++row) {
        const float* own_sums = sums + i * tile_height;
        const Index place = row * target.outputs + output;
        for_each_vector(std::min(tile_height, target.outputs - output), [&](auto vector) {
          const Floats sum = Floats::load_aligned(own_sums + vector.at);
          vector.store(target.out + place, target.addend == nullptr ? sum : sum + vector.load(target.addend + place));
        });
      }
    }
  }

  template <Index SharingRuns, bool Starts>
  static auto kernel_for(Index rows) {
    static constexpr std::array kernels{
        multiply_tile<Bits, 1, SharingRuns, Starts>, multiply_tile<Bits, 2, SharingRuns, Starts>,
        multiply_tile<Bits, 3, SharingRuns, Starts>, multiply_tile<Bits, 4, SharingRuns, Starts>,
        multiply_tile<Bits, most_tile_rows, SharingRuns, Starts>};
    return kernels[std::min<Index>(rows, std::ssize(kernels)) - 1];
  }

  auto kernel_for(Index rows) const {
    const bool starts = input_.weights.zero_code != TileDot<Bits>::code_bias;
    if (runs_share_steps()) return starts ? kernel_for<8 / Bits, true>(rows) : kernel_for<8 / Bits, false>(rows);
    return starts ? kernel_for<1, true>(rows) : kernel_for<1, false>(rows);
  }

  QuantizedProduct input_;
  std::array<Target, kernel::TiledMatmul::most_products> targets_{};
  Index count_ = 0, tiles_ = 0;
};

template <int Bits>
  requires CodeWidth<Bits>
void multiply_tiled(Context& context, const kernel::TiledMatmul& work) {
  const WideInput x(context, work.x);
  std::array<std::optional<WideOutput>, kernel::TiledMatmul::most_products> outs;
  std::array<std::optional<WideInput>, kernel::TiledMatmul::most_products> addends;
  TiledProducts<Bits> products(WeightView(work.products.front().tiles), x.data(), work.x.shape[0], work.x.shape[1]);
  for (std::size_t i = 0; const auto& [out, addend, tiles] : work.products) {
    products.add(WeightView(tiles), outs[i].emplace(context, out).data(), addends[i].emplace(context, addend).data(),
                 out.shape[1]);
    ++i;
  }
  products.run(context);
  for (const std::optional<WideOutput>& out : outs) {
    if (out) out->finish();
  }
}

}  // namespace quantized

/// A template only so that a program that never runs it does not compile it.
template <std::same_as<kernel::TiledMatmul> Work>
void execute(Context& context, const Work& work) {
  if (work.products.empty() || work.x.shape[0] == 0) return;
  (work.products.front().tiles.bits == 8 ? quantized::multiply_tiled<8> : quantized::multiply_tiled<4>)(context, work);
}

}  // namespace QUERN_CPU_NAMESPACE
