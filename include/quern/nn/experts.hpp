// A mixture of experts: a router sends each token to a few of many feed-forward layers. Nothing is read back.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "quern/nn/layers.hpp"

namespace quern {

/// Where a router sends some tokens.
template <Backend B>
struct Routing {
  Tensor<B> probabilities{};  ///< f32 [tokens, experts]
  Tensor<B> experts{};        ///< i32 [tokens, experts for a token]
  Tensor<B> weights{};        ///< f32, like `experts`
};

/// How much each expert was used, as two sums [experts] over tokens and layers.
template <Backend B>
struct ExpertLoad {
  /// `counted` [tokens, 1] is 1 for a token and 0 for padding.
  static ExpertLoad of(const Routing<B>& routing, const Tensor<B>& counted) {
    const Op<B> op(counted.backend());
    const Shape pairs{routing.experts.size()};
    return {op.sum(routing.probabilities * counted, {.axis = 0}),
            op.scatter_add(op.zeros({routing.probabilities.shape()[1]}, counted.dtype()),
                           op.reshape(routing.experts, pairs),
                           op.reshape(op.broadcast(counted, routing.experts.shape()), pairs), 0)};
  }

  void add(const ExpertLoad& other) {
    if (!other.choices) return;
    *this = choices ? ExpertLoad{probabilities + other.probabilities, choices + other.choices} : other;
  }

  /// The Switch Transformer's loss, as transformers has it. With an even load it is the number of experts for a token.
  /// `rows` [] is how many tokens the sums are over, times the layers.
  Tensor<B> balancing_loss(const Tensor<B>& rows) const {
    return Op<B>(rows.backend()).sum((probabilities / rows) * (choices / rows)) * choices.size();
  }

  Tensor<B> probabilities{}, choices{};
};

/// The layer that an ExpertsSpec describes, over rows [tokens, width].
template <Backend B>
class Experts {
 public:
  Experts(ParameterFactory<B>& make, const std::string& parent, Index width, const ExpertsSpec& spec)
      : spec_(spec),
        router_(make, parent, spec.router(width)),
        gate_up_(stack(make, parent, spec.gate_up(width))),
        down_(stack(make, parent, spec.down(width))) {
    if (!spec.router_norm) return;
    const std::string name = detail::dotted(parent, spec.router_norm->name);
    input_gain_ = make.constant(name + ".scale", Role::gain, {width}, 1);
    expert_gains_ = make.constant(name + ".per_expert_scale", Role::gain, {spec.count}, 1);
  }

  Routing<B> route(const Tensor<B>& x) const {
    const Op<B> op(x.backend());
    const DType wide = accumulator_of(x.dtype());
    const Tensor<B> input =
        input_gain_ ? op.rms_norm_batch(x, input_gain_->value() / std::sqrt(x.shape()[1]), spec_.router_norm->eps) : x;
    const Tensor<B> probabilities = op.softmax(op.cast(router_(input), wide), 1);
    auto [weights, experts] = op.top_k(probabilities, spec_.per_token, 1);
    if (spec_.normalizes) weights = weights / op.sum(weights, detail::along_rows);
    if (expert_gains_)
      weights = weights * op.take_along_axis(op.reshape(op.cast(expert_gains_->value(), wide), {1, -1}), experts, 1);
    return {probabilities, experts, weights};
  }

  /// The weighted sum of each token's experts, plus an optional residual.
  Tensor<B> operator()(const Tensor<B>& x, const Routing<B>& routing, const Tensor<B>& residual = {}) const {
    const Op<B> op(x.backend());
    // The pairs of a token and an expert are sorted by expert, so that each expert's rows lie together.
    const Shape pairs{routing.experts.size(), 1};
    const Tensor<B> experts = op.reshape(routing.experts, pairs), order = op.argsort(experts, 0);
    const auto sorted = [&](const Tensor<B>& list) {
      return op.take_along_axis(op.reshape(list, pairs), order, 0, {.checked = false});
    };
    const Tensor<B> tokens = sorted(op.iota(routing.experts.shape(), 0));
    const Tensor<B> sizes = op.reshape(
        op.scatter_add(op.zeros({spec_.count, 1}, DType::i32), experts, op.full(pairs, 1, DType::i32), 0), {-1});

    Tensor<B> hidden = gated(gate_up_.multiply_groups(rows_of(x, tokens), sizes));
    // The weights go on the hidden rows, which are usually narrower than the results.
    hidden = op.multiply(std::move(hidden), op.cast(sorted(routing.weights), x.dtype()));
    const Tensor<B> results = down_.multiply_groups(hidden, sizes);
    // Every index is in range, so the gradient needs none of the checks that scatter_add's own rule makes.
    const Tensor<B> sums =
        op.scatter_add(residual ? residual.detached() : op.zeros(x.shape(), x.dtype()), tokens, results.detached(), 0);
    return op.record("experts", sums, {residual, results}, [tokens](Backward<B>& back) {
      if (back.needs(1)) back.add(1, back.op.take_along_axis(back.gradient, tokens, 0, {.checked = false}));
      back.add(0, std::move(back.gradient));
    });
  }

 private:
  WeightMatrix<B> stack(ParameterFactory<B>& make, const std::string& parent, const LinearSpec& each) const {
    std::vector<Index> blocks;
    for (Index expert = 0; expert < spec_.count; ++expert)
      blocks.insert(blocks.end(), each.options.row_blocks.begin(), each.options.row_blocks.end());
    return make.matrix(
        detail::dotted(detail::dotted(parent, spec_.name), each.name), Role::hidden_matrix,
        {spec_.count * each.outputs, each.inputs},
        {.deviation = each.options.gain / std::sqrt(each.inputs), .row_blocks = blocks, .groups = spec_.count});
  }

  /// The tape keeps x, and not its copy for each expert.
  static Tensor<B> rows_of(const Tensor<B>& x, const Tensor<B>& tokens) {
    const Op<B> op(x.backend());
    Tensor<B> rows = op.take_along_axis(x, tokens, 0, {.checked = false});
    if (detail::Node<B>* node = detail::Tape<B>::node_of(rows))
      node->recompute = [op, saved = Saved(x), tokens] {
        return op.take_along_axis(*saved, tokens, 0, {.checked = false});
      };
    return rows;
  }

  Tensor<B> gated(const Tensor<B>& both) const {
    const Op<B> op(both.backend());
    if (spec_.activation == Activation::silu) return op.swiglu_of_halves(both);
    const std::vector<Tensor<B>> halves = op.split(both, 1, {spec_.hidden, spec_.hidden});
    return op.multiply(detail::activated(halves[0], spec_.activation), halves[1]);
  }

  ExpertsSpec spec_;
  Linear<B> router_;
  WeightMatrix<B> gate_up_, down_;
  std::optional<Parameter<B>> input_gain_, expert_gains_;
};

}  // namespace quern
