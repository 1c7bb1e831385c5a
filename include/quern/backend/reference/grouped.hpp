// The grouped products, one element at a time.
#pragma once

#include <vector>

#include "quern/backend/host/groups.hpp"
#include "quern/backend/reference/quantized.hpp"

namespace quern::detail::reference {

/// `weights` stand for the work's own.
inline void multiply_groups(const kernel::GroupedMatmul& work, const std::vector<double>& weights) {
  const Index depth = work.x.shape[1], width = work.out.shape[1];
  std::vector<double> sums = load_run(work.addend, 0, work.out.size());
  for (const RowGroup& group : row_groups(work.sizes, work.x.shape[0])) {
    const double* matrix = weights.data() + group.number * depth * width;
    for (Index row = group.first; row < group.first + group.count; ++row) {
      const std::vector<double> x = load_run(work.x, row * depth, depth);
      for (Index column = 0; column < width; ++column) {
        for (Index k = 0; k < depth; ++k)
          sums[row * width + column] += x[k] * matrix[work.backward ? k * width + column : column * depth + k];
      }
    }
  }
  store_all(work.out, sums);
}

inline void execute(const kernel::GroupedMatmul& work) { multiply_groups(work, load_all(work.weights)); }

inline void execute(const kernel::GroupedQuantizedMatmul& work) {
  std::vector<double> weights = work.codes.codes ? std::vector<double>() : load_weights(work.blocks);
  for (Index output = 0; work.codes.codes && output < work.stacked_rows(); ++output) {
    const std::vector<double> row = load_weights(work.codes, output);
    weights.insert(weights.end(), row.begin(), row.end());
  }
  multiply_groups({work.out, work.x, {}, work.sizes, {}, work.backward}, weights);
}

inline void execute(const kernel::GroupedWeightGradient& work) {
  const Index outputs = work.gradient.shape[1], inputs = work.x.shape[1];
  const std::vector<double> gradient = load_all(work.gradient), x = load_all(work.x);
  std::vector<double> sums = load_run(work.addend, 0, work.out.size());
  for (const RowGroup& group : row_groups(work.sizes, work.x.shape[0])) {
    for (Index row = group.first; row < group.first + group.count; ++row) {
      for (Index at = 0; at < outputs * inputs; ++at) {
        sums[group.number * outputs * inputs + at] +=
            gradient[row * outputs + at / inputs] * x[row * inputs + at % inputs];
      }
    }
  }
  store_all(work.out, sums);
}

}  // namespace quern::detail::reference
