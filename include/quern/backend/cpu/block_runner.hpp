// Block kernels on the Cpu backend. Each thread has a backend of its own, whose memory stays in that thread's cache.
#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <span>
#include <vector>

#include "quern/backend/cpu/context.hpp"
#include "quern/backend/cpu/options.hpp"
#include "quern/backend/host/host_backend.hpp"
#include "quern/tensor/block_kernel/runner.hpp"

namespace quern::inline QUERN_ISA {
class Cpu;
}  // namespace quern::inline QUERN_ISA

namespace QUERN_CPU_NAMESPACE {

void copy_from_block(const BlockTiling& tiling, Index block, const std::byte* whole, std::byte* dense);
void copy_to_block(const BlockTiling& tiling, Index block, const std::byte* dense, std::byte* whole);

/// Blocks that are copied to and from the whole arrays, or borrowed where their elements lie together.
template <std::same_as<Cpu> B>
class HostBlocks {
 public:
  HostBlocks(const Op<B>& op, const BlockCall<B>& call) : plan_(call.plan) {
    for (const Tensor<B>& x : call.inputs) inputs_.push_back(address_of(op, x));
    for (const BlockTiling& tiling : plan_.outputs()) {
      const bool is_covered = covers_every_block(tiling);
      const Tensor<B>& whole = outputs_.emplace_back(is_covered ? op.empty(tiling.whole, tiling.dtype)
                                                                : op.zeros(tiling.whole, tiling.dtype));
      targets_.push_back(address_of(op, whole));
      is_stored_.emplace_back(tiling.counts.size());
    }
  }

  Tensor<B> input(const Op<B>& op, std::size_t place, Index block) const {
    const BlockTiling& tiling = plan_.inputs()[place];
    if (!is_contiguous(tiling)) return copied(op, tiling, block, inputs_[place]);
    return op.borrow_bytes(contiguous_input(place, block), tiling.block, tiling.dtype);
  }

  /// The thread will most likely take this point next.
  void foresee(const Op<B>& op, Index number) const {
    ReadAhead& ahead = BlockRunner<B>::read_ahead(op.backend());
    ahead.next_block();
    for (std::size_t place = 0; place < inputs_.size(); ++place) {
      const BlockTiling& tiling = plan_.inputs()[place];
      if (number < std::ssize(tiling.visits) && tiling.visits[number] != tiling.visits[number - 1] &&
          is_contiguous(tiling))
        ahead.add(contiguous_input(place, tiling.visits[number]));
    }
  }

  Tensor<B> output(const Op<B>& op, std::size_t place, Index block) const {
    return is_stored_[place][block] ? copied(op, plan_.outputs()[place], block, targets_[place]) : Tensor<B>();
  }

  /// Threads need no lock, since the plan gives each block of an output to one group.
  void store(const Op<B>& op, std::size_t place, Index block, const Tensor<B>& value) {
    copy_to_block(plan_.outputs()[place], block, address_of(op, value), targets_[place]);
    is_stored_[place][block] = 1;
  }

  const std::vector<Tensor<B>>& outputs() const { return outputs_; }

 private:
  static std::byte* address_of(const Op<B>& op, const Tensor<B>& x) { return host_data(op.input("block_call", x)); }

  std::span<const std::byte> contiguous_input(std::size_t place, Index block) const {
    const BlockTiling& tiling = plan_.inputs()[place];
    const auto bytes = static_cast<std::size_t>(bytes_of(tiling.dtype, tiling.block.size()));
    return {inputs_[place] + block * bytes, bytes};
  }

  static bool covers_every_block(const BlockTiling& tiling) {
    std::vector<char> is_visited(tiling.counts.size());
    for (const Index block : tiling.visits) is_visited[block] = 1;
    return std::ranges::count(is_visited, 0) == 0;
  }

  /// True if every axis before the last one that is cut has blocks of 1.
  static bool is_contiguous(const BlockTiling& tiling) {
    int axis = tiling.whole.rank() - 1;
    while (axis > 0 && tiling.counts[axis] == 1) --axis;
    return tiling.block.product(0, axis) == 1;
  }

  static Tensor<B> copied(const Op<B>& op, const BlockTiling& tiling, Index block, const std::byte* whole) {
    Tensor<B> dense = op.empty(tiling.block, tiling.dtype);
    copy_from_block(tiling, block, whole, address_of(op, dense));
    return dense;
  }

  const BlockPlan& plan_;
  std::vector<const std::byte*> inputs_;
  std::vector<Tensor<B>> outputs_;
  std::vector<std::byte*> targets_;
  std::vector<std::vector<char>> is_stored_;
};

}  // namespace QUERN_CPU_NAMESPACE

namespace quern::detail {

template <Backend B>
  requires std::same_as<B, Cpu>
struct BlockRunner<B> {
  static cpu::ReadAhead& read_ahead(B& worker) { return worker.context_.read_ahead; }

  static std::vector<Tensor<B>> run(const Op<B>& op, const BlockCall<B>& call) {
    op.backend().require_not_lent(call.kernel.name);
    // Two blocks of 4-bit elements could share a byte.
    const auto is_packed = [](const BlockTiling& tiling) { return bits_of(tiling.dtype) < 8; };
    if (std::ranges::any_of(call.plan.inputs(), is_packed) || std::ranges::any_of(call.plan.outputs(), is_packed))
      return run_block_by_block(op, call);
    B& host = op.backend();
    cpu::HostBlocks<B> blocks(op, call);
    ThreadPool& threads = host.context_.threads;
    while (std::ssize(host.block_workers_) < threads.size())
      host.block_workers_.push_back(std::make_shared<B>(CpuOptions{.threads = 1}));
    const Replaced lent(host.is_lent_, true);
    // A thread takes neighbouring groups, so that the processor's prefetching runs on from one block into the next.
    cpu::for_each_range(host.context_, call.plan.groups(), 1, [&](Index group, Index, int worker) {
      call.run_group(Op<B>(*host.block_workers_[worker]), blocks, group);
    });
    return blocks.outputs();
  }
};

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/backend/cpu/block_runner-inl.hpp"
#endif
