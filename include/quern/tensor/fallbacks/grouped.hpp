// The grouped products, composed of primitives. The sizes cannot be read back, so each group is padded to whole tiles
// of rows. There are at most twice as many tiles as groups, which makes one batched product of a fixed shape.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>

#include "quern/tensor/fallbacks/blocks.hpp"
#include "quern/tensor/fallbacks/quantized.hpp"
#include "quern/tensor/ops/operators.hpp"

namespace quern {
namespace detail {

/// Some tiles: the group [tiles, 1] of each, and its rows [tiles * height, 1]. Padding has a row past the last.
template <Backend B>
struct GroupTiles {
  Index count() const { return groups.size(); }

  /// The tiles' rows of x, as [tiles, height, width], with zeros for padding.
  Tensor<B> rows_of(const Tensor<B>& x) const {
    const Op<B> op(x.backend());
    const Tensor<B> picked = op.select(rows < x.shape()[0], op.take_along_axis(x, rows, 0), 0);
    return op.reshape(picked, {count(), rows.size() / count(), x.shape()[1]});
  }

  /// Each tile's part of an array that has equally many rows for each of the groups, stacked again.
  Array share_of(const Array& stacked, Index all_groups) const {
    if (!stacked) return {};
    const Op<B> op(groups.backend());
    const Tensor<B> by_group = op.reshape(tensor_of(op, stacked), {all_groups, stacked.size() / all_groups});
    const Tensor<B> picked = op.take_along_axis(by_group, groups, 0, {.checked = false});
    return op.input("fallback", op.reshape(picked, stacked.shape.with(0, stacked.shape[0] / all_groups * count())));
  }

  Tensor<B> groups, rows;
};

/// Visits the tiles a few at a time, so that their matrices, of `matrix_size` elements each, stay small.
template <Backend B, std::invocable<const GroupTiles<B>&> Visit>
void for_each_group_tiles(const Op<B>& op, const Array& sizes, Index rows, Index matrix_size, const Visit& visit) {
  if (rows == 0 || matrix_size == 0) return;
  const Index groups = sizes.size();
  const int shift = std::bit_width(static_cast<std::uint64_t>(ceil_div(rows, groups) - 1));
  const Index height = Index{1} << shift, tiles = std::min(rows, (rows + groups * (height - 1)) / height);
  const Tensor<B> row_ends = op.minimum(op.cumsum(op.minimum(op.maximum(tensor_of(op, sizes), 0), rows), 0), rows);
  const Tensor<B> row_starts = delayed(op, row_ends, 0, 1);
  const Tensor<B> tile_ends = op.cumsum(op.shift_right_logical(row_ends - row_starts + (height - 1), shift), 0);
  const Tensor<B> tile_starts = delayed(op, tile_ends, 0, 1);

  const Index at_once = std::max<Index>((Index{1} << 26) / matrix_size, 1);
  for (Index first = 0; first < tiles; first += at_once) {
    const Index count = std::min(at_once, tiles - first);
    const Tensor<B> tile = op.iota({count, 1}, 0) + first;
    const Tensor<B> group = op.minimum(op.sum(op.cast(tile >= tile_ends, DType::i32), along_rows), groups - 1);
    const auto of_group = [&](const Tensor<B>& list) {
      return op.take_along_axis(op.reshape(list, {groups, 1}), group, 0, {.checked = false});
    };
    const Tensor<B> row = of_group(row_starts) + (tile - of_group(tile_starts)) * height + op.iota({1, height}, 1);
    visit(GroupTiles<B>{group, op.reshape(op.select(row < of_group(row_ends), row, rows), {count * height, 1})});
  }
}

/// `matrices_of(tiles)` gives their stacked matrices, in x's type.
template <Backend B, std::invocable<const GroupTiles<B>&> Matrices>
void multiply_group_tiles(const Op<B>& op, const kernel::GroupedMatmul& work, const Matrices& matrices_of) {
  const DType wide = accumulator_of(work.x.dtype);
  const Index depth = work.x.shape[1], width = work.out.shape[1];
  Tensor<B> total = work.addend ? widened(op, work.addend) : op.zeros(work.out.shape, wide);
  for_each_group_tiles(op, work.sizes, work.x.shape[0], depth * width, [&](const GroupTiles<B>& tiles) {
    const Shape batch = work.backward ? Shape{tiles.count(), depth, width} : Shape{tiles.count(), width, depth};
    const Tensor<B> products = op.matmul(tiles.rows_of(tensor_of(op, work.x)), op.reshape(matrices_of(tiles), batch),
                                         {.transpose_b = !work.backward, .dtype = wide});
    total = op.scatter_add(std::move(total), tiles.rows, op.reshape(products, {tiles.rows.size(), width}), 0);
  });
  store(op, work.out, total);
}

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const GroupedMatmul& work) {
  detail::multiply_group_tiles(op, work, [&](const detail::GroupTiles<B>& tiles) {
    return detail::tensor_of(op, tiles.share_of(work.weights, work.sizes.size()));
  });
}

template <Backend B>
void fallback(const Op<B>& op, const GroupedQuantizedMatmul& work) {
  const DType wide = accumulator_of(work.x.dtype);
  const GroupedMatmul product{work.out,     op.input(work.name, detail::widened(op, work.x)), {}, work.sizes, {},
                              work.backward};
  detail::multiply_group_tiles(op, product, [&](const detail::GroupTiles<B>& tiles) {
    const auto share = [&](const Array& array) { return tiles.share_of(array, work.sizes.size()); };
    if (!work.codes.codes)
      return op.dequantize_blocks({detail::tensor_of(op, share(work.blocks.blocks)), work.blocks.type}, wide);
    const auto& [codes, scales, offsets, bits, group] = work.codes;
    const QuantizedWeights picked{share(codes), share(scales), share(offsets), bits, group};
    return detail::expand_weights(op, picked, 0, picked.outputs(), wide);
  });
}

template <Backend B>
void fallback(const Op<B>& op, const GroupedWeightGradient& work) {
  const DType wide = accumulator_of(work.x.dtype);
  const Shape by_group{work.sizes.size(), work.out.size() / work.sizes.size()};
  Tensor<B> total = work.addend ? op.reshape(detail::widened(op, work.addend), by_group) : op.zeros(by_group, wide);
  detail::for_each_group_tiles(op, work.sizes, work.x.shape[0], by_group[1], [&](const detail::GroupTiles<B>& tiles) {
    const Tensor<B> products =
        op.matmul(tiles.rows_of(detail::tensor_of(op, work.gradient)), tiles.rows_of(detail::tensor_of(op, work.x)),
                  {.transpose_a = true, .dtype = wide});
    total = op.scatter_add(std::move(total), tiles.groups, op.reshape(products, by_group.with(0, tiles.count())), 0);
  });
  detail::store(op, work.out, total);
}

}  // namespace kernel
}  // namespace quern
