// Running a block kernel: the loop over a group of points, and blocks made by ordinary ops for any backend.
#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "quern/tensor/block_kernel/kernel.hpp"

namespace quern::detail {

/// Where a kernel's blocks come from and go to. An input's block is a tensor of its own. An output's block is undefined
/// until it has been stored.
template <class S, class B>
concept BlockStore = requires(S& store, const Op<B>& op, std::size_t place, Index block, const Tensor<B>& value) {
  { store.input(op, place, block) } -> std::same_as<Tensor<B>>;
  { store.output(op, place, block) } -> std::same_as<Tensor<B>>;
  store.store(op, place, block, value);
};

/// One call of a kernel, once it has been checked.
template <Backend B>
struct BlockCall {
  const BlockKernel<B>& kernel;
  const BlockPlan& plan;
  const std::vector<Tensor<B>>& inputs;
  RandomState random;  // Each point forks its own stream, so the threads cannot affect its numbers.

  Tensor<B> read_only(const Op<B>& op, Tensor<B> block) const {
    op.input(kernel.name, block).buffer->access = Buffer::Access::borrowed_read_only;
    return block;
  }

  /// A block is fetched or stored only where the next point has another.
  template <BlockStore<B> Store>
  void run_group(const Op<B>& op, Store& store, Index group) const {
    const Index first = group * plan.group_size(), last = first + plan.group_size() - 1;
    const Replaced recording(op.backend().tape_state().recording, true);
    Blocks<B> blocks{op, plan.point(first)};
    std::vector<std::shared_ptr<BlockCell<B>>> cells;
    const auto add_cell = [&](std::vector<Ref<B>>& refs, const Shape& shape, DType dtype, bool is_writable) {
      refs.emplace_back(
          cells.emplace_back(std::make_shared<BlockCell<B>>(BlockCell<B>{op, kernel.name, shape, dtype, is_writable})));
    };
    for (const BlockTiling& tiling : plan.inputs()) add_cell(blocks.inputs, tiling.block, tiling.dtype, false);
    for (const BlockTiling& tiling : plan.outputs()) add_cell(blocks.outputs, tiling.block, tiling.dtype, true);
    for (const BlockScratch& spec : kernel.scratch) add_cell(blocks.scratch, spec.shape, spec.dtype, true);
    const std::span output_cells = std::span(cells).subspan(inputs.size());

    for (Index number = first; number <= last; ++number) {
      const auto is_new = [&](const BlockTiling& tiling) {
        return number == first || tiling.visits[number] != tiling.visits[number - 1];
      };
      for (std::size_t i = 0; const BlockTiling& tiling : plan.inputs()) {
        if (is_new(tiling)) cells[i]->value = read_only(op, store.input(op, i, tiling.visits[number]));
        ++i;
      }
      for (std::size_t i = 0; const BlockTiling& tiling : plan.outputs()) {
        if (is_new(tiling)) output_cells[i]->value = store.output(op, i, tiling.visits[number]);
        ++i;
      }
      if constexpr (requires { store.foresee(op, number); }) store.foresee(op, number + 1);
      blocks.at = plan.point(number);
      const Replaced stream(op.backend().random_state(),
                            RandomState{random.stream.fork(number), 0, random.is_training});
      kernel.body(blocks);
      for (std::size_t i = 0; const BlockTiling& tiling : plan.outputs()) {
        if (number == last || tiling.visits[number + 1] != tiling.visits[number])
          store.store(op, i, tiling.visits[number], output_cells[i]->contents());
        ++i;
      }
    }
  }
};

/// Blocks as slices of the inputs, and outputs as their blocks joined. On a tracing backend that is all one program.
template <Backend B>
class SlicedBlocks {
 public:
  SlicedBlocks(const Op<B>& op, const BlockCall<B>& call) : call_(call), inputs_(call.inputs) {
    for (std::size_t place = 0; Tensor<B>& x : inputs_) {
      // A body must not be handed the caller's own tensor.
      if (call.plan.inputs()[place++].counts.size() == 1) x = op.cast(x, x.dtype());
    }
    for (const BlockTiling& tiling : call.plan.outputs()) stored_.emplace_back(tiling.counts.size());
  }

  Tensor<B> input(const Op<B>& op, std::size_t place, Index block) const {
    const BlockTiling& tiling = call_.plan.inputs()[place];
    Tensor<B> part = inputs_[place];
    for (int axis = 0; axis < part.rank(); ++axis) {
      if (tiling.counts[axis] > 1) part = op.slice(part, axis, tiling.start(block, axis), tiling.block[axis]);
    }
    return part;
  }

  Tensor<B> output(const Op<B>& /*op*/, std::size_t place, Index block) {
    return std::exchange(stored_[place][block], {});
  }

  void store(const Op<B>& /*op*/, std::size_t place, Index block, const Tensor<B>& value) {
    stored_[place][block] = value;
  }

  Tensor<B> joined(const Op<B>& op, std::size_t place) {
    const BlockTiling& tiling = call_.plan.outputs()[place];
    std::vector<Tensor<B>> parts = std::move(stored_[place]);
    if (parts.empty()) return op.zeros(tiling.whole, tiling.dtype);
    for (Tensor<B>& part : parts) {
      if (!part) part = op.zeros(tiling.block, tiling.dtype);
    }
    if (parts.size() == 1) return op.cast(parts[0], tiling.dtype);  // It may be a read-only input.
    for (int axis = tiling.whole.rank() - 1; axis >= 0; --axis) {
      const Index count = tiling.counts[axis];
      if (count == 1) continue;
      std::vector<Tensor<B>> rows;
      for (auto row = parts.begin(); row != parts.end(); row += count)
        rows.push_back(op.concat({row, row + count}, axis));
      parts = std::move(rows);
    }
    return parts[0];
  }

 private:
  const BlockCall<B>& call_;
  std::vector<Tensor<B>> inputs_;
  std::vector<std::vector<Tensor<B>>> stored_;
};

/// A backend with a faster way specialises this.
template <Backend B>
struct BlockRunner {
  static std::vector<Tensor<B>> run(const Op<B>& op, const BlockCall<B>& call);
};

template <Backend B>
std::vector<Tensor<B>> run_block_by_block(const Op<B>& op, const BlockCall<B>& call) {
  SlicedBlocks<B> blocks(op, call);
  for (Index group = 0; group < call.plan.groups(); ++group) call.run_group(op, blocks, group);
  std::vector<Tensor<B>> outputs(call.plan.outputs().size());
  for (std::size_t place = 0; place < outputs.size(); ++place) outputs[place] = blocks.joined(op, place);
  return outputs;
}

template <Backend B>
std::vector<Tensor<B>> BlockRunner<B>::run(const Op<B>& op, const BlockCall<B>& call) {
  return run_block_by_block(op, call);
}

}  // namespace quern::detail
