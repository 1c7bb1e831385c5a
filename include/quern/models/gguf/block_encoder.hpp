// Rounding floats into GGUF's blocks. It runs on the host, for any layout whose levels are evenly spaced.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "quern/core/index.hpp"
#include "quern/io/gguf_blocks.hpp"

namespace quern::detail {

/// A weight is scale * level + offset.
struct BlockGrid {
  float scale = 0, offset = 0;
};

/// One group of weights, with how much an error counts in each.
class WeightGroup {
 public:
  WeightGroup(const BlockLayout& layout, const float* weights, const float* importance)
      : layout_(layout), weights_(weights), importance_(importance) {}

  /// Tries grids that clip the extremes a little, or leave room beyond them, and fits each by least squares.
  BlockGrid best_grid() const {
    const auto [least, most] = std::ranges::minmax(std::span(weights_, layout_.group));
    const auto top = static_cast<float>(layout_.codes.highest()), bottom = static_cast<float>(layout_.codes.lowest());
    if (layout_.codes.bits() == 8) return {std::max(-least, most) / top + 0x1p-25F};  // A subnormal f16 must not clip.
    const float floor = layout_.offset_sign < 0 ? std::min(least, 0.0F) : least;
    // There is one more level below zero than above, so the scale's sign gives it to the extreme weight.
    const auto spanning = [&, extreme = -least > most ? least : most, range = most - floor](float more_levels) {
      return layout_.offset_sign != 0 ? BlockGrid{range / (top + more_levels), floor}
                                      : BlockGrid{extreme / (bottom - more_levels)};
    };
    BlockGrid best = spanning(0);
    float least_error = error_on(best);
    for (int trial = -5; trial <= 5; ++trial) {
      const Sums sums = sums_on(spanning(0.2F * static_cast<float>(trial)));
      const BlockGrid fitted = fitted_to(sums);
      if (!(fitted.scale * best.scale > 0 && sums.error_of(fitted) < least_error))
        continue;  // A constant group has no fit.
      least_error = sums.error_of(fitted);
      best = fitted;
    }
    return best;
  }

  /// The squared error, less a part that no grid changes.
  float error_on(BlockGrid grid) const { return sums_on(grid).error_of(grid); }

  void write_codes(BlockGrid grid, int first, std::uint8_t* block) const {
    for (int at = 0; at < layout_.group; at += 4) {
      const Four levels = levels_on(grid, load(weights_ + at));
      for (int i = 0; i < 4; ++i) layout_.codes.write(block, first + at + i, static_cast<int>(levels[i]));
    }
  }

 private:
  using Four [[gnu::vector_size(16)]] = float;
  using FourInts [[gnu::vector_size(16)]] = std::int32_t;

  /// Each term is multiplied by its importance.
  struct Sums {
    float ones, levels, squared_levels, weights, products;

    float error_of(BlockGrid grid) const {
      const auto [scale, offset] = grid;
      return scale * (scale * squared_levels + 2 * (offset * levels - products)) +
             offset * (offset * ones - 2 * weights);
    }
  };

  static Four load(const float* values) {
    Four four;
    std::memcpy(&four, values, sizeof four);
    return four;
  }

  Four levels_on(BlockGrid grid, Four weights) const {
    const auto zero = static_cast<float>(layout_.codes.zero), top = zero + static_cast<float>(layout_.codes.highest());
    const float inverse = std::abs(grid.scale) > 0x1p-100F ? 1 / grid.scale : 0;
    Four codes = (weights - grid.offset) * inverse + (zero + 0.5F);
    codes = codes > 0 ? codes : Four{};
    codes = codes < top ? codes : Four{} + top;
    return __builtin_convertvector(__builtin_convertvector(codes, FourInts), Four) - zero;
  }

  Sums sums_on(BlockGrid grid) const {
    Four ones{}, levels{}, squared_levels{}, weights{}, products{};
    for (int at = 0; at < layout_.group; at += 4) {
      const Four weight = load(weights_ + at), counts = load(importance_ + at), level = levels_on(grid, weight);
      ones += counts;
      levels += counts * level;
      squared_levels += counts * level * level;
      weights += counts * weight;
      products += counts * level * weight;
    }
    const auto total = [](Four four) { return (four[0] + four[1]) + (four[2] + four[3]); };
    return {total(ones), total(levels), total(squared_levels), total(weights), total(products)};
  }

