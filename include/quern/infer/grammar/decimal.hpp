// Numbers as exact decimal digits, and the ranges that a schema's bounds make of them.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <compare>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>

#include "quern/core/error.hpp"

namespace quern::detail::grammar {

struct Decimal {
  bool is_negative = false;  ///< never for zero
  std::string whole = "0";
  std::string fraction{};  ///< with no trailing zeros

  /// The text has no exponent, and no spare zeros.
  static Decimal parse(std::string_view text) {
    const bool has_sign = text.starts_with('-');
    text.remove_prefix(has_sign ? 1 : 0);
    const std::size_t point = std::min(text.find('.'), text.size());
    return {has_sign && text != "0", std::string(text.substr(0, point)),
            std::string(text.substr(std::min(point + 1, text.size())))};
  }

  /// The fewest digits that are read back as this finite value.
  static Decimal of(double value) {
    std::array<char, 400> text{};
    char* end = std::to_chars(text.data(), text.data() + text.size(), value, std::chars_format::fixed).ptr;
    return parse({text.data(), end});
  }

  std::string text() const { return (is_negative ? "-" : "") + whole + (fraction.empty() ? "" : ".") + fraction; }

  Decimal negated() const { return {!is_negative && *this != Decimal(), whole, fraction}; }

  friend bool operator==(const Decimal&, const Decimal&) = default;
  friend std::strong_ordering operator<=>(const Decimal& left, const Decimal& right) {
    if (left.is_negative != right.is_negative) return right.is_negative <=> left.is_negative;
    const Decimal &a = left.is_negative ? right : left, &b = left.is_negative ? left : right;
    if (a.whole.size() != b.whole.size()) return a.whole.size() <=> b.whole.size();
    return a.whole != b.whole ? a.whole <=> b.whole : a.fraction <=> b.fraction;
  }
};

struct Bound {
  Decimal value{};
  bool is_exclusive = false;

  friend std::strong_ordering operator<=>(const Bound&, const Bound&) = default;
};

struct NumberRange {
  static constexpr std::uint32_t largest_divisor = 1000;

  std::optional<Bound> low{}, high{};
  std::uint32_t divisor = 0;  ///< 0 for none; any other allows only integers

  void raise_to(const Bound& bound) {
    if (!low || bound.value > low->value || (bound.value == low->value && bound.is_exclusive)) low = bound;
  }

  void lower_to(const Bound& bound) {
    if (!high || bound.value < high->value || (bound.value == high->value && bound.is_exclusive)) high = bound;
  }

  void narrow(const NumberRange& other) {
    if (other.low) raise_to(*other.low);
    if (other.high) lower_to(*other.high);
    if (other.divisor != 0) divisor = std::lcm(std::max(divisor, 1U), other.divisor);
    require(divisor <= largest_divisor, "its values of multipleOf have no common multiple up to ", largest_divisor);
  }

  bool are_bounds_crossed() const {
    if (!low || !high) return false;
    return low->value > high->value || (low->value == high->value && (low->is_exclusive || high->is_exclusive));
  }

  bool contains(const Decimal& number) const {
    NumberRange only = *this;
    only.narrow({Bound{number}, Bound{number}});
    if (only.are_bounds_crossed()) return false;
    if (divisor == 0) return true;
    std::uint32_t remainder = 0;
    for (const char digit : number.whole) remainder = (remainder * 10 + (digit - '0')) % divisor;
    return remainder == 0 && number.fraction.empty();
  }

  friend std::strong_ordering operator<=>(const NumberRange&, const NumberRange&) = default;
};

}  // namespace quern::detail::grammar
