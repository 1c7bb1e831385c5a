// Python's operators, indices and slices.
#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <string_view>

#include "quern/text/jinja/printing.hpp"

namespace quern::detail::jinja {

enum class Operator : std::uint8_t {
  equal,
  unequal,
  less,
  at_most,
  greater,
  at_least,
  in,
  not_in,
  add,
  subtract,
  concatenate,
  multiply,
  divide,
  floor_divide,
  remainder,
  power
};

inline Index count_characters(std::string_view text) {
  Index count = 0;
  for (std::size_t at = 0; at < text.size(); at += utf8::character_at(text, at).size) ++count;
  return count;
}

/// The text without so many of its first characters.
inline std::string_view skip_characters(std::string_view text, Index count) {
  while (count-- > 0 && !text.empty()) text.remove_prefix(utf8::character_at(text, 0).size);
  return text;
}

inline Index length_of(Arena& arena, const Value& value) {
  require(!value.is(Type::generator), "it takes the length of a generator");
  if (value.is(Type::dictionary)) return std::ssize(value.entries());
  if (!value.is_string()) return std::ssize(items_of(arena, value));
  arena.spend_on_bytes(value.text().size);
  return count_characters(value.view());
}

/// Pays for the worst case of looking for one text in another.
inline void spend_on_search(Arena& arena, std::string_view text, std::string_view sought) {
  arena.spend_on_bytes(text.size() * (1 + sought.size() / 64));
}

inline std::partial_ordering order_of(Arena& arena, const Value& left, const Value& right, int depth = 0) {
  arena.spend(1);
  if (left.is_whole() && right.is_whole()) return left.integer() <=> right.integer();
  if (left.is_number() && right.is_number()) return left.real() <=> right.real();
  require(left.type() == right.type() && (left.is_string() || left.is_indexed()), "it compares ", left.type_name(),
          " with ", right.type_name());
  if (left.is_string()) {
    arena.spend_on_bytes(std::min(left.text().size, right.text().size));
    return left.view().compare(right.view()) <=> 0;
  }
  const auto same = [&](const Value& a, const Value& b) { return are_equal(arena, a, b); };
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items(), same);
  if (a == left.items().end() || b == right.items().end()) return left.items().size() <=> right.items().size();
  return order_of(arena, *a, *b, deeper(depth));
}

inline const Value* find_entry(Arena& arena, const Value& dictionary, const Value& key) {
  for (const Entry& entry : dictionary.entries()) {
    if (are_equal(arena, entry.key, key)) return &entry.value;
  }
  return nullptr;
}

inline bool contains(Arena& arena, const Value& container, const Value& item) {
  if (container.is(Type::dictionary)) return find_entry(arena, container, item) != nullptr;
  if (container.is_string()) {
    spend_on_search(arena, container.view(), item.view());
    return container.view().find(item.view()) != std::string_view::npos;
  }
  return std::ranges::any_of(items_of(arena, container), [&](const Value& one) { return are_equal(arena, one, item); });
}

inline Value slice_of(Arena& arena, const Value& container, const Value& start, const Value& stop, const Value& step) {
  require(container.is_string() || container.is_indexed(), "it slices ", container.type_name());
  const Index size = length_of(arena, container);
  const Index stride = step.is(Type::none) ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  require(stride != 0, "it has a slice with a step of 0");
  const Index back = stride < 0 ? 1 : 0;
  const auto bound = [&](const Value& given, bool at_end) {
    if (given.is(Type::none)) return (at_end ? size : 0) - back;
    return std::clamp(given.integer() + (given.integer() < 0 ? size : 0), -back, size - back);
  };
  const Index first = bound(start, stride < 0), end = bound(stop, stride > 0), count = std::max<Index>(end - first, 0);
  if (stride == 1 && container.is_indexed()) return {container.items().subspan(first, count), container.type()};
  if (stride == 1) {
    const std::string_view rest = skip_characters(container.view(), first);
    return {container.text().part(rest.substr(0, rest.size() - skip_characters(rest, count).size())),
            container.is_markup()};
  }
  const Values items = items_of(arena, container);
  Growing<Value> taken;
  for (Index at = first; stride > 0 ? at < end : at > end; at += stride) taken.push(arena, items[at]);
  if (container.is_indexed()) return {taken.all(), container.type()};
  TextBuilder out(arena);
  for (const Value& character : taken.all()) out.add(character.text());
  return {out.text(), container.is_markup()};
}

