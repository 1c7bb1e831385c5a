// A kernel that is written once, in ordinary ops on blocks, and runs on any backend. See docs/block-kernels.md.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "quern/tensor/block_kernel/grid.hpp"
#include "quern/tensor/block_kernel/ref.hpp"

namespace quern {

/// What a kernel's body gets at one point of the grid. It must use no other Op and no other tensors.
template <Backend B>
struct Blocks {
  Op<B> op;
  GridPoint at;
  std::vector<Ref<B>> inputs{}, outputs{}, scratch{};

  /// A scalar argument as an i32 tensor. Unlike `at.scalar`, it leaves a traced program the same when its value
  /// changes.
  Tensor<B> scalar(Index which) const { return op.upload({static_cast<std::int32_t>(at.scalar(which))}, {}); }
};

/// What a kernel's gradient rule gets: the whole arrays of the call, and the gradient of each float output.
template <Backend B>
struct BlockBackward {
  Op<B> op;
  std::vector<Tensor<B>> inputs, outputs, gradients;
  std::vector<std::int32_t> scalars;
};

/// What Op::block_call runs.
template <Backend B>
struct BlockKernel {
  std::string_view name = "block_call";  ///< for errors; it must outlive the tape
  Shape grid{};
  /// So many of the grid's last axes run in order, and may share scratch and blocks of an output.
  int sequential_axes = 0;
  std::vector<BlockSpec> inputs{};  ///< one for each, or none if all are whole
  std::vector<BlockOutput> outputs{};
  std::vector<BlockScratch> scratch{};
  /// Called at each point, perhaps on several threads at once.
  std::function<void(const Blocks<B>& blocks)> body{};
  /// Gives each input's gradient, which is undefined if it has none. Kernels that it calls on the same grid draw the
  /// same random numbers.
  std::function<std::vector<Tensor<B>>(const BlockBackward<B>& back)> gradient{};
};

}  // namespace quern