  BlockGrid fitted_to(const Sums& sums) const {
    const BlockGrid through_zero{sums.products / sums.squared_levels};
    if (layout_.offset_sign == 0) return through_zero;
    const float mean_level = sums.levels / sums.ones;
    const float scale = (sums.products - mean_level * sums.weights) / (sums.squared_levels - mean_level * sums.levels);
    const float offset = sums.weights / sums.ones - scale * mean_level;
    return layout_.offset_sign < 0 && offset > 0 ? through_zero : BlockGrid{scale, offset};
  }

  const BlockLayout& layout_;
  const float *weights_, *importance_;
};

/// Fills a block whose bytes are zero. Returns false if a scale is too large for f16.
inline bool encode_block(const BlockLayout& layout, const float* weights, const float* importance,
                         std::uint8_t* block) {
  const auto group_at = [&](Index i) {
    return WeightGroup(layout, weights + i * layout.group, importance + i * layout.group);
  };
  std::array<BlockGrid, 16> grids{};
  BlockGrid extreme;
  for (int i = 0; i < layout.groups(); ++i) {
    grids[i] = group_at(i).best_grid();
    if (std::abs(grids[i].scale) > std::abs(extreme.scale)) extreme.scale = grids[i].scale;
    if (std::abs(grids[i].offset) > std::abs(extreme.offset)) extreme.offset = grids[i].offset;
  }
  // The extreme group takes the integer of the largest magnitude.
  const auto store_unit = [&](int at, float value, const PackedIntegers& integers) {
    const int largest = integers.bits() == 0 ? 1 : integers.zero > 0 ? integers.lowest() : integers.highest();
    const Float16 unit(value / static_cast<float>(largest));
    std::memcpy(block + at, &unit.bits, sizeof unit.bits);
    return static_cast<float>(unit);
  };
  const auto sign = static_cast<float>(layout.offset_sign);
  const BlockGrid unit{
      store_unit(layout.scale_at, extreme.scale, layout.group_scales),
      sign == 0 ? 0 : sign * store_unit(layout.offset_at, sign * extreme.offset, layout.group_offsets)};
  if (!std::isfinite(unit.scale + unit.offset)) return false;
  if (layout.groups() == 1) {
    group_at(0).write_codes(unit, 0, block);
    return true;
  }

  const auto nearest = [](float value, float step, const PackedIntegers& integers, int more) {
    if (step == 0) return 0;
    const float rounded = std::round(value / step) + static_cast<float>(more);
    return static_cast<int>(
        std::clamp(rounded, static_cast<float>(integers.lowest()), static_cast<float>(integers.highest())));
  };
  for (int i = 0; i < layout.groups(); ++i) {
    // The nearest integers are not always the best, once the codes are chosen again.
    int best_scale = 0, best_offset = 0;
    float least_error = std::numeric_limits<float>::infinity();
    const auto grid_of = [&](int scale, int offset) {
      return BlockGrid{unit.scale * static_cast<float>(scale), unit.offset * static_cast<float>(offset)};
    };
    for (int trial = 0; trial < (sign == 0 ? 3 : 9); ++trial) {
      const int scale = nearest(grids[i].scale, unit.scale, layout.group_scales, trial % 3 - 1);
      const int offset = nearest(grids[i].offset, unit.offset, layout.group_offsets, trial / 3 - 1);
      const float error = group_at(i).error_on(grid_of(scale, offset));
      if (!(error < least_error)) continue;
      least_error = error;
      best_scale = scale;
      best_offset = offset;
    }
    layout.group_scales.write(block, i, best_scale);
    if (sign != 0) layout.group_offsets.write(block, i, best_offset);
    group_at(i).write_codes(grid_of(best_scale, best_offset), i * layout.group, block);
  }
  return true;
}

}  // namespace quern::detail
