// A block kernel's grid, and the block of each array that each of its points gets.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <span>
#include <string_view>
#include <vector>

#include "quern/core/dtype.hpp"
#include "quern/core/shape.hpp"

namespace quern {

/// One point of a grid, and the call's scalar arguments.
class GridPoint {
 public:
  /// Points are numbered in row-major order. The scalars must outlive it.
  GridPoint(const Shape& grid, Index number, std::span<const std::int32_t> scalars)
      : grid_(grid), number_(number), scalars_(scalars) {}

  /// Its coordinate along an axis of the grid.
  Index operator[](int axis) const {
    const Index extent = grid_[axis];
    return number_ / grid_.product(axis < 0 ? axis + grid_.rank() + 1 : axis + 1, grid_.rank()) % extent;
  }
  const Shape& grid() const { return grid_; }

  Index scalar(Index which) const {
    detail::require(which >= 0 && which < std::ssize(scalars_), "a block kernel asks for scalar ", which,
                    ", but was given ", scalars_.size());
    return scalars_[which];
  }

  friend std::ostream& operator<<(std::ostream& stream, const GridPoint& point) {
    stream << '(';
    for (int axis = 0; axis < point.grid_.rank(); ++axis) stream << (axis > 0 ? ", " : "") << point[axis];
    return stream << ')';
  }

 private:
  Shape grid_;
  Index number_;
  std::span<const std::int32_t> scalars_;
};

/// A block's place along each axis of its array, counted in blocks.
using BlockIndex = std::vector<Index>;

/// How an array is cut into blocks. By default, every point gets the whole of it.
struct BlockSpec {
  std::optional<Shape> shape{};                                ///< It must divide the array's.
  std::function<BlockIndex(const GridPoint& at)> index_map{};  ///< the first block, if it is left out
};

/// An array that a block kernel makes. It starts as zeros.
struct BlockOutput {
  Shape shape{};
  DType dtype = DType::f32;
  BlockSpec block{};
};

/// Memory that lasts through the grid's sequential axes. It starts as zeros.
struct BlockScratch {
  Shape shape{};
  DType dtype = DType::f32;
};

namespace detail {

/// An array as blocks, which are numbered in row-major order.
struct BlockTiling {
  Shape whole, block, counts;
  DType dtype;
  std::vector<Index> visits{};  // the block of each point

  /// The index of a block's first element along an axis.
  Index start(Index number, int axis) const {
    return number / counts.product(axis + 1, counts.rank()) % counts[axis] * block[axis];
  }
};

/// Every point's blocks, checked before any of them runs. A group is the points that differ only along the sequential
/// axes: they run in order, and groups may run at once.
class BlockPlan {
 public:
  BlockPlan(std::string_view kernel, const Shape& grid, int sequential_axes, std::span<const std::int32_t> scalars);

  void add_input(const Shape& shape, DType dtype, const BlockSpec& spec);
  void add_output(const BlockOutput& output);

  GridPoint point(Index number) const { return {grid_, number, scalars_}; }
  Index groups() const { return group_size_ == 0 ? 0 : grid_.size() / group_size_; }
  Index group_size() const { return group_size_; }
  const std::vector<BlockTiling>& inputs() const { return inputs_; }
  const std::vector<BlockTiling>& outputs() const { return outputs_; }

 private:
  BlockTiling tile(std::string_view kind, std::size_t place, const Shape& shape, DType dtype,
                   const BlockSpec& spec) const;

  std::string_view kernel_;
  Shape grid_;
  Index group_size_ = 0;
  std::span<const std::int32_t> scalars_;
  std::vector<BlockTiling> inputs_, outputs_;
};

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/tensor/block_kernel/grid-inl.hpp"
#endif
