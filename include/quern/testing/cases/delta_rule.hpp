// Cases for the gated delta rule.
#pragma once

#include <array>

#include "quern/testing/cases/table.hpp"

namespace quern::detail::conformance {

struct DeltaRuleSize {
  Index batch, length, key_heads, heads, key_size, value_size;
  bool quick = false;

  /// Decays reach down to `least_log_decay`.
  Inputs inputs(DType dtype, bool trains, double least_log_decay = -0.6) const {
    const Shape scalars{batch, length, heads};
    Inputs all{normal({batch, length, 2 * key_heads * key_size + heads * value_size}, dtype),
               uniform(scalars, accumulator_of(dtype), least_log_decay, 0),
               uniform(scalars, accumulator_of(dtype), 0, 1)};
    for (CaseInput& input : all) input.tracked = trains;
    return all;
  }
};

[[gnu::cold]] inline void add_delta_rule_cases(Table& table, DType dtype) {
  // The bounds are at their tightest here: the second token adds little, and mostly reads what the first one wrote.
  table.add(
      dtype == f32, "gated_delta_rule of two scalars",
      {tracked(listed({1, 2, 3}, dtype, {1, 1, 3})), tracked(listed({1, 2, 1}, accumulator_of(dtype), {-0.125})),
       tracked(listed({1, 2, 1}, accumulator_of(dtype), {1, 0.125}))},
      [](const AnyOp& op, Tensors& x) { return op.slice(op.gated_delta_rule(x[0], x[1], x[2], {1, 1}), 1, 1, 1); });
  static constexpr std::array<DeltaRuleSize, 8> sizes{{{2, 7, 1, 2, 5, 3, true},
                                                       {2, 1, 2, 2, 16, 19, true},
                                                       {1, 70, 1, 1, 4, 4, true},
                                                       {1, 1, 1, 1, 1, 1},
                                                       {2, 131, 2, 4, 19, 35},
                                                       {1, 98, 1, 1, 128, 128},
                                                       {0, 3, 1, 1, 2, 2},
                                                       {2, 0, 1, 1, 2, 2}}};
  for (const DeltaRuleSize& size : sizes) {
    if (dtype != f32 && size.key_size != 5 && size.key_size != 19) continue;
    const bool quick = size.quick && dtype != f16;
    const auto run = [size](const AnyOp& op, Tensors& x) {
      return op.gated_delta_rule(x[0], x[1], x[2], {size.key_heads, size.key_size, x.size() > 3 ? x[3] : AnyTensor()});
    };
    table.add(quick, "gated_delta_rule", size.inputs(dtype, true), run);
    table.add(false, "gated_delta_rule that forgets at once", size.inputs(dtype, true, -200), run);
    table.add(false, "gated_delta_rule that barely forgets", size.inputs(dtype, true, -0.01), run);

    Values positions{4, 5, 0, 1, 0, -1, 0};
    for (int position = 1; position < 59; ++position) positions.push_back(position);
    Inputs packed = size.inputs(dtype, true);
    packed.push_back(listed({size.batch, size.length}, i32, positions));
    table.add(quick && size.length < 9, "gated_delta_rule of documents", packed, run);

    // The first sequence goes on in slot 2. The second starts in slot 0, whatever that holds.
    Inputs cached = size.inputs(dtype, false);
    cached.push_back({{size.batch, size.length}, i32, [size](Random&, Index at) {
                        return static_cast<double>(at < size.length ? at + 9 : at - size.length);
                      }});
    const Shape state{size.heads, size.key_size, size.value_size};
    cached.push_back({state.inserting(0, 3), accumulator_of(dtype),
                      [each = state.size()](Random& random, Index at) { return at < each ? nan : random.normal(); }});
    table.add_changing(quick, "gated_delta_rule from stored states", cached, [size](const AnyOp& op, Tensors& x) {
      std::vector<std::int32_t> slots{2, 0};
      slots.resize(size.batch);
      if (slots.empty()) return op.zeros({});
      return op.gated_delta_rule(x[0], x[1], x[2],
                                 {size.key_heads, size.key_size, x[3], x[4], op.sequence_lengths(slots, slots)});
    });
  }
}

}  // namespace quern::detail::conformance
