// What a schema says without alternatives or references, and the exact intersection of two such shapes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/index.hpp"
#include "quern/infer/grammar/decimal.hpp"
#include "quern/infer/grammar/dfa.hpp"
#include "quern/io/utf8.hpp"

namespace quern::detail::grammar {

/// The numbers of the subschemas that a value must all satisfy. They stay numbers because they may be recursive.
using Conjunction = std::vector<std::uint32_t>;

namespace types {

inline constexpr unsigned null = 1, boolean = 2, integer = 4, fraction = 8, string = 16, array = 32, object = 64;
inline constexpr unsigned number = integer | fraction, scalar = null | boolean | number | string;
inline constexpr unsigned any = scalar | array | object;

}  // namespace types

struct Scalar {
  unsigned type = types::null;
  std::string text;  ///< a string's content, or else the value's spelling

  friend std::strong_ordering operator<=>(const Scalar&, const Scalar&) = default;
};

struct Counts {
  static constexpr Index unbounded = std::numeric_limits<Index>::max();

  Index least = 0, most = unbounded;

  bool is_empty() const { return least > most; }
  void narrow(const Counts& other) { *this = {std::max(least, other.least), std::min(most, other.most)}; }

  friend std::strong_ordering operator<=>(const Counts&, const Counts&) = default;
};

inline std::u32string codes_of(std::string_view text) {
  std::u32string codes;
  for (std::size_t at = 0; at < text.size();) {
    const utf8::Character character = utf8::character_at(text, at);
    codes += character.code;
    at += character.size;
  }
  return codes;
}

struct Shape {
  struct Property {
    std::string_view name;
    Conjunction value;
  };

  unsigned allowed = types::any;
  std::shared_ptr<const std::set<Scalar>> scalars{};  ///< if given, the value is one of them

  NumberRange numbers{};

  Counts length{};
  std::vector<const Dfa*> patterns{};
  Index longest_of_format = Counts::unbounded;  ///< like a pattern, it may be stricter than a validator

  Counts item_count{};
  std::vector<Conjunction> first_items{};
  Conjunction other_items{};

  std::vector<Property> properties{};
  Conjunction other_properties{};
  std::vector<std::string_view> required{};
  bool lists_properties = false, invites_other_properties = false;

  unsigned described = 0;  ///< the types that some keyword is about

  /// A schema that has `properties` and no `type` allows a number too, but its author means an object.
  unsigned generated() const { return allowed == types::any && described != 0 ? described : allowed; }

  const Conjunction& item(std::size_t index) const {
    return index < first_items.size() ? first_items[index] : other_items;
  }

  bool lists(std::string_view name) const {
    return std::ranges::find(properties, name, &Property::name) != properties.end();
  }

  const Conjunction& property(std::string_view name) const {
    const auto found = std::ranges::find(properties, name, &Property::name);
    return found != properties.end() ? found->value : other_properties;
  }

  bool matches(std::string_view text) const {
    const std::u32string codes = codes_of(text);
    return std::ssize(codes) <= longest_of_format &&
           std::ranges::all_of(patterns, [&](const Dfa* pattern) { return pattern->accepts(codes); });
  }

  /// Whether the value passes every keyword other than `pattern` and `format`.
  bool may_hold(const Scalar& value) const {
    if ((allowed & value.type) == 0 || (scalars && !scalars->contains(value))) return false;
    if ((value.type & types::number) != 0) return numbers.contains(Decimal::parse(value.text));
    const Index size = std::ssize(codes_of(value.text));
    return value.type != types::string || (size >= length.least && size <= length.most);
  }
};

/// The members of both, once each and in their order.
template <std::equality_comparable T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second, Budget& budget) {
  budget.spend(8 + (first.size() + 2) * (second.size() + 2));
  const std::size_t size = first.size();
  for (const T& member : second) {
    if (std::find(first.begin(), first.begin() + size, member) == first.begin() + size) first.push_back(member);
  }
  return first;
}

inline std::shared_ptr<const std::set<Scalar>> common_scalars(const Shape& left, const Shape& right, Budget& budget) {
  if (!left.scalars || !right.scalars) return left.scalars ? left.scalars : right.scalars;
  std::set<Scalar> common;
  for (const Scalar& value : *left.scalars) {
    budget.spend(16 + value.text.size());
    if (right.scalars->contains(value)) common.insert(value);
  }
  return std::make_shared<const std::set<Scalar>>(std::move(common));
}

/// The left one's properties come first.
inline Shape intersection(const Shape& left, const Shape& right, Budget& budget) {
  budget.spend(128 + 2 * left.properties.size() * right.properties.size());
  Shape both{left.allowed & right.allowed, common_scalars(left, right, budget), left.numbers, left.length};
  both.numbers.narrow(right.numbers);
  both.length.narrow(right.length);
  both.patterns = joined(left.patterns, right.patterns, budget);
  both.longest_of_format = std::min(left.longest_of_format, right.longest_of_format);

  both.item_count = left.item_count;
  both.item_count.narrow(right.item_count);
  for (std::size_t index = 0; index < std::max(left.first_items.size(), right.first_items.size()); ++index)
    both.first_items.push_back(joined(left.item(index), right.item(index), budget));
  both.other_items = joined(left.other_items, right.other_items, budget);

  for (const auto& [name, value] : left.properties)
    both.properties.push_back({name, joined(value, right.property(name), budget)});
  for (const auto& [name, value] : right.properties) {
    if (!left.lists(name)) both.properties.push_back({name, joined(left.other_properties, value, budget)});
  }
  both.other_properties = joined(left.other_properties, right.other_properties, budget);
  both.required = joined(left.required, right.required, budget);
  both.lists_properties = left.lists_properties || right.lists_properties;
  both.invites_other_properties = left.invites_other_properties || right.invites_other_properties;
  both.described = left.described | right.described;
  return both;
}

}  // namespace quern::detail::grammar
