// Op's gated delta rule, with its gradient rule.
#pragma once

#include <array>

#include "quern/tensor/ops/attention.hpp"
#include "quern/tensor/ops/interface.hpp"

namespace quern {
namespace detail {

inline void check_delta_rule(const kernel::DeltaRuleInputs& inputs) {
  constexpr std::string_view name = kernel::GatedDeltaRule::name;
  const auto& [qkv, log_decays, strengths, positions, key_heads, key_size] = inputs;
  require(is_float(qkv.dtype) && qkv.shape.rank() == 3, name, ": needs floats [batch, length, channels], not ", qkv);
  const DType wide = accumulator_of(qkv.dtype);
  const Shape tokens = qkv.shape.without(2);
  require(log_decays.shape.rank() == 3 && log_decays.shape.without(2) == tokens && inputs.heads() > 0 &&
              strengths.shape == log_decays.shape && log_decays.dtype == wide && strengths.dtype == wide,
          name, ": ", qkv, " needs log decays and strengths in ", wide, " [batch, length, heads], not ", log_decays,
          " and ", strengths);
  const bool keys_fit = key_heads > 0 && key_size > 0 && key_size <= (inputs.channels() - 1) / 2 / key_heads;
  require(keys_fit && inputs.heads() % key_heads == 0 &&
              (inputs.channels() - 2 * key_heads * key_size) % inputs.heads() == 0,
          name, ": the rows of ", qkv, " cannot hold ", key_heads, " queries and keys of ", key_size, " for ",
          inputs.heads(), " heads, and a value for each");
  require(!positions || (positions.dtype == DType::i32 && positions.shape == tokens), name, ": ", qkv,
          " needs positions i32", tokens, ", not ", positions);
}

}  // namespace detail

template <Backend B>
Tensor<B> Op<B>::gated_delta_rule(const Tensor& qkv, const Tensor& log_decays, const Tensor& strengths,
                                  const DeltaRuleOptions<B>& options) const {
  static constexpr std::string_view name = kernel::GatedDeltaRule::name;
  using Operands = std::array<Tensor, 4>;
  const auto inputs_of = [op = *this, heads = options.key_heads, size = options.key_size](const Operands& x) {
    return kernel::DeltaRuleInputs{
        op.input(name, x[0]), op.input(name, x[1]), op.input(name, x[2]), op.optional_input(name, x[3]), heads, size};
  };
  const kernel::DeltaRuleInputs inputs = inputs_of({qkv, log_decays, strengths, options.positions});
  detail::check_delta_rule(inputs);
  Tensor out = empty(qkv.shape().with(2, inputs.heads() * inputs.value_size()), qkv.dtype());

  const Tensor& states = options.states;
  const std::span<const std::int32_t> slots = options.lengths.slots();
  if (states) {
    detail::require(!records(qkv, log_decays, strengths), name,
                    ": going on from stored states has no gradient; run it under NoGradients");
    const Shape each{inputs.heads(), inputs.key_size, inputs.value_size()};
    detail::require(states.rank() == 4 && states.shape().without(0) == each && states.dtype() == log_decays.dtype(),
                    name, ": needs states of ", log_decays.dtype(), each, " for each slot, not ", states);
    detail::require(slots.empty() || std::ssize(slots) == inputs.batch(), name, ": ", qkv, " needs ", inputs.batch(),
                    " slots, not ", slots.size());
    detail::check_slots(name, slots, inputs.batch(), states.array_);
    modify(name, states, [&](const Array& held) {
      run(kernel::GatedDeltaRule{out.array_, inputs, held, optional_input(name, options.lengths.slot_tensor())});
    });
    return out;
  }
  detail::require(slots.empty(), name, ": slots are only for stored states");
  run(kernel::GatedDeltaRule{out.array_, inputs});
  const std::array saved{Saved(qkv), Saved(log_decays), Saved(strengths), Saved(options.positions)};
  return record(name, std::move(out), {qkv, log_decays, strengths}, [saved, inputs_of](Backward<B>& back) {
    std::array<Tensor, 3> gradients;
    for (const int i : {0, 1, 2}) gradients[i] = back.op.empty((*saved[i]).shape(), (*saved[i]).dtype());
    back.op.run(kernel::GatedDeltaRuleBackward{gradients[0].array_, gradients[1].array_, gradients[2].array_,
                                               back.op.input(name, back.gradient),
                                               inputs_of({*saved[0], *saved[1], *saved[2], *saved[3]})});
    for (const int i : {0, 1, 2}) back.add(i, std::move(gradients[i]));
  });
}

}  // namespace quern
