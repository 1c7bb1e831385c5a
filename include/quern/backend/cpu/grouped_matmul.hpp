// The grouped products. Each group is a plain product, so its bits are the same on any threads.
#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <vector>

#include "quern/backend/cpu/block_matmul.hpp"
#include "quern/backend/cpu/gemm/streamed_weights.hpp"
#include "quern/backend/cpu/matmul.hpp"
#include "quern/backend/host/groups.hpp"

namespace QUERN_CPU_NAMESPACE {

/// Calls run(context, group) for each. Threads take whole groups, largest first, so that each matrix is read and packed
/// once and no thread waits between groups. A group that would then be the last to finish is shared by all.
template <std::invocable<Context&, const RowGroup&> Run>
void for_each_group(Context& context, std::vector<RowGroup> groups, const Run& run) {
  std::ranges::sort(groups, [](const RowGroup& a, const RowGroup& b) {
    return a.count != b.count ? a.count > b.count : a.number < b.number;
  });
  const auto cost = [](const RowGroup& group) { return group.count + packing_lines; };
  Index left = 0, shared = 0;
  for (const RowGroup& group : groups) left += cost(group);
  for (; shared < std::ssize(groups) && 2 * context.threads.size() * cost(groups[shared]) > left; ++shared) {
    run(context, groups[shared]);
    left -= cost(groups[shared]);
  }
  const PackingSpace packing(context);
  context.threads.for_each(std::ssize(groups) - shared, [&](Index task, int worker) {
    Context alone{ThreadPool(1), context.memory,
                  std::make_shared<HostBuffer>(reinterpret_cast<std::byte*>(packing[worker]))};
    run(alone, groups[shared + task]);
  });
}

/// The groups that have rows. The other rows of `out` are filled.
inline std::vector<RowGroup> busy_groups(const Array& sizes, const Array& out, const Array& addend = {}) {
  std::vector<RowGroup> groups = row_groups(sizes, out.shape[0]);
  fill_ungrouped_rows(groups, out, addend);
  std::erase_if(groups, [](const RowGroup& group) { return group.count == 0; });
  return groups;
}

inline void execute(Context& context, const kernel::GroupedMatmul& work) {
  for_each_group(context, busy_groups(work.sizes, work.out, work.addend), [&](Context& own, const RowGroup& group) {
    const kernel::Matmul product = group.product(work);
    const Index depth = work.x.shape[1], outputs = work.out.shape[1];
    const bool is_plain = work.x.dtype == DType::f32 && !work.backward && !work.addend;
    if (!is_plain || !suits_streamed_weights(group.count, outputs, depth)) return execute(own, product);
    multiply_by_streamed_weights(own, {{host_data<float>(product.a), depth},
                                       {host_data<float>(product.b), 1, depth},
                                       {host_data<float>(product.out), outputs},
                                       group.count,
                                       outputs,
                                       depth});
  });
}

inline void execute(Context& context, const kernel::GroupedWeightGradient& work) {
  for_each_group(context, row_groups(work.sizes, work.x.shape[0]),
                 [&](Context& own, const RowGroup& group) { execute(own, group.product(work)); });
}

/// A template only so that a program that never runs it does not compile it.
template <std::same_as<kernel::GroupedQuantizedMatmul> Work>
void execute(Context& context, const Work& work) {
  for_each_group(context, busy_groups(work.sizes, work.out), [&](Context& own, const RowGroup& group) {
    const Array out = group.rows(work.out), x = group.rows(work.x);
    if (work.codes.codes && work.backward) {
      execute(own, kernel::QuantizedMatmulBackward{out, x, group.matrix(work.codes)});
    } else if (work.codes.codes) {
      execute(own, kernel::QuantizedMatmul{out, x, group.matrix(work.codes), {}, work.int8_activations});
    } else if (work.backward) {
      const Array floats = own.temporary(DType::f32, {x.shape[1], out.shape[1]});
      execute(own, kernel::ExpandBlocks{floats, group.matrix(work.blocks)});
      execute(own, kernel::Matmul{out, x, floats});
    } else {
      execute(own, kernel::BlockMatmul{out, x, group.matrix(work.blocks), work.int8_activations});
    }
  });
}

}  // namespace QUERN_CPU_NAMESPACE
