// Cases for the grouped products.
#pragma once

#include <vector>

#include "quern/testing/cases/products.hpp"

namespace quern::detail::conformance {

struct GroupedSize {
  Index rows, outputs;
  Values sizes;
  bool quick = false;

  Index stacked_rows() const { return std::ssize(sizes) * outputs; }
  CaseInput listed_sizes() const { return listed({std::ssize(sizes)}, i32, sizes); }
};

/// With empty groups, fewer rows than groups, one that has most rows, and sizes that do not add up.
inline std::vector<GroupedSize> grouped_sizes() {
  return {{11, 5, {4, 0, 7}, true},
          {2, 17, {0, 1, 0, 0, 1}, true},
          {150, 33, {3, 0, 90, 1, 2, 9, 5, 5, 26, 2, 3, 4}},
          {9, 4, {2, -1, 3}},
          {9, 7, {5, 2000000000, 2000000000}},
          {4, 3, {4}},
          {0, 3, {0, 0}},
          {3, 0, {1, 2}}};
}

[[gnu::cold]] inline void add_grouped_cases(Table& table, DType dtype) {
  for (const GroupedSize& size : grouped_sizes()) {
    const bool quick = size.quick && (dtype == f32 || (dtype == bf16 && size.rows > 2));
    Inputs inputs{variable({size.rows, 19}, dtype), variable({size.stacked_rows(), 19}, dtype), size.listed_sizes()};
    table.add(quick, "grouped_linear", inputs,
              [](const AnyOp& op, Tensors& x) { return op.grouped_linear(x[0], x[1], x[2]); });
    // The second product's gradients add to the first's.
    table.add(quick && dtype == f32, "grouped_linear with a residual", inputs, [](const AnyOp& op, Tensors& x) {
      return op.grouped_linear(x[0], x[1], x[2], op.grouped_linear(x[0], x[1], x[2]));
    });
  }
}

[[gnu::cold]] inline void add_grouped_quantized_cases(Table& table) {
  for (const GroupedSize& size : grouped_sizes()) {
    for (const bool int8_activations : {false, true}) {
      const auto rows = [&](Index inputs) {
        return int8_activations ? normal({size.rows, inputs}, f32) : variable({size.rows, inputs}, f32);
      };
      const char* option = when(int8_activations, " int8_activations");
      for (const int bits : {8, 4}) {
        CaseInput table_of_groups = normal({size.stacked_rows(), 3}, f16, 0.01);
        table_of_groups.keeps_type = true;
        table.add(size.quick && bits == 4, message("grouped_quantized_linear at ", bits, " bits", option),
                  {rows(96), any_bits({size.stacked_rows(), 96 * bits / 8}, u8), table_of_groups, table_of_groups,
                   size.listed_sizes()},
                  [=](const AnyOp& op, Tensors& x) {
                    return op.grouped_quantized_linear(x[0], {x[1], x[2], bits == 4 ? x[3] : AnyTensor(), bits, 32},
                                                       x[4], int8_activations);
                  });
      }
      table.add(size.rows == 11, message("grouped_block_linear", option),
                {rows(256), random_blocks(block_layout(GgufType::q4_k), size.stacked_rows(), 256), size.listed_sizes()},
                [=](const AnyOp& op, Tensors& x) {
                  return op.grouped_block_linear(x[0], {x[1], GgufType::q4_k}, x[2], int8_activations);
                });
    }
  }
}

}  // namespace quern::detail::conformance
