// A grouped product as one plain product for each group, for backends that can read the sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "quern/backend/host/memory_pool.hpp"
#include "quern/tensor/kernels/grouped.hpp"
#include "quern/tensor/kernels/primitives.hpp"

namespace quern::detail {

/// Rows of a matrix, in its own memory, which must outlive them.
inline Array host_rows(const Array& matrix, Index first, Index count) {
  if (!matrix) return {};
  return {std::make_shared<HostBuffer>(host_data(matrix) + bytes_of(matrix.dtype, first * matrix.shape[1])),
          matrix.dtype, matrix.shape.with(0, count)};
}

struct RowGroup {
  Index number, groups, first, count;

  Array rows(const Array& x) const { return host_rows(x, first, count); }
  Array matrix(const Array& stacked) const {
    return stacked ? host_rows(stacked, stacked.shape[0] / groups * number, stacked.shape[0] / groups) : Array();
  }
  kernel::QuantizedWeights matrix(const kernel::QuantizedWeights& stacked) const {
    return {matrix(stacked.codes), matrix(stacked.scales), matrix(stacked.offsets), stacked.bits, stacked.group};
  }
  kernel::BlockWeights matrix(const kernel::BlockWeights& stacked) const {
    return {matrix(stacked.blocks), stacked.type};
  }

  kernel::Matmul product(const kernel::GroupedMatmul& work) const {
    return {rows(work.out), rows(work.x), matrix(work.weights), rows(work.addend), false, !work.backward};
  }
  kernel::Matmul product(const kernel::GroupedWeightGradient& work) const {
    return {matrix(work.out), rows(work.gradient), rows(work.x), matrix(work.addend), true};
  }
};

inline std::vector<RowGroup> row_groups(const Array& sizes, Index rows) {
  std::vector<RowGroup> groups;
  groups.reserve(sizes.size());
  for (Index number = 0, first = 0; number < sizes.size(); ++number) {
    const Index count = std::clamp<Index>(host_data<std::int32_t>(sizes)[number], 0, rows - first);
    groups.push_back({number, sizes.size(), first, count});
    first += count;
  }
  return groups;
}

/// Gives the rows past all the groups their addend, or zeros.
inline void fill_ungrouped_rows(const std::vector<RowGroup>& groups, const Array& out, const Array& addend) {
  const Index first = groups.back().first + groups.back().count;
  const Array rest = host_rows(out, first, out.shape[0] - first);
  if (!addend) std::fill_n(host_data(rest), rest.bytes(), std::byte{0});
  if (addend && addend.buffer != out.buffer)
    std::copy_n(host_data(host_rows(addend, first, 0)), rest.bytes(), host_data(rest));
}

}  // namespace quern::detail
