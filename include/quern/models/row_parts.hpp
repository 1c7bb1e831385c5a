// Parameters that a file stores in parts: each expert by itself, or a gate apart from its up projection.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "quern/models/architecture.hpp"

namespace quern::detail {

/// `rows` rows from `first`, of the whole parameter or, if there are several `groups`, of each of its matrices.
struct RowPart {
  Shape shape(Index columns) const {
    return columns == 0 ? Shape{rows} : groups > 1 ? Shape{groups, rows, columns} : Shape{rows, columns};
  }

  /// `whole` has all the parameter's rows, `all_rows` of them.
  std::vector<std::byte> cut_from(std::span<const std::byte> whole, Index all_rows) const {
    const Index row_bytes = std::ssize(whole) / all_rows;
    std::vector<std::byte> part(groups * rows * row_bytes);
    for (Index group = 0; group < groups; ++group)
      std::copy_n(&whole[start_of(group, all_rows) * row_bytes], rows * row_bytes, &part[group * rows * row_bytes]);
    return part;
  }

  void paste_into(std::vector<std::byte>& whole, Index all_rows, std::span<const std::byte> part) const {
    const Index row_bytes = std::ssize(part) / (groups * rows);
    whole.resize(all_rows * row_bytes);
    for (Index group = 0; group < groups; ++group)
      std::copy_n(&part[group * rows * row_bytes], rows * row_bytes, &whole[start_of(group, all_rows) * row_bytes]);
  }

  Index start_of(Index group, Index all_rows) const { return all_rows / groups * group + first; }

  std::string name;
  Index first, rows, groups = 1;
};

/// A parameter whole, or else as its gate and its up projection.
inline std::vector<RowPart> whole_or_halves(const TensorSpec& tensor, const std::string& gate_name,
                                            const std::string& name) {
  const Index rows = tensor.rows / tensor.groups;
  if (tensor.gguf_gate_name.empty()) return {{name, 0, rows, tensor.groups}};
  return {{gate_name, 0, rows / 2, tensor.groups}, {name, rows / 2, rows / 2, tensor.groups}};
}

}  // namespace quern::detail
