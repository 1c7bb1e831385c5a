// The definitions for grid.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/tensor/block_kernel/grid.hpp"

namespace quern::detail {

QUERN_INLINE BlockPlan::BlockPlan(std::string_view kernel, const Shape& grid, int sequential_axes,
                                  std::span<const std::int32_t> scalars)
    : kernel_(kernel), grid_(grid), scalars_(scalars) {
  require(sequential_axes >= 0 && sequential_axes <= grid.rank(), kernel, ": the grid ", grid, " cannot have ",
          sequential_axes, " sequential axes");
  group_size_ = grid.product(grid.rank() - sequential_axes, grid.rank());
}

QUERN_INLINE void BlockPlan::add_input(const Shape& shape, DType dtype, const BlockSpec& spec) {
  inputs_.push_back(tile("input", inputs_.size(), shape, dtype, spec));
}

QUERN_INLINE void BlockPlan::add_output(const BlockOutput& output) {
  const std::size_t place = outputs_.size();
  const BlockTiling& tiling = outputs_.emplace_back(tile("output", place, output.shape, output.dtype, output.block));
  std::vector<Index> first_writers(tiling.counts.size(), -1);
  for (Index number = 0; number < grid_.size(); ++number) {
    Index& first = first_writers[tiling.visits[number]];
    if (first < 0) first = number;
    require(first / group_size_ == number / group_size_, kernel_, ": the points ", point(first), " and ", point(number),
            " would race on one block of output ", place,
            "; put the axes along which they differ last in the grid, and count them in sequential_axes");
  }
}

QUERN_INLINE BlockTiling BlockPlan::tile(std::string_view kind, std::size_t place, const Shape& shape, DType dtype,
                                         const BlockSpec& spec) const {
  BlockTiling tiling{shape, spec.shape.value_or(shape), shape, dtype};
  require(tiling.block.rank() == shape.rank(), kernel_, ": blocks of ", tiling.block, " do not have the rank of ", kind,
          ' ', place, ", which is ", shape);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const Index extent = tiling.block[axis];
    const bool is_whole = extent == shape[axis];
    require(is_whole || (extent > 0 && shape[axis] % extent == 0), kernel_, ": blocks of ", tiling.block,
            " would overrun axis ", axis, " of ", kind, ' ', place, ", which is ", shape,
            "; pad it to a whole number of blocks");
    tiling.counts = tiling.counts.with(axis, is_whole ? 1 : shape[axis] / extent);
  }
  tiling.visits.resize(grid_.size());
  for (Index number = 0; number < grid_.size(); ++number) {
    const BlockIndex index = spec.index_map ? spec.index_map(point(number)) : BlockIndex(shape.rank());
    require(std::ssize(index) == shape.rank(), kernel_, ": the index map of ", kind, ' ', place, " gives ",
            index.size(), " indices for ", shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      require(index[axis] >= 0 && index[axis] < tiling.counts[axis], kernel_, ": the point ", point(number),
              " would overrun ", kind, ' ', place, ": it asks for block ", index[axis], " along axis ", axis, " of ",
              shape, ", which has ", tiling.counts[axis]);
      tiling.visits[number] = tiling.visits[number] * tiling.counts[axis] + index[axis];
    }
  }
  return tiling;
}

}  // namespace quern::detail
