// How a folder names and lays out an architecture's tensors.
#pragma once

#include <string>

#include "quern/models/architecture.hpp"

namespace quern::detail {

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
