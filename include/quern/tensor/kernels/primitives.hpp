// The kernels that every backend supplies. Op has checked the operands and allocated `out` before a backend sees one.
// Any extent may be zero. An axis is never negative.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "quern/tensor/array.hpp"

namespace quern {

namespace detail {

/// For up to so many tokens of a sequence, Cpu's kernels give each the bits that it would get alone. Speculative
/// decoding relies on that.
inline constexpr Index most_exact_rows = 8;

}  // namespace detail

/// How a float becomes an integer.
enum class Rounding : std::uint8_t { toward_zero, nearest_even };

namespace kernel {

/// Sets every element to a constant, which an integer type can hold exactly.
struct Fill {
  static constexpr std::string_view name = "fill";
  Array out{};
  double value = 0;
};

/// Sets each element to its index along an axis, cast from i32.
struct Iota {
  static constexpr std::string_view name = "iota";
  Array out{};
  int axis = 0;
};

/// A function of each element. `out` may be `x`.
struct Unary {
  static constexpr std::string_view name = "unary";
  enum class Kind : std::uint8_t {
    negate,  // This and the next two take floats and integers, which wrap.
    abs,
    sign,
    bit_not,  // Integers and booleans. The rest take floats.
    floor,
    ceil,
    round,  // to nearest even
    exp,
    expm1,
    log,
    log1p,
    sqrt,
    rsqrt,
    sin,
    cos,
    tanh,
    sigmoid,
    erf
  };
  Kind kind{};
  Array out{}, x{};
};

/// A function of two arrays of one type, broadcast as in NumPy. `out` may be an operand of its own shape.
struct Binary {
  static constexpr std::string_view name = "binary";
  enum class Kind : std::uint8_t {
    add,  // This and the next four take floats and integers, which wrap.
    subtract,
    multiply,
    maximum,  // NaN propagates and -0 is below 0, here and in minimum.
    minimum,
    divide,  // This and power take floats.
    power,
    bit_and,  // This and the next two take integers and booleans.
    bit_or,
    bit_xor,
    remainder,   // Integers, as are the shifts. It has the divisor's sign, and is 0 for a divisor of 0.
    shift_left,  // A count is read as unsigned; from the type's width on, every bit is shifted out.
    shift_right_logical,
    shift_right_arithmetic  // copies the top bit, also in an unsigned type
  };
  Kind kind{};
  Array out{}, a{}, b{};
};

/// Compares two arrays of one type, broadcast as in NumPy, into booleans.
struct Compare {
  static constexpr std::string_view name = "compare";
  enum class Kind : std::uint8_t { equal, not_equal, less, less_equal };
  Kind kind{};
  Array out{}, a{}, b{};
};

/// `a` where the boolean condition holds, else `b`. All three are broadcast as in NumPy.
struct Select {
  static constexpr std::string_view name = "select";
  Array out{}, condition{}, a{}, b{};
};

/// Converts each element, or copies its bits if the types are the same. Integers narrow by wrapping; floats round to
/// nearest even; a float saturates as an integer, with NaN giving 0; anything but zero is true.
struct Cast {
  static constexpr std::string_view name = "cast";
  Array out{}, x{};
  Rounding rounding = Rounding::toward_zero;
};

/// Reads the same bits as another type. Narrow elements pack along the second-last axis, lowest row in the lowest bits.
struct Bitcast {
  static constexpr std::string_view name = "bitcast";
  Array out{}, x{};
};

/// Repeats `x` to the shape of `out`, as in NumPy.
struct Broadcast {
  static constexpr std::string_view name = "broadcast";
  Array out{}, x{};
};

/// Axis i of `out` is axis axes[i] of `x`.
struct Transpose {
  static constexpr std::string_view name = "transpose";
  Array out{}, x{};
  std::array<int, Shape::max_rank> axes{};
};

/// Reduces floats or i32 along an axis, which `out` keeps with extent 1. 16-bit floats are summed in f32, and NaN
/// propagates. Only a sum can have an empty axis.
struct Reduce {
  static constexpr std::string_view name = "reduce";
  enum class Kind : std::uint8_t { sum, max, min };
  Kind kind{};
  Array out{}, x{};
  int axis = 0;
};

/// Picks from `x` along an axis by i32 indices of the same rank. On each other axis, an extent of 1 in `x` or in
/// `indices` is broadcast. If `checked`, negative indices count from the end, and one out of range gives NaN, the
/// lowest signed value, the largest unsigned value or true; otherwise all are promised to be in range and not negative.
struct Gather {
  static constexpr std::string_view name = "gather";
  Array out{}, x{}, indices{};
  int axis = 0;
  bool checked = true;
};

/// The transpose of a checked Gather, for floats and i32: `base`, or zeros, plus each update at its index, in the
/// updates' order. Off `axis`, `out` has the extents of `updates`, and `indices` those or 1. Updates out of range are
/// dropped. `out` may be `base`.
struct ScatterAdd {
  static constexpr std::string_view name = "scatter_add";
  Array out{}, base{}, indices{}, updates{};
  int axis = 0;
};

/// Copies the part of `x` from `start` along an axis. An i32 scalar `offset`, clamped into range, replaces `start`.
struct Slice {
  static constexpr std::string_view name = "slice";
  Array out{}, x{};
  int axis = 0;
  Index start = 0;
  Array offset{};
};

/// Overwrites the part of `target` that a Slice would read. The update is another buffer.
struct UpdateSlice {
  static constexpr std::string_view name = "update_slice";
  Array target{}, update{};
  int axis = 0;
  Index start = 0;
  Array offset{};
};

/// Joins arrays along an axis.
struct Concat {
  static constexpr std::string_view name = "concat";
  Array out{};
  std::vector<Array> parts{};
  int axis = 0;
};

/// out = a b + addend, over the last two axes; the axes before them are the same in all. Floats are summed in f32 or
/// better, into their own type or f32; i8 gives exact i32. The optional addend is like `out`, and may be `out`.
/// `symmetric` promises a symmetric result, so that one triangle is enough.
struct Matmul {
  static constexpr std::string_view name = "matmul";
  Array out{}, a{}, b{}, addend{};
  bool transpose_a = false, transpose_b = false, symmetric = false;
};

}  // namespace kernel
}  // namespace quern
