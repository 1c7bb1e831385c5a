// The automaton of the spellings of the numbers in a range. It compares digits with those of the bounds as they come.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "quern/infer/grammar/decimal.hpp"
#include "quern/infer/grammar/dfa.hpp"

namespace quern::detail::grammar {

class NumberSpeller {
 public:
  /// The digits are limited, so that a model cannot write them without end.
  static Dfa dfa_of(const NumberRange& range, Budget& budget) {
    constexpr std::size_t int64_digits = 18, uint64_digits = 20, fraction_digits = 20, double_digits = 345;
    const auto digits_of = [](const std::optional<Bound>& bound) { return bound ? bound->value.whole.size() : 0; };
    const std::size_t in_bounds = std::max(digits_of(range.low), digits_of(range.high));
    Dfa dfa = NumberSpeller(range, std::clamp(in_bounds, int64_digits, uint64_digits), fraction_digits).build(budget);
    return dfa.states.empty() ? NumberSpeller(range, in_bounds + 1, double_digits).build(budget) : dfa;
  }

 private:
  enum class Part : std::uint8_t { start, whole, lone_zero, fraction, exponent_sign, exponent };

  struct Place {
    Part part = Part::start;
    bool is_negative = false;
    std::size_t digits = 0;       // of this part
    int to_low = 0, to_high = 0;  // the sign of the first difference from each bound's digits
    std::uint32_t remainder = 0;

    friend std::strong_ordering operator<=>(const Place&, const Place&) = default;
  };

  NumberSpeller(const NumberRange& range, std::size_t whole_digits, std::size_t fraction_digits)
      : divisor_(range.divisor),
        has_exponent_(range == NumberRange()),
        whole_digits_(whole_digits),
        fraction_digits_(fraction_digits) {
    magnitudes_[0] = range;
    magnitudes_[0].raise_to({});
    magnitudes_[1].raise_to({.is_exclusive = true});  // which rules out -0
    if (range.high) magnitudes_[1].raise_to({range.high->value.negated(), range.high->is_exclusive});
    if (range.low) magnitudes_[1].lower_to({range.low->value.negated(), range.low->is_exclusive});
  }

  Dfa build(Budget& budget) const {
    DfaBuilder<Place> builder({}, budget);
    return builder.build([&](const Place& place) {
      for (const char symbol : std::string_view("+-.0123456789Ee")) {
        if (const std::optional<Place> next = after(place, symbol)) builder.add_edge(symbol, symbol, *next);
      }
      return accepts(place);
    });
  }

  const NumberRange& range_at(const Place& place) const { return magnitudes_[place.is_negative ? 1 : 0]; }

  std::optional<Place> after(Place place, char symbol) const {
    const bool is_digit = symbol >= '0' && symbol <= '9';
    if (place.part == Part::exponent_sign && (symbol == '+' || symbol == '-')) return Place{Part::exponent};
    if (place.part >= Part::exponent_sign) {
      if (!is_digit || place.digits == 2) return std::nullopt;  // Two digits cannot overflow a double.
      return Place{.part = Part::exponent, .digits = place.digits + 1};
    }
    if (is_digit) return after_digit(place, symbol);
    if (symbol == '-' && place.part == Part::start) return Place{Part::whole, true};
    if ((symbol | 0x20) == 'e' && has_exponent_ && accepts(place)) return Place{Part::exponent_sign};
    // With more whole digits, a double could round a fraction across a bound.
    const bool may_have_fraction = divisor_ == 0 && place.digits > 0 && place.digits <= 15;
    if (symbol == '.' && place.part != Part::fraction && may_have_fraction) return at_point(place);
    return std::nullopt;
  }

  std::optional<Place> after_digit(Place place, char digit) const {
    const NumberRange& range = range_at(place);
    const bool is_fraction = place.part == Part::fraction;
    if (range.are_bounds_crossed() || place.part == Part::lone_zero) return std::nullopt;
    if (place.digits == (is_fraction ? fraction_digits_ : whole_digits_)) return std::nullopt;
    const auto compared = [&](int order, const Decimal& bound) {
      const std::string_view digits = is_fraction ? bound.fraction : bound.whole;
      if (!is_fraction && place.digits >= digits.size()) return 1;
      return order != 0 ? order
                        : std::clamp(digit - (place.digits < digits.size() ? digits[place.digits] : '0'), -1, 1);
    };
    place.to_low = compared(place.to_low, range.low->value);
    if (range.high) place.to_high = compared(place.to_high, range.high->value);
    if (range.high && !is_fraction && place.digits == range.high->value.whole.size()) return std::nullopt;
    if (!is_fraction) place.part = place.digits == 0 && digit == '0' ? Part::lone_zero : Part::whole;
    if (divisor_ != 0) place.remainder = (place.remainder * 10 + (digit - '0')) % divisor_;
    ++place.digits;
    return place;
  }

  /// A whole part with fewer digits is smaller, whatever they are.
  Place at_point(Place place) const {
    const NumberRange& range = range_at(place);
    if (place.digits < range.low->value.whole.size()) place.to_low = -1;
    if (range.high && place.digits < range.high->value.whole.size()) place.to_high = -1;
    place.part = Part::fraction;
    place.digits = 0;
    return place;
  }

  bool accepts(Place place) const {
    if (place.digits == 0 || place.remainder != 0) return false;
    if (place.part == Part::exponent) return true;
    if (place.part != Part::fraction) place = at_point(place);
    const auto is_inside = [&](int order, const Bound& bound, int inward) {
      if (order == 0 && place.digits < bound.value.fraction.size()) order = -1;
      return order == inward || (order == 0 && !bound.is_exclusive);
    };
    const NumberRange& range = range_at(place);
    return is_inside(place.to_low, *range.low, 1) && (!range.high || is_inside(place.to_high, *range.high, -1));
  }

  std::array<NumberRange, 2> magnitudes_;  // of the numbers without a minus sign, and with one
  std::uint32_t divisor_;
  bool has_exponent_;
  std::size_t whole_digits_, fraction_digits_;
};

}  // namespace quern::detail::grammar
