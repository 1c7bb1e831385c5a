// Functions of vectors that are right over the whole range of their type. A lane's result never depends on the other
// lanes. xsimd's exp overflows early, its pow loses several digits, and its sin is slow for RoPE's angles.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "quern/backend/cpu/array/vectors.hpp"

namespace QUERN_CPU_NAMESPACE::arrays {

using FloatLanes = Lanes<float>::Type;
using IntLanes = Lanes<std::int32_t>::Type;
using DoubleLanes = Lanes<double>::Type;  // two registers wide, so no function takes or returns one

/// Adding and then subtracting one of these rounds to the nearest whole number.
inline constexpr float float_rounder = 0x1.8p23F;
inline constexpr double double_rounder = 0x1.8p52;

inline Floats sign_of(Floats x) { return std::bit_cast<Floats>(std::bit_cast<Words>(x) & sign_bit); }
inline Floats power_of_two(Ints exponent) { return std::bit_cast<Floats>((exponent + 127) << 23); }

/// IEEE 754's maximum and minimum: NaN propagates, and -0 is below 0.
inline Floats larger(Floats a, Floats b) {
  return xsimd::select(a == b, a & b, xsimd::select((a > b) | (a != a), a, b));  // NOLINT(misc-redundant-expression)
}
inline Floats smaller(Floats a, Floats b) {
  return xsimd::select(a == b, a | b, xsimd::select((a < b) | (a != a), a, b));  // NOLINT(misc-redundant-expression)
}

/// The polynomial with these coefficients, the highest power's first.
template <std::same_as<float>... Lower>
[[gnu::always_inline]] inline Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats sum(highest);
  ((sum = xsimd::fma(sum, x, Floats(lower))), ...);
  return sum;
}

/// e^x as (1 + rest) * 2^exponent.
struct ReducedExponent {
  [[gnu::always_inline]] explicit ReducedExponent(Floats x) {
    const Floats shifted = xsimd::fma(x, Floats(std::numbers::log2e_v<float>), Floats(float_rounder));
    const Floats n = shifted - float_rounder;
    const Floats r = xsimd::fnma(n, Floats(0x1.7F7D1Cp-20F), xsimd::fnma(n, Floats(0x1.62E4p-1F), x));  // x - n ln 2
    rest = xsimd::fma(polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F), r * r, r);
    exponent = std::bit_cast<Ints>(shifted) - std::bit_cast<std::int32_t>(float_rounder);
  }

  Floats rest;
  Ints exponent;
};

/// e^x as (1 + rest) * scale * second_scale. Two scales reach the subnormals and the largest floats.
struct Exponential {
  [[gnu::always_inline]] explicit Exponential(Floats x) {
    const auto vanishes = x < Floats(-104.0F);  // An underflow would take the processor's slow path.
    const ReducedExponent power(
        xsimd::select(vanishes, Floats(0.0F), xsimd::select(x > Floats(89.0F), Floats(89.0F), x)));
    rest = power.rest;
    scale = power_of_two(power.exponent >> 1);
    second_scale = xsimd::select(vanishes, Floats(0.0F), power_of_two(power.exponent - (power.exponent >> 1)));
  }

  Floats value() const { return xsimd::fma(rest, scale, scale) * second_scale; }

  /// e^x - 1, for x up to 88.
  Floats minus_one() const {
    const Floats whole_scale = scale * second_scale;
    return xsimd::fma(rest, whole_scale, whole_scale - 1.0F);
  }

  Floats rest, scale, second_scale;
};

inline Floats exp(Floats x) { return Exponential(x).value(); }

inline Floats expm1(Floats x) {
  const Exponential power(x);
  return xsimd::select(x > Floats(20.0F), power.value(), power.minus_one()) | sign_of(x);
}

[[gnu::always_inline]] inline Floats tanh(Floats x) {
  const Floats size = xsimd::abs(x);
  const ReducedExponent power(-2.0F * xsimd::select(size > 10.0F, Floats(10.0F), size));  // tanh(10) rounds to 1
  const Floats scale = power_of_two(power.exponent), fall = xsimd::fma(power.rest, scale, scale - 1.0F);
  return xsimd::abs(divided(fall, fall + 2.0F)) | sign_of(x);
}

inline Floats logistic(Floats x) {
  const Floats small = arrays::exp(-xsimd::abs(x));
  return divided(xsimd::select(x < Floats(0.0F), small, Floats(1.0F)), 1.0F + small);
}

/// Replaces the lanes that are not `ordinary` by the standard library's result.
[[gnu::cold, gnu::noinline]] inline Floats with_rare_lanes(Floats result, Floats::batch_bool_type ordinary, Floats x,
                                                           Floats y, float (*function)(float, float)) {
  auto results = std::bit_cast<FloatLanes>(result);
  const auto xs = std::bit_cast<FloatLanes>(x), ys = std::bit_cast<FloatLanes>(y);
  const std::uint64_t kept = ordinary.mask();
  for (Index i = 0; i < lanes; ++i) {
    if ((kept >> i & 1U) == 0) results[i] = function(xs[i], ys[i]);
  }
  return std::bit_cast<Floats>(results);
}

