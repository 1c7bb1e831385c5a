// Fused kernels that work on each line of an array along one axis. Floats are computed as fused.hpp says.
#pragma once

#include <string_view>

#include "quern/tensor/array.hpp"

namespace quern::kernel {

/// exp(x) over its sum along the axis, or the logarithm of that. A line whose largest element is not finite gives NaN.
/// `out` may be `x`.
struct Softmax {
  static constexpr std::string_view name = "softmax";
  Array out{}, x{};
  int axis = 0;
  bool log = false;
};

/// `y` is the result of the Softmax.
struct SoftmaxBackward {
  static constexpr std::string_view name = "softmax_backward";
  Array x_gradient{}, gradient{}, y{};
  int axis = 0;
  bool log = false;
};

/// The i32 places along the axis of a line's floats or i32 in sorted order, or of the first few if `out` is shorter.
/// Equal elements keep their order, -0 equals 0, and NaN is above infinity. The axis has at most `longest` elements.
struct ArgSort {
  static constexpr std::string_view name = "arg_sort";
  static constexpr Index longest = Index{1} << 28;
  Array out{}, x{};
  int axis = 0;
  bool descending = false;
};

/// The running sum of floats or i32 along the axis, from its start or from its end.
struct CumulativeSum {
  static constexpr std::string_view name = "cumulative_sum";
  Array out{}, x{};
  int axis = 0;
  bool from_end = false;
};

}  // namespace quern::kernel
