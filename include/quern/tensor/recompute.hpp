// Trading time for memory: activations that are computed again in the backward pass instead of being kept.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "quern/tensor/ops/interface.hpp"

namespace quern {
namespace detail {

/// A node whose inputs are all these tensors. Its own value and gradient are never read.
template <Backend B>
Tensor<B> joined_on_tape(const Op<B>& op, const std::vector<Tensor<B>>& tensors, std::vector<Tensor<B>> gradients) {
  return op.record("recomputed", op.empty({}), tensors, [given = std::move(gradients)](Backward<B>& back) mutable {
    for (int i = 0; i < std::ssize(given); ++i) {
      if (given[i]) back.add(i, std::move(given[i]));
    }
  });
}

/// As `recomputed`, for several arguments and results. Any but the first argument may be undefined.
template <Backend B, std::invocable<std::vector<Tensor<B>>> Function>
std::vector<Tensor<B>> recomputed_all(const std::vector<Tensor<B>>& arguments, Function function) {
  using Tensors = std::vector<Tensor<B>>;
  const Op<B> op(arguments.front().backend());
  if (!op.backend().tape_state().recording) return function(arguments);
  const std::uint64_t start = op.backend().tape_state().clock;
  const RandomState random = op.backend().random_state();
  Tensors leaves;
  std::vector<Saved<B>> saved;
  for (const Tensor<B>& argument : arguments) {
    leaves.push_back(argument.is_tracked() ? argument.tracked() : argument);
    saved.emplace_back(argument);
  }
  Tensors results = function(std::move(leaves));
  Tensor<B> joint = joined_on_tape(op, results, {});
  if (!joint.is_tracked()) return results;
  const auto used = Tape<B>::older_nodes(joint, start);
  for (const auto& [node, version] : used) {
    require(node->op.empty(), "recomputed: the function uses a result of ", node->op,
            " that was made outside it; only its argument and parameters may be tracked");
  }

  const auto arrived = std::make_shared<Tensors>(results.size());
  const auto rule = [saved, again = std::move(function), used, start, random, arrived](Backward<B>& back) {
    const Replaced replay(back.op.backend().random_state(), random);
    back.op.backend().tape_state().recording = true;  // The backward pass puts it back, also after an exception.
    Tensors inputs;
    for (int i = 0; i < std::ssize(saved); ++i) inputs.push_back(back.needs(i) ? (*saved[i]).tracked() : *saved[i]);
    const Tensor<B> outputs = joined_on_tape(back.op, again(inputs), std::move(*arrived));
    back.op.backend().tape_state().recording = false;
    require(outputs.is_tracked() && Tape<B>::older_nodes(outputs, start) == used,
            "backward: parameters were changed while the tape still needed them; call backward before "
            "assigning, stepping or swapping an adapter");
    Tape<B>::backward_within_rule(outputs, std::move(back.gradient));
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (inputs[i].gradient()) back.add(i, inputs[i].gradient());
    }
  };
  // One node replaces all that the function recorded. With the parameters as inputs, the pass knows that it reaches
  // them.
  Tape<B>::record("recomputed", joint, arguments, rule);
  for (const auto& [node, version] : used) Tape<B>::node_of(joint)->inputs.push_back(node);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].is_tracked()) continue;
    Tape<B>::record("recomputed", results[i], std::span(&joint, 1), [arrived, i](Backward<B>& back) {
      (*arrived)[i] = std::move(back.gradient);
      back.take(0);
      back.add(0, back.op.empty({}));  // A node's rule runs only if it has a gradient.
    });
  }
  return results;
}

}  // namespace detail

/// `function(x)`, for which the tape keeps only x. The backward pass calls the function again, so it must own what it
/// captures and give the same result: Op's random ops and dropout repeat, but a generator of your own does not. Apart
/// from x, the only tracked tensors that it may use are parameters.
template <Backend B, std::invocable<const Tensor<B>&> Function>
Tensor<B> recomputed(const Tensor<B>& x, Function function) {
  using Tensors = std::vector<Tensor<B>>;
  if (!x.backend().tape_state().recording) return function(x);
  return detail::recomputed_all(
             Tensors{x}, [own = std::move(function)](const Tensors& given) { return Tensors{own(given.front())}; })
      .front();
}

}  // namespace quern
