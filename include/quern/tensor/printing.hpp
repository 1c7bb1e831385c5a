// A tensor's values as text.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <span>
#include <string>

#include "quern/core/dtype.hpp"
#include "quern/core/shape.hpp"

namespace quern::detail {

/// The shortest text that reads back as the same value.
inline std::string print_element(double value, DType dtype) {
  if (dtype == DType::boolean) return value != 0 ? "true" : "false";
  if (!is_float(dtype)) return std::to_string(static_cast<Index>(value));
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  char *first = digits.data(), *last = first + digits.size();
  return {first, dtype == DType::f64 ? std::to_chars(first, last, value).ptr
                                     : std::to_chars(first, last, static_cast<float>(value)).ptr};
}

/// Nested lists, a row to a line. Of over `most` elements, only the first and last three along each axis are shown.
inline std::string print_values(std::span<const double> values, const Shape& shape, DType dtype, Index most,
                                int axis = 0) {
  if (axis == shape.rank()) return print_element(values[0], dtype);
  if (values.empty()) return "[]";
  constexpr Index edge = 3;
  const Index extent = shape[axis], stride = shape.product(axis + 1, shape.rank());
  const int below = shape.rank() - axis - 1;
  const std::string separator = below == 0 ? ", " : "," + std::string(below, '\n') + std::string(axis + 1, ' ');
  std::string text = "[";
  for (Index at = 0; at < extent; ++at) {
    if (at > 0) text += separator;
    if (at == edge && extent > 2 * edge && shape.size() > most) {
      text += "..." + separator;
      at = extent - edge;
    }
    text += print_values(values.subspan(at * stride, stride), shape, dtype, most, axis + 1);
  }
  return text + "]";
}

}  // namespace quern::detail
