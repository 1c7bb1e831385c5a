// How a folder names and lays out an architecture's tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/models/row_parts.hpp"

namespace quern::detail {

/// How a folder holds a layer's experts.
enum class ExpertsLayout : std::uint8_t {
  apart,    ///< a tensor for each projection of each
  stacked,  ///< as transformers computes with them, and with no ".weight" in the name
  mlx,      ///< stacked, with the gates apart
};

inline ExpertsLayout usual_layout(const TensorSpec& tensor) {
  return tensor.stored_apart ? ExpertsLayout::apart : ExpertsLayout::stacked;
}

/// The layers that hold a matrix in a folder.
inline std::vector<RowPart> folder_parts(const TensorSpec& tensor, ExpertsLayout layout) {
  const std::string layer = tensor.layer(), parent = layer.substr(0, layer.rfind('.'));
  if (tensor.groups == 1 || layout == ExpertsLayout::stacked)
    return {{layer, 0, tensor.rows / tensor.groups, tensor.groups}};
  const std::vector<RowPart> stacks =
      whole_or_halves(tensor, ".gate_proj", tensor.gguf_gate_name.empty() ? layer.substr(parent.size()) : ".up_proj");
  std::vector<RowPart> parts;
  for (const RowPart& stack : stacks) {
    if (layout == ExpertsLayout::mlx)
      parts.push_back({tensor.mlx_parent + stack.name, stack.first, stack.rows, stack.groups});
    for (Index expert = 0; layout == ExpertsLayout::apart && expert < tensor.groups; ++expert)
      parts.push_back({message(parent, '.', expert, stack.name), stack.start_of(expert, tensor.rows), stack.rows});
  }
  return parts;
}

inline const char* suffix_of_floats(const TensorSpec& tensor, ExpertsLayout layout) {
  return tensor.groups > 1 && layout == ExpertsLayout::stacked ? "" : ".weight";
}

/// A folder may have another start to its names than the architecture's: none, if it was saved without a head; "model."
/// in MLX's; or that of a model which also sees images.
struct TensorSpelling {
  explicit TensorSpelling(const Architecture& model) : usual(std::string(model.base_name) + "."), prefix(usual) {}

  std::string name(const std::string& ours) const {
    return ours.starts_with(usual) ? prefix + ours.substr(usual.size()) : head_prefix + ours;
  }

  /// MLX stores every matrix as quern does.
  bool transposes(const TensorSpec& tensor) const { return tensor.stored_transposed && prefix != mlx_prefix; }

  static constexpr const char* mlx_prefix = "model.";
  std::string usual, prefix, head_prefix{};
};

}  // namespace quern::detail
