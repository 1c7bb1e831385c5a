// Op's elementwise members, with their gradient rules.
#pragma once

#include <limits>
#include <numbers>
#include <utility>

#include "quern/tensor/ops/interface.hpp"
#include "quern/tensor/ops/operators.hpp"
#include "quern/tensor/ops/shapes.hpp"

namespace quern {
namespace detail {

constexpr bool accepts(kernel::Unary::Kind kind, DType dtype) {
  using enum kernel::Unary::Kind;
  if (kind == bit_not) return !is_float(dtype);
  return kind <= sign ? dtype != DType::boolean : is_float(dtype);
}

constexpr bool accepts(kernel::Binary::Kind kind, DType dtype) {
  using enum kernel::Binary::Kind;
  if (kind <= minimum) return dtype != DType::boolean;
  if (kind <= power) return is_float(dtype);
  return kind <= bit_xor ? !is_float(dtype) : is_integer(dtype);
}

/// Whether unary_gradient reads x, and whether it reads y.
constexpr std::pair<bool, bool> needed_for_gradient(kernel::Unary::Kind kind) {
  using enum kernel::Unary::Kind;
  const bool from_y = kind == exp || kind == sqrt || kind == tanh || kind == sigmoid;
  const bool from_neither = kind == negate || kind == sign || kind == floor || kind == ceil || kind == round;
  return {!from_y && !from_neither, from_y || kind == rsqrt};
}

/// The gradient of x, given that of y = f(x).
template <Backend B>
Tensor<B> unary_gradient(kernel::Unary::Kind kind, const Op<B>& op, const Tensor<B>& gradient, const Tensor<B>& x,
                         const Tensor<B>& y) {
  using enum kernel::Unary::Kind;
  switch (kind) {
    case negate: return -gradient;
    case abs: return gradient * op.sign(x);
    case exp: return gradient * y;
    case expm1: return gradient * op.exp(x);
    case log: return gradient / x;
    case log1p: return gradient / (x + 1);
    case sqrt: return gradient / (2 * y);
    case rsqrt: return gradient * (-0.5 * y / x);
    case sin: return gradient * op.cos(x);
    case cos: return gradient * -op.sin(x);
    case tanh: return gradient * ((1 - y) * (1 + y));
    case sigmoid: return gradient * (y * (1 - y));
    case erf: return gradient * (2 * std::numbers::inv_sqrtpi * op.exp(-(x * x)));
    default: return op.zeros(gradient.shape(), gradient.dtype());  // the step functions
  }
}

/// The gradient of operand 0 or 1 of f(a, b), before it is summed over broadcast axes.
template <Backend B>
Tensor<B> binary_gradient(kernel::Binary::Kind kind, int operand, const Op<B>& op, const Tensor<B>& gradient,
                          const Saved<B>& a, const Saved<B>& b) {
  using enum kernel::Binary::Kind;
  const Saved<B>& own = operand == 0 ? a : b;
  const Saved<B>& other = operand == 0 ? b : a;
  switch (kind) {
    case add: return gradient;
    case subtract: return operand == 0 ? gradient : -gradient;
    case multiply: return gradient * *other;
    case divide: return operand == 0 ? gradient / *b : -(gradient * (*a / *b) / *b);
    case power:
      return gradient * (operand == 0 ? op.select(*b, *b * op.power(*a, *b - 1), 0)
                                      : op.select(*a, op.power(*a, *b) * op.log(*a), 0));
    default: {  // maximum and minimum, where a tie is shared equally
      const Tensor<B> wins = kind == maximum ? op.greater(*own, *other) : op.less(*own, *other);
      return op.select(wins, gradient, op.select(op.equal(*a, *b), 0.5 * gradient, 0));
    }
  }
}

}  // namespace detail

template <Backend B>
Tensor<B> Op<B>::unary(std::string_view name, UnaryKind kind, Tensor x) const {
  check(name, x);
  detail::require(detail::accepts(kind, x.dtype()), name, ": not defined for ", x);
  const auto [needs_x, needs_y] = detail::needed_for_gradient(kind);
  Tensor out = records(x) && needs_x ? empty(x.shape(), x.dtype()) : reuse(x, x.shape(), x.dtype());
  run(kernel::Unary{kind, out.array_, input(name, x)});
  return record(
      name, out, {x},
      [kind, source = Saved(needs_x ? x : Tensor()), result = Saved(needs_y ? out : Tensor())](Backward<B>& back) {
        back.add(0, detail::unary_gradient(kind, back.op, back.gradient, *source, *result));
      });
}

/// Turns a constant into a scalar, checks that the two fit together, and returns the shape they broadcast to.
template <Backend B>
Shape Op<B>::pair_up(std::string_view name, Operand& a, Operand& b) const {
  detail::require(!a.constant || !b.constant, name, ": two constants have no type; make one a tensor with `full`");
  const DType dtype = (a.constant ? b : a).tensor.dtype();
  for (Operand* operand : {&a, &b}) {
    if (operand->constant) {
      detail::require(detail::can_hold(dtype, *operand->constant), name, ": the constant ", *operand->constant,
                      " is not a value of ", (a.constant ? b : a).tensor, "; cast the tensor first");
      operand->tensor = full({}, *operand->constant, dtype);
    }
    check(name, operand->tensor);
  }
  detail::require(a.tensor.dtype() == b.tensor.dtype(), name, ": ", a.tensor, " and ", b.tensor,
                  " differ in type; cast one of them");
  if (a.tensor.shape() == b.tensor.shape() || b.tensor.rank() == 0) return a.tensor.shape();
  const auto shape = detail::common_shape(a.tensor.shape(), b.tensor.shape());
  detail::require(shape.has_value(), name, ": ", a.tensor, " and ", b.tensor, " do not broadcast together");
  return *shape;
}

template <Backend B>
Tensor<B> Op<B>::binary(std::string_view name, BinaryKind kind, Operand& a, Operand& b) const {
  const Tensor& typed = (a.constant ? b : a).tensor;
  detail::require(detail::accepts(kind, typed.dtype()) || !typed, name, ": not defined for ", typed);
  const Shape shape = pair_up(name, a, b);
  const bool keeps_operands = records(a.tensor, b.tensor) && kind != BinaryKind::add && kind != BinaryKind::subtract;
  const bool b_is_free = b.tensor.shape() == shape && b.tensor.array_.buffer.use_count() == 1;
  Tensor out = keeps_operands ? empty(shape, typed.dtype()) : reuse((b_is_free ? b : a).tensor, shape, typed.dtype());
  run(kernel::Binary{kind, out.array_, input(name, a.tensor), input(name, b.tensor)});
  if (!records(a.tensor, b.tensor)) return out;  // On scalars, preparing the rule would take longer than the kernel.
  return record(name, std::move(out), {a.tensor, b.tensor},
                [kind, shapes = std::array{a.tensor.shape(), b.tensor.shape()},
                 left = Saved(keeps_operands ? a.tensor : Tensor()),
                 right = Saved(keeps_operands ? b.tensor : Tensor())](Backward<B>& back) {
                  for (const int i : {0, 1}) {
                    if (!back.needs(i)) continue;
                    Tensor term = detail::binary_gradient(kind, i, back.op, back.gradient, left, right);
                    back.add(i, back.op.sum_to(std::move(term), shapes[i]));
                  }
                });
}

template <Backend B>
Tensor<B> Op<B>::compare(std::string_view name, CompareKind kind, Operand& a, Operand& b) const {
  Tensor out = empty(pair_up(name, a, b), DType::boolean);
  run(kernel::Compare{kind, out.array_, input(name, a.tensor), input(name, b.tensor)});
  return out;
}

template <Backend B>
Tensor<B> Op<B>::is_finite(const Tensor& x) const {
  detail::require(x && is_float(x.dtype()), "is_finite: not defined for ", x);
  return less(abs(x.detached()), std::numeric_limits<double>::infinity());
}

template <Backend B>
Tensor<B> Op<B>::logical(std::string_view name, BinaryKind kind, const Tensor& a, const Tensor& b) const {
  detail::require(detail::common_shape(a.shape(), b.shape()).has_value(), name, ": ", a, " and ", b,
                  " do not broadcast together");
  Operand left = as(name, a, DType::boolean);
  Operand right = as(name, b, DType::boolean);
  return binary(name, kind, left, right);
}

template <Backend B>
Tensor<B> Op<B>::select(const Tensor& condition, Operand if_true, Operand if_false) const {
  check("select", condition);
  if (if_true.constant && if_false.constant) if_true = full({}, *if_true.constant);
  const auto shape = detail::common_shape(condition.shape(), pair_up("select", if_true, if_false));
  const Tensor& a = if_true.tensor;
  const Tensor& b = if_false.tensor;
  detail::require(shape.has_value(), "select: the condition ", condition, " does not broadcast with ", a, " and ", b);
  const Tensor mask = as("select", condition, DType::boolean);
  Tensor out = empty(*shape, a.dtype());
  run(kernel::Select{out.array_, input("select", mask), input("select", a), input("select", b)});
  return record("select", std::move(out), {a, b},
                [saved = Saved(mask), a_shape = a.shape(), b_shape = b.shape()](Backward<B>& back) {
                  const Op& op = back.op;
                  if (back.needs(0)) back.add(0, op.sum_to(op.select(*saved, back.gradient, 0), a_shape));
                  if (back.needs(1)) back.add(1, op.sum_to(op.select(*saved, 0, back.gradient), b_shape));
                });
}

}  // namespace quern
