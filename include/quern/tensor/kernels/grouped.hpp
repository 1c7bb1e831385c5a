// Products in which each group of rows has a matrix of its own, as in a mixture of experts. Each has a fallback.
//
// The i32 `sizes` [groups] count the consecutive rows of each group. A negative size counts as 0, a group ends at the
// last row at the latest, and rows past all the groups are multiplied by zeros. The matrices [outputs, inputs] are
// stacked as [groups * outputs, inputs].
#pragma once

#include <string_view>

#include "quern/tensor/kernels/quantized.hpp"

namespace quern::kernel {

/// out [rows, outputs] = x [rows, inputs] times its matrix transposed or, if `backward`, out [rows, inputs] =
/// x [rows, outputs] times its matrix. The optional addend may be `out`.
struct GroupedMatmul {
  static constexpr std::string_view name = "grouped_matmul";
  Array out{}, x{}, weights{}, sizes{}, addend{};
  bool backward = false;
};

/// Each matrix of `out` = its rows of `gradient` [rows, outputs] transposed, times those of x [rows, inputs], plus an
/// optional addend, which may be `out`. Both may be wide.
struct GroupedWeightGradient {
  static constexpr std::string_view name = "grouped_weight_gradient";
  Array out{}, gradient{}, x{}, sizes{}, addend{};
};

/// As GroupedMatmul, for matrices that are either `codes` or `blocks`. If `backward`, x and `out` are wide.
struct GroupedQuantizedMatmul {
  static constexpr std::string_view name = "grouped_quantized_matmul";
  Array out{}, x{};
  QuantizedWeights codes{};
  BlockWeights blocks{};
  Array sizes{};
  bool backward = false;
  bool int8_activations = false;  ///< as in QuantizedMatmul

  Index stacked_rows() const { return codes.codes ? codes.outputs() : blocks.outputs(); }
  Index inputs() const { return codes.codes ? codes.inputs() : blocks.inputs(); }
};

}  // namespace quern::kernel
