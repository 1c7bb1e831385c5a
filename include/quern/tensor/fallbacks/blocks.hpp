// The kernels for GGUF's blocks, composed of primitives.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern::detail {

/// Reads the numbers of many blocks at once, out of their bytes as i32 [blocks, bytes].
template <Backend B>
struct BlockFields {
  /// i32 [blocks, count].
  Tensor<B> plane(const BitPlane& bits, int count) const {
    std::vector<std::int32_t> places(count), shifts(count);
    for (int i = 0; i < count; ++i) {
      places[i] = bits.byte_of(i);
      shifts[i] = bits.shift_of(i);
    }
    Tensor<B> picked = op.take_along_axis(bytes, op.upload(places, {1, count}), 1, {.checked = false});
    return op.bit_and(op.shift_right_logical(std::move(picked), op.upload(shifts, {1, count})), bits.mask());
  }

  Tensor<B> integers(const PackedIntegers& list, int count) const {
    Tensor<B> values = plane(list.low, count);
    if (list.high.bits > 0)
      values = op.bit_or(std::move(values), op.shift_left(plane(list.high, count), list.low.bits));
    if (list.flip != 0) values = op.bit_xor(std::move(values), list.flip);
    return list.zero == 0 ? values : op.subtract(std::move(values), list.zero);
  }

  /// The block's f16 at a byte times each group's integer, as [blocks, groups, 1].
  Tensor<B> per_group(int at, const PackedIntegers& multipliers, int groups) const {
    const Tensor<B> bits = op.bit_or(op.slice(bytes, 1, at, 1), op.shift_left(op.slice(bytes, 1, at + 1, 1), 8));
    Tensor<B> values = op.cast(op.bitcast(op.cast(bits, DType::u16), DType::f16), dtype);
    if (multipliers.bits() > 0) values = values * op.cast(integers(multipliers, groups), dtype);
    return op.reshape(std::move(values), {bytes.shape()[0], groups, 1});
  }

  Op<B> op;
  Tensor<B> bytes;
  DType dtype;
};

/// Calls visit(first, rows) with the floats of the weights' rows, a chunk at a time.
template <Backend B, std::invocable<Index, const Tensor<B>&> Visit>
void for_each_expanded_chunk(const Op<B>& op, const kernel::BlockWeights& weights, DType dtype, const Visit& visit) {
  constexpr Index elements = Index{1} << 22;
  const Index outputs = weights.outputs(), chunk = std::max<Index>(elements / std::max<Index>(weights.inputs(), 1), 1);
  for (Index first = 0; first < outputs; first += chunk) {
    const Index count = std::min(chunk, outputs - first);
    const Tensor<B> all = tensor_of(op, weights.blocks), rows = op.empty({count, weights.inputs()}, dtype);
    const Tensor<B> blocks = count == outputs ? all : op.slice(all, 0, first, count);
    op.run(kernel::ExpandBlocks{op.input("blocks", rows), {op.input("blocks", blocks), weights.type}});
    visit(first, rows);
  }
}

}  // namespace quern::detail

namespace quern::kernel {

template <Backend B>
void fallback(const Op<B>& op, const ExpandBlocks& work) {
  if (work.out.size() == 0) return;
  const detail::BlockLayout& layout = work.weights.layout();
  const Index count = work.out.size() / layout.size;
  const Tensor<B> bytes = op.reshape(detail::tensor_of(op, work.weights.blocks), {count, layout.bytes});
  const detail::BlockFields<B> fields{op, op.cast(bytes, DType::i32), work.out.dtype};
  Tensor<B> levels = fields.integers(layout.codes, layout.size);
  if (layout.has_level_table()) {
    const std::vector<std::int32_t> table(detail::iq4_levels.begin(), detail::iq4_levels.end());
    levels = op.take_along_axis(op.upload(table, {1, std::ssize(table)}), levels, 1, {.checked = false});
  }
  Tensor<B> weights = op.multiply(op.reshape(op.cast(levels, work.out.dtype), {count, layout.groups(), layout.group}),
                                  fields.per_group(layout.scale_at, layout.group_scales, layout.groups()));
  if (layout.offset_sign != 0) {
    weights = op.add(std::move(weights),
                     fields.per_group(layout.offset_at, layout.group_offsets, layout.groups()) * layout.offset_sign);
  }
  detail::store(op, work.out, weights);
}

template <Backend B>
void fallback(const Op<B>& op, const BlockMatmul& work) {
  const Tensor<B> x = detail::widened(op, work.x);
  const Tensor<B> out = op.empty(work.out.shape, x.dtype());
  detail::for_each_expanded_chunk(op, work.weights, x.dtype(), [&](Index first, const Tensor<B>& rows) {
    op.update_slice(out, op.matmul(x, rows, {.transpose_b = true}), 1, first);
  });
  detail::store(op, work.out, out);
}

}  // namespace quern::kernel