/// Undefined if the index is out of range.
inline Value element_of(Arena& arena, const Value& sequence, Index index) {
  const Index size = length_of(arena, sequence), at = index < 0 ? index + size : index;
  if (at < 0 || at >= size) return {};
  if (!sequence.is_string()) return sequence.items()[at];
  return slice_of(arena, sequence, Value::of_integer(at), Value::of_integer(at + 1), Value::none());
}

/// `format % arguments`, for %s, %d and %%.
inline Value percent_formatted(Arena& arena, const Text& format, Values arguments) {
  TextBuilder out(arena);
  std::string_view rest = format.view();
  for (std::size_t at = rest.find('%'); at != std::string_view::npos; at = rest.find('%')) {
    const std::string_view code = rest.substr(at, 2);
    out.add(format.part(rest.substr(0, code == "%%" ? at + 1 : at)));
    rest.remove_prefix(at + code.size());
    if (code == "%%") continue;
    require(!arguments.empty() && (code == "%s" || (code == "%d" && arguments[0].is(Type::integer))),
            "it uses the format \"", code, "\"");
    add_str(out, arguments[0]);
    arguments = arguments.subspan(1);
  }
  require(arguments.empty(), "it formats more values than it has places for");
  return out.add(format.part(rest)).text();
}

inline Value joined(Arena& arena, const Value& left, const Value& right) {
  if (left.is_markup() || right.is_markup()) {
    const Text end = markup_of(arena, right);
    return {TextBuilder(arena, markup_of(arena, left)).add(end).text(), true};
  }
  if (left.is_string()) return TextBuilder(arena, left.text()).add(right.text()).text();
  Growing<Value> both;
  both.append(arena, left.items());
  both.append(arena, right.items());
  return {both.all(), left.type()};
}

inline Value repeated(Arena& arena, const Value& sequence, Index times) {
  TextBuilder text(arena);
  Growing<Value> items;
  for (; times > 0; --times) {
    arena.spend(1);
    sequence.is_string() ? void(text.add(sequence.text())) : items.append(arena, sequence.items());
  }
  return sequence.is_string() ? Value(text.text(), sequence.is_markup()) : Value(items.all(), sequence.type());
}

inline Value arithmetic(Operator operation, const Value& left, const Value& right) {
  using enum Operator;
  const double a = left.real(), b = right.real();
  require(b != 0 || operation < divide || operation == power, "it divides by zero");
  const auto modulo = [&] {
    const double rest = std::fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  };
  const double result = operation == add         ? a + b
                        : operation == subtract  ? a - b
                        : operation == multiply  ? a * b
                        : operation == divide    ? a / b
                        : operation == power     ? std::pow(a, b)
                        : operation == remainder ? modulo()
                                                 : std::round((a - modulo()) / b);
  if (!left.is_whole() || !right.is_whole() || operation == divide || (operation == power && b < 0))
    return Value::of_real(result);
  constexpr double exact = 0x1p53;
  require(std::abs(a) < exact && std::abs(b) < exact && std::abs(result) < exact,
          "it computes with too large a number");
  return Value::of_integer(static_cast<Index>(result));
}

inline Value apply(Arena& arena, Operator operation, const Value& left, const Value& right) {
  using enum Operator;
  const auto is_sequence = [](const Value& value) { return value.is_string() || value.is_indexed(); };
  switch (operation) {
    case equal: return Value::of_bool(are_equal(arena, left, right));
    case unequal: return Value::of_bool(!are_equal(arena, left, right));
    case less: return Value::of_bool(std::is_lt(order_of(arena, left, right)));
    case at_most: return Value::of_bool(std::is_lteq(order_of(arena, left, right)));
    case greater: return Value::of_bool(std::is_gt(order_of(arena, left, right)));
    case at_least: return Value::of_bool(std::is_gteq(order_of(arena, left, right)));
    case in: return Value::of_bool(contains(arena, right, left));
    case not_in: return Value::of_bool(!contains(arena, right, left));
    case concatenate: return joined(arena, str_of(arena, left), str_of(arena, right));
    default: break;
  }
  if (operation == add && (is_sequence(left) || is_sequence(right))) {
    if (left.type() != right.type()) fail("it adds ", right.type_name(), " to ", left.type_name());
    return joined(arena, left, right);
  }
  if (operation == multiply && is_sequence(left)) return repeated(arena, left, right.integer());
  if (operation == multiply && is_sequence(right)) return repeated(arena, right, left.integer());
  if (operation == remainder && left.is_string())
    return percent_formatted(arena, left.text(), right.is(Type::tuple) ? right.items() : Values(&right, 1));
  return arithmetic(operation, left, right);
}

}  // namespace quern::detail::jinja
