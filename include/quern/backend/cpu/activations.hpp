// The activation functions: one pass over memory each.
#pragma once

#include <numbers>

#include "quern/backend/cpu/array/drivers.hpp"
#include "quern/backend/cpu/array/math.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace QUERN_CPU_NAMESPACE {

/// log(1 + e^-|x|), as 2 atanh(s) for an s of at most 1/3.
[[gnu::always_inline]] inline Floats softplus_excess(Floats x) {
  const Floats small = bounded_exp(-xsimd::abs(x));
  const Floats s = divided(small, small + 2.0F);
  return s * arrays::polynomial(s * s, 2.0F / 15, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
}

/// The standard normal distribution at x. The tail is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
struct NormalAt {
  [[gnu::always_inline]] explicit NormalAt(Floats x) : bell(bounded_exp(-0.5F * x * x)) {
    constexpr float slope = 0.3275911F / std::numbers::sqrt2_v<float>;
    const Floats t = divided(1.0F, xsimd::fma(xsimd::abs(x), Floats(slope), Floats(1.0F)));
    const Floats series = arrays::polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F);
    const Floats tail = series * (0.5F * t) * bell;
    cdf = xsimd::select(x < Floats(0.0F), tail, 1.0F - tail);
  }

  Floats density() const { return bell * static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2); }

  Floats bell, cdf;
};

[[gnu::always_inline]] inline Floats where_positive(Floats x, Floats value) {
  return xsimd::select(x <= Floats(0.0F), Floats(0.0F), value);
}

inline void execute(Context& context, const kernel::Activate& work) {
  using Kind = kernel::Activate::Kind;
  const arrays::View inputs[]{arrays::View(work.x)};
  const arrays::Map map(context, work.out, work.out.dtype, inputs);
  switch (work.kind) {
    case Kind::relu: return map.unary<Floats>([](Floats x) { return where_positive(x, x); });
    case Kind::relu_squared: return map.unary<Floats>([](Floats x) { return where_positive(x, x * x); });
    case Kind::silu: return map.unary<Floats>([](Floats x) { return x * arrays::logistic(x); });
    case Kind::softplus: return map.unary<Floats>([](Floats x) { return where_positive(x, x) + softplus_excess(x); });
    case Kind::log_sigmoid:
      return map.unary<Floats>([](Floats x) { return where_positive(-x, x) - softplus_excess(x); });
    default: return map.unary<Floats>([](Floats x) { return x * NormalAt(x).cdf; });
  }
}

inline void execute(Context& context, const kernel::ActivateBackward& work) {
  using Kind = kernel::Activate::Kind;
  const arrays::View inputs[]{arrays::View(work.gradient), arrays::View(work.x)};
  const arrays::Map map(context, work.x_gradient, work.x_gradient.dtype, inputs);
  switch (work.kind) {
    case Kind::relu: return map.binary<Floats>([](Floats g, Floats x) { return where_positive(x, g); });
    case Kind::relu_squared:
      return map.binary<Floats>([](Floats g, Floats x) { return where_positive(x, (x + x) * g); });
    case Kind::silu:
      return map.binary<Floats>([](Floats g, Floats x) {
        const Floats gate = arrays::logistic(x);
        return g * gate * xsimd::fma(x, 1.0F - gate, Floats(1.0F));
      });
    case Kind::softplus: return map.binary<Floats>([](Floats g, Floats x) { return g * sigmoid(x); });
    case Kind::log_sigmoid: return map.binary<Floats>([](Floats g, Floats x) { return g * sigmoid(-x); });
    default:
      return map.binary<Floats>([](Floats g, Floats x) {
        const NormalAt normal(x);
        return g * xsimd::fma(x, normal.density(), normal.cdf);
      });
  }
}

}  // namespace QUERN_CPU_NAMESPACE
