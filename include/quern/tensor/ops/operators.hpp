// The arithmetic and comparison operators of tensors.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "quern/tensor/ops/interface.hpp"

namespace quern {

/// The booleans that a comparison operator gives. `if (a < b)` does not compile, since it would only ask whether the
/// tensor is defined; use `item`.
template <Backend B>
struct Comparison : Tensor<B> {
  Comparison(Tensor<B> booleans) : Tensor<B>(std::move(booleans)) {}
  explicit operator bool() const = delete;
};

namespace detail {

template <class T>
inline constexpr bool is_tensor = false;
template <Backend B>
inline constexpr bool is_tensor<Tensor<B>> = true;
template <Backend B>
inline constexpr bool is_tensor<Comparison<B>> = true;

/// Two tensors, or a tensor and a number.
template <class L, class R>
concept ArithmeticPair =
    (is_tensor<L> && (std::derived_from<L, R> || std::derived_from<R, L> || std::is_arithmetic_v<R>)) ||
    (std::is_arithmetic_v<L> && is_tensor<R>);

template <class L, ArithmeticPair<L> R>
auto op_of(const L& left, const R& right) {
  if constexpr (is_tensor<L>) {
    return Op(left.backend());
  } else {
    return Op(right.backend());
  }
}

/// The left side of a compound assignment. It is moved, so that its memory can be reused, unless the op may throw.
template <Backend B, ArithmeticPair<Tensor<B>> R>
Tensor<B> given_up(Tensor<B>& left, const R& right) {
  bool fits = is_float(left.dtype());
  if constexpr (is_tensor<R>) {
    fits = fits && right && &right.backend() == &left.backend() && right.dtype() == left.dtype() &&
           right.shape() == left.shape();
  }
  return fits ? std::exchange(left, {}) : left;
}

}  // namespace detail

template <class L, detail::ArithmeticPair<L> R>
auto operator+(L left, R right) {
  const auto op = detail::op_of(left, right);
  return op.add(std::move(left), std::move(right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator-(L left, R right) {
  const auto op = detail::op_of(left, right);
  return op.subtract(std::move(left), std::move(right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator*(L left, R right) {
  const auto op = detail::op_of(left, right);
  return op.multiply(std::move(left), std::move(right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator/(L left, R right) {
  const auto op = detail::op_of(left, right);
  return op.divide(std::move(left), std::move(right));
}

template <Backend B>
Tensor<B> operator-(Tensor<B> x) {
  const Op<B> op(x.backend());
  return op.negate(std::move(x));
}

/// `x += y` is `x = x + y`, so it is on the tape, and other handles to the elements do not see a change.
template <Backend B, detail::ArithmeticPair<Tensor<B>> R>
Tensor<B>& operator+=(Tensor<B>& left, R right) {
  Tensor<B> own = detail::given_up(left, right);
  left = std::move(own) + std::move(right);
  return left;
}

template <Backend B, detail::ArithmeticPair<Tensor<B>> R>
Tensor<B>& operator-=(Tensor<B>& left, R right) {
  Tensor<B> own = detail::given_up(left, right);
  left = std::move(own) - std::move(right);
  return left;
}

template <Backend B, detail::ArithmeticPair<Tensor<B>> R>
Tensor<B>& operator*=(Tensor<B>& left, R right) {
  Tensor<B> own = detail::given_up(left, right);
  left = std::move(own) * std::move(right);
  return left;
}

template <Backend B, detail::ArithmeticPair<Tensor<B>> R>
Tensor<B>& operator/=(Tensor<B>& left, R right) {
  Tensor<B> own = detail::given_up(left, right);
  left = std::move(own) / std::move(right);
  return left;
}

template <class L, detail::ArithmeticPair<L> R>
auto operator==(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).equal(left, right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator!=(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).not_equal(left, right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator<(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).less(left, right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator<=(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).less_equal(left, right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator>(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).greater(left, right));
}

template <class L, detail::ArithmeticPair<L> R>
auto operator>=(const L& left, const R& right) {
  return Comparison(detail::op_of(left, right).greater_equal(left, right));
}

}  // namespace quern