/// sin(x), or cos(x). Quarter turns are taken off in double, which loses nothing for angles up to 2^24.
inline Floats sine(Floats x, bool cosine) {
  const auto ordinary = xsimd::abs(x) < Floats(0x1p24F);
  const Floats magnitude = xsimd::select(ordinary, xsimd::abs(x), Floats(0.0F));
  const auto angle = __builtin_convertvector(std::bit_cast<FloatLanes>(magnitude), DoubleLanes);
  const DoubleLanes turns = (angle * (2 * std::numbers::inv_pi) + double_rounder) - double_rounder;
  const DoubleLanes left = (angle - turns * 0x1.921FB54p0) - turns * 0x1.10B4611A62633p-30;  // the two make pi / 2
  const auto r = std::bit_cast<Floats>(__builtin_convertvector(left, FloatLanes));
  const Words quadrant = std::bit_cast<Words>(__builtin_convertvector(turns, IntLanes)) + (cosine ? 1U : 0U);

  const Floats square = r * r;
  const Floats odd = xsimd::fma(polynomial(square, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6), square * r, r);
  const Floats even = polynomial(square, -1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F);
  const Words value = xsimd::select((quadrant & 1U) == 0U, std::bit_cast<Words>(odd), std::bit_cast<Words>(even));
  const Words signs = (quadrant << 30) ^ (cosine ? Words(0U) : std::bit_cast<Words>(x));
  const auto result = std::bit_cast<Floats>(value ^ (signs & sign_bit));
  if (xsimd::all(ordinary)) return result;
  if (cosine) return with_rare_lanes(result, ordinary, x, x, [](float large, float) { return std::cos(large); });
  return with_rare_lanes(result, ordinary, x, x, [](float large, float) { return std::sin(large); });
}

/// x^y as 2^(y log2 |x|) in double, so that a result that a float can hold comes out exactly.
inline Floats power(Floats x, Floats y) {
  const Floats magnitude = xsimd::abs(x);
  const auto bits = std::bit_cast<Ints>(magnitude);
  const Ints exponent = (bits - std::bit_cast<std::int32_t>(std::numbers::sqrt2_v<float> / 2)) >> 23;
  const auto mantissa = __builtin_convertvector(std::bit_cast<FloatLanes>(bits - (exponent << 23)), DoubleLanes);
  const DoubleLanes s = (mantissa - 1) / (mantissa + 1);  // ln(mantissa) = 2 atanh(s)
  const DoubleLanes q = s * s;
  const DoubleLanes atanh =
      s * (1 + q * (1.0 / 3 + q * (1.0 / 5 + q * (1.0 / 7 + q * (1.0 / 9 + q * (1.0 / 11 + q * (1.0 / 13)))))));
  const DoubleLanes log2 =
      atanh * (2 * std::numbers::log2e) + __builtin_convertvector(std::bit_cast<IntLanes>(exponent), DoubleLanes);
  const DoubleLanes t = log2 * __builtin_convertvector(std::bit_cast<FloatLanes>(y), DoubleLanes);
  const DoubleLanes n = (t + double_rounder) - double_rounder;
  const DoubleLanes r = (t - n) * std::numbers::ln2;
  const DoubleLanes tail = 1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040 + r * (1.0 / 40320 + r * (1.0 / 362880))));
  const DoubleLanes fraction = 1 + r * (1 + r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * tail))));

  const auto whole = std::bit_cast<Floats>(__builtin_convertvector(n, FloatLanes));
  const auto ordinary =
      (magnitude >= Floats(0x1p-126F)) & (magnitude < Floats(infinity)) & (xsimd::abs(whole) < Floats(126.0F));
  const Floats scale = power_of_two(xsimd::to_int(xsimd::select(ordinary, whole, Floats(0.0F))));
  Floats result = std::bit_cast<Floats>(__builtin_convertvector(fraction, FloatLanes)) * scale;
  result = xsimd::select(xsimd::trunc(0.5F * y) == 0.5F * y, result, result | sign_of(x));
  result = xsimd::select((x < Floats(0.0F)) & (xsimd::trunc(y) != y), Floats(std::numeric_limits<float>::quiet_NaN()),
                         result);
  if (xsimd::all(ordinary)) return result;
  return with_rare_lanes(result, ordinary, x, y, [](float base, float times) { return std::pow(base, times); });
}

/// The remainder with the divisor's sign, and 0 for a divisor of 0. Doubles divide 32-bit integers closely enough.
template <OneOf<Ints, Words> V>
V remainder(V a, V b) {
  using Source = typename Lanes<typename V::value_type>::Type;
  b = xsimd::select(b == V(0), V(1), b);
  const auto dividend = __builtin_convertvector(std::bit_cast<Source>(a), DoubleLanes);
  const auto divisor = __builtin_convertvector(std::bit_cast<Source>(b), DoubleLanes);
  const DoubleLanes quotient = (dividend / divisor + double_rounder) - double_rounder;
  const auto nearest = std::bit_cast<Ints>(__builtin_convertvector(dividend - quotient * divisor, IntLanes));
  const auto step = std::bit_cast<Ints>(b);
  const Ints against = std::same_as<V, Ints> ? nearest ^ step : nearest;
  return std::bit_cast<V>(xsimd::select((nearest != 0) & (against < 0), nearest + step, nearest));
}

}  // namespace QUERN_CPU_NAMESPACE::arrays
