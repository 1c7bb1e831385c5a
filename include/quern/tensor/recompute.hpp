// Trading time for memory: activations that are computed again in the backward pass instead of being kept.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <utility>

#include "quern/tensor/ops/interface.hpp"

namespace quern {

/// `function(x)`, for which the tape keeps only x. The backward pass calls the function again, so it must own what it
/// captures and give the same result: Op's random ops and dropout repeat, but a generator of your own does not. Apart
/// from x, the only tracked tensors that it may use are parameters.
template <Backend B, std::invocable<const Tensor<B>&> Function>
Tensor<B> recomputed(const Tensor<B>& x, Function function) {
  using Tape = detail::Tape<B>;
  detail::TapeState& state = x.backend().tape_state();
  if (!state.recording) return function(x);
  const std::uint64_t start = state.clock;
  const detail::RandomState random = x.backend().random_state();
  Tensor<B> result = function(x.is_tracked() ? x.tracked() : x);
  if (!result.is_tracked()) return result;
  const auto used = Tape::older_nodes(result, start);
  for (const auto& [node, version] : used) {
    detail::require(node->op.empty(), "recomputed: the function uses a result of ", node->op,
                    " that was made outside it; only its argument and parameters may be tracked");
  }

  const auto rule = [saved = Saved(x), again = std::move(function), used, start, random](Backward<B>& back) {
    const detail::Replaced replay(back.op.backend().random_state(), random);
    back.op.backend().tape_state().recording = true;  // The backward pass puts it back, also after an exception.
    const Tensor<B> input = back.needs(0) ? (*saved).tracked() : *saved;
    const Tensor<B> output = again(input);
    back.op.backend().tape_state().recording = false;
    detail::require(output.is_tracked() && Tape::older_nodes(output, start) == used,
                    "backward: parameters were changed while the tape still needed them; call backward before "
                    "assigning, stepping or swapping an adapter");
    Tape::backward_within_rule(output, std::move(back.gradient));
    if (input.gradient()) back.add(0, input.gradient());
  };
  // One node replaces all that the function recorded. With the parameters as inputs, the pass knows that it reaches
  // them.
  Tape::record("recomputed", result, std::span(&x, 1), rule);
  for (const auto& [node, version] : used) Tape::node_of(result)->inputs.push_back(node);
  return result;
}

}  // namespace quern
