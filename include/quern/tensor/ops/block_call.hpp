// Op's member that runs a block kernel, and puts its gradient rule on the tape.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "quern/tensor/block_kernel/runner.hpp"
#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/several_results.hpp"

namespace quern {

template <Backend B>
std::vector<Tensor<B>> Op<B>::block_call(const BlockKernel<B>& kernel, const std::vector<Tensor>& inputs,
                                         const std::vector<std::int32_t>& scalars) const {
  const std::string_view name = kernel.name;
  detail::require(kernel.body && !kernel.outputs.empty(), name, ": a block kernel needs a body and an output");
  detail::require(kernel.inputs.empty() || kernel.inputs.size() == inputs.size(), name, ": the kernel has blocks for ",
                  kernel.inputs.size(), " inputs, but was given ", inputs.size());
  detail::BlockPlan plan(name, kernel.grid, kernel.sequential_axes, scalars);
  std::vector<Tensor> arrays;
  for (const Tensor& x : inputs) {
    check(name, x);
    plan.add_input(x.shape(), x.dtype(), kernel.inputs.empty() ? BlockSpec{} : kernel.inputs[arrays.size()]);
    arrays.emplace_back(*backend_, input(name, x));
  }
  for (const BlockOutput& output : kernel.outputs) plan.add_output(output);
  const bool is_taped = std::ranges::any_of(inputs, [&](const Tensor& x) { return records(x); }) &&
                        std::ranges::any_of(kernel.outputs, is_float, &BlockOutput::dtype);
  detail::require(!is_taped || kernel.gradient, name,
                  ": an input is tracked, but the kernel has no gradient rule; give it one, or pass x.detached()");

  detail::RandomState& random = backend_->random_state();
  const std::uint64_t key = random.block_key ? *random.block_key : random.next_key();
  detail::RandomState in_rule = random;
  in_rule.block_key = key;
  std::vector<Tensor> outputs =
      detail::BlockRunner<B>::run(*this, {kernel, plan, arrays, {Random(key), 0, random.is_training}});
  if (!is_taped) return outputs;

  const auto saved = [](const std::vector<Tensor>& tensors) {
    return std::vector<Saved<B>>(tensors.begin(), tensors.end());
  };
  const auto rule = [name, in_rule, scalars, gradient = kernel.gradient, sources = saved(inputs),
                     results = saved(outputs)](Backward<B>& back, const std::vector<Tensor>& gradients) {
    BlockBackward<B> given{back.op, {}, {}, gradients, scalars};
    for (const Saved<B>& source : sources) given.inputs.push_back(*source);
    for (const Saved<B>& result : results) given.outputs.push_back(*result);
    const detail::Replaced replay(back.op.backend().random_state(), in_rule);
    const std::vector<Tensor> terms = gradient(given);
    detail::require(terms.size() == sources.size(), name, ": its gradient rule gave ", terms.size(), " gradients for ",
                    sources.size(), " inputs");
    for (int i = 0; i < std::ssize(terms); ++i) {
      if (terms[i]) back.add(i, terms[i]);
    }
  };
  return detail::record_results(*this, name, std::move(outputs), inputs, rule);
}

}  // namespace quern
