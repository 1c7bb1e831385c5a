// Jinja's tests and filters, with transformers' tojson. Whatever is not here is refused by name.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "quern/text/jinja/methods.hpp"

namespace quern::detail::jinja {

inline const Builtin* find_filter(std::string_view name);

namespace tests {

template <Type... Types>
Value has_type(const Call& call) {
  return Value::of_bool((call.self.is(Types) || ...));
}

template <Operator Operation>
Value compared(const Call& call) {
  return apply(call.arena, Operation, call.self, call[0]);
}

inline bool divides(const Value& divisor, const Value& value) {
  return !arithmetic(Operator::remainder, value, divisor).is_true();
}

}  // namespace tests

inline const Builtin* find_test(std::string_view name) {
  using namespace tests;
  using enum Type;
  using enum Operator;
  static constexpr Builtin table[]{
      {"defined", {}, [](const Call& c) { return Value::of_bool(c.self.is_defined()); }},
      {"undefined", {}, has_type<undefined>},
      {"none", {}, has_type<none>},
      {"string", {}, has_type<string>},
      {"mapping", {}, has_type<dictionary>},
      {"boolean", {}, has_type<boolean>},
      {"integer", {}, has_type<integer>},
      {"float", {}, has_type<real>},
      {"number", {}, has_type<boolean, integer, real>},
      {"sequence", {}, has_type<undefined, string, list, tuple, dictionary>},
      {"iterable", {}, has_type<undefined, string, list, tuple, view, generator, dictionary, loop>},
      {"callable", {}, has_type<undefined, loop, macro, function>},
      {"true", {}, [](const Call& c) { return Value::of_bool(c.self.is_same(Value::of_bool(true))); }},
      {"false", {}, [](const Call& c) { return Value::of_bool(c.self.is_same(Value::of_bool(false))); }},
      {"sameas", {"other"}, [](const Call& c) { return Value::of_bool(c.self.is_same(c[0])); }},
      {"even", {}, [](const Call& c) { return Value::of_bool(divides(Value::of_integer(2), c.self)); }},
      {"odd", {}, [](const Call& c) { return Value::of_bool(!divides(Value::of_integer(2), c.self)); }},
      {"divisibleby", {"num"}, [](const Call& c) { return Value::of_bool(divides(c[0], c.self)); }},
      {"in", {"seq"}, compared<in>},
      {"equalto", {"other"}, compared<equal>},
      {"eq", {"other"}, compared<equal>},
      {"==", {"other"}, compared<equal>},
      {"ne", {"other"}, compared<unequal>},
      {"!=", {"other"}, compared<unequal>},
      {"lessthan", {"other"}, compared<less>},
      {"lt", {"other"}, compared<less>},
      {"<", {"other"}, compared<less>},
      {"le", {"other"}, compared<at_most>},
      {"<=", {"other"}, compared<at_most>},
      {"greaterthan", {"other"}, compared<greater>},
      {"gt", {"other"}, compared<greater>},
      {">", {"other"}, compared<greater>},
      {"ge", {"other"}, compared<at_least>},
      {">=", {"other"}, compared<at_least>}};
  return find_builtin(table, name);
}

inline const Builtin& known(const Builtin* found, const char* kind, std::string_view name) {
  require(found != nullptr, "it uses the ", kind, " \"", name.substr(0, 40), "\"");
  return *found;
}

namespace filters {

/// Follows a path such as "function.name". With none, it is the item itself.
inline Value at_path(Arena& arena, Value item, const Value& path) {
  if (!path.is_string()) return path.is_null() ? item : item_of(arena, item, path);
  for (const std::string_view part : split_at(path.view(), ".")) {
    Index index = 0;
    const bool is_index = !part.empty() && std::from_chars(part.data(), part.data() + part.size(), index).ptr ==
                                               part.data() + part.size();
    item = item_of(arena, item, is_index ? Value::of_integer(index) : path.text().part(part));
  }
  return item;
}

/// What an item is sorted by.
inline Value key_of(Arena& arena, const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = at_path(arena, item, path);
  return key.is_string() && !case_sensitive.is_true() ? with_capitals(arena, key.text(), Capitals::none) : key;
}

inline Values sorted(Arena& arena, Values items, const Value& path, const Value& case_sensitive, bool reverse) {
  std::vector<std::pair<Value, std::size_t>> keys;
  for (const Value& item : items) keys.emplace_back(key_of(arena, item, path, case_sensitive), keys.size());
  std::ranges::sort(keys, [&](const auto& a, const auto& b) {
    const std::partial_ordering order = order_of(arena, a.first, b.first);
    require(order != std::partial_ordering::unordered, "it sorts something that is not a number");
    return std::is_eq(order) ? a.second < b.second : std::is_gt(order) == reverse;
  });
  Growing<Value> result;
  for (const auto& [key, place] : keys) result.push(arena, items[place]);
  return result.all();
}

inline Value sort(const Call& call) {
  return sorted(call.arena, items_of(call.arena, call.self), call[2], call[1], call[0].is_true());
}

inline Value sort_dictionary(const Call& call) {
  const Value place = Value::of_integer(call[1].is_defined() && call[1].view() == "value" ? 1 : 0);
  return sorted(call.arena, methods::pairs_of(call.arena, call.self), place, call[0], call[2].is_true());
}

template <bool Largest>
Value extreme(const Call& call) {
  const Values all = sorted(call.arena, items_of(call.arena, call.self), call[1], call[0], Largest);
  return all.empty() ? Value() : all[0];
}

inline Value unique(const Call& call) {
  Growing<Value> keys, kept;
  for (const Value& item : items_of(call.arena, call.self)) {
    const Value key = key_of(call.arena, item, call[1], call[0]);
    if (contains(call.arena, Values(keys.all()), key)) continue;
    keys.push(call.arena, key);
    kept.push(call.arena, item);
  }
  return {kept.all(), Type::generator};
}

/// map and the selections take anything false for an empty list.
inline Values items_if_true(const Call& call) {
  return call.self.is_true() ? items_of(call.arena, call.self) : Values();
}

template <bool ByAttribute, bool Keeps>
Value selected(const Call& call) {
  require(!ByAttribute || !call.positional.empty(), "it selects by no attribute");
  const Values test = call.positional.subspan(ByAttribute ? 1 : 0);
  Growing<Value> kept;
  for (const Value& item : items_if_true(call)) {
    Value verdict = ByAttribute ? at_path(call.arena, item, call[0]) : item;
    if (!test.empty()) {
      const std::string_view name = test[0].view();
      verdict = Call{call.arena, verdict, test.subspan(1), call.named}.run(known(find_test(name), "test", name));
    }
    if (verdict.is_true() == Keeps) kept.push(call.arena, item);
  }
  return {kept.all(), Type::generator};
}

inline Value map(const Call& call) {
  Growing<Value> results;
  for (const Value& item : items_if_true(call)) {
    if (call.positional.empty()) {
      const Value found = at_path(call.arena, item, call.keyword("attribute")), otherwise = call.keyword("default");
      results.push(call.arena, found.is_defined() || otherwise.is_null() ? found : otherwise);
    } else {
      const Builtin& filter = known(find_filter(call[0].view()), "filter", call[0].view());
      results.push(call.arena, Call{call.arena, item, call.positional.subspan(1), call.named}.run(filter));
    }
  }
  return {results.all(), Type::generator};
}

inline Value join(const Call& call) {
  Growing<Value> items;
  for (const Value& item : items_of(call.arena, call.self)) items.push(call.arena, at_path(call.arena, item, call[1]));
  return methods::join(call.arena, items.all(), str_of(call.arena, call[0]));
}

inline Value sum(const Call& call) {
  Value total = call[1].is_defined() ? call[1] : Value::of_integer(0);
  for (const Value& item : items_of(call.arena, call.self))
    total = apply(call.arena, Operator::add, total, at_path(call.arena, item, call[0]));
  return total;
}

template <bool First>
Value end_item(const Call& call) {
  const Values items = items_of(call.arena, call.self);
  return items.empty() ? Value() : First ? items.front() : items.back();
}

inline Value reverse(const Call& call) {
  const Value whole = call.self.is_string() ? call.self : Value(items_of(call.arena, call.self), Type::list);
  const Value reversed = slice_of(call.arena, whole, Value::none(), Value::none(), Value::of_integer(-1));
  return reversed.is_string() ? reversed : Value(reversed.items(), Type::generator);
}

inline Value items(const Call& call) {
  return {call.self.is_defined() ? Values(methods::pairs_of(call.arena, call.self)) : Values(), Type::generator};
}

inline Value or_default(const Call& call) {
  if (call.self.is_defined() && (!call[1].is_true() || call.self.is_true())) return call.self;
  return call.positional.empty() && !call[0].is_defined() ? Text() : call[0];
}

/// A width or a string, as the filters indent and tojson take it.
inline std::string indentation(const Value& given) {
  require(given.is_string() ? given.text().size <= 256 : given.integer() <= 256, "it indents too far");
  return given.is_string() ? std::string(given.view()) : std::string(std::max<Index>(given.integer(), 0), ' ');
}

inline Value indent(const Call& call) {
  const std::string margin = call[0].is_defined() ? indentation(call[0]) : "    ";
  const Values lines =
      methods::split_lines({call.arena, TextBuilder(call.arena, call.self.text()).add("\n").text()}).items();
  TextBuilder out(call.arena);
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    const bool is_indented = is_first ? call[1].is_true() : line.is_true() || call[2].is_true();
    out.add(is_first ? "" : "\n").add(is_indented ? margin : "").add(line.text());
  }
  return {out.text(), call.self.is_markup()};
}

inline Value to_json(const Call& call) {
  JsonStyle style{.only_ascii = call[0].is_true(), .sorts_keys = call[3].is_true(), .is_indented = !call[1].is_null()};
  if (style.is_indented) {
    style.indent = indentation(call[1]);
    style.comma = ",";
  }
  if (!call[2].is_null()) {
    style.comma = element_of(call.arena, call[2], 0).view();
    style.colon = element_of(call.arena, call[2], 1).view();
  }
  TextBuilder out(call.arena);
  add_json(out, call.self, style);
  return out.text();
}

inline std::optional<double> number_in(const Value& value) {
  require(value.is_defined(), "it takes something undefined for a number");
  if (!value.is_string()) return value.is_number() ? std::optional(value.real()) : std::nullopt;
  std::istringstream stream{std::string(strip(value.view()))};
  stream.imbue(std::locale::classic());
  double number = 0;
  return stream >> number && stream.eof() ? std::optional(number) : std::nullopt;
}

template <bool Whole>
Value to_number(const Call& call) {
  const std::optional<double> number = number_in(call.self);
  if (!number && call[0].is_defined()) return call[0];
  require(!Whole || std::abs(number.value_or(0)) < 0x1p53, "it computes with too large a number");
  return Whole ? Value::of_integer(static_cast<Index>(number.value_or(0))) : Value::of_real(number.value_or(0));
}

inline Value absolute(const Call& call) {
  return arithmetic(Operator::multiply, call.self, Value::of_integer(call.self.real() < 0 ? -1 : 1));
}

inline Value length(const Call& call) { return Value::of_integer(length_of(call.arena, call.self)); }
inline Value escape(const Call& call) { return {markup_of(call.arena, call.self), true}; }

}  // namespace filters

inline const Builtin* find_filter(std::string_view name) {
  using namespace filters;
  using methods::recased;
  constexpr std::string_view any = Builtin::any_arguments;
  static constexpr Builtin table[]{
      {"abs", {}, absolute},
      {"capitalize", {}, recased<Capitals::first>},
      {"count", {}, length},
      {"d", {"default_value", "boolean"}, or_default},
      {"default", {"default_value", "boolean"}, or_default},
      {"dictsort", {"case_sensitive", "by", "reverse"}, sort_dictionary},
      {"e", {}, escape},
      {"escape", {}, escape},
      {"first", {}, end_item<true>},
      {"float", {"default"}, to_number<false>},
      {"format",
       {any},
       [](const Call& c) { return percent_formatted(c.arena, str_of(c.arena, c.self), c.positional); }},
      {"indent", {"width", "first", "blank"}, indent},
      {"int", {"default"}, to_number<true>},
      {"items", {}, items},
      {"join", {"d", "attribute"}, join},
      {"last", {}, end_item<false>},
      {"length", {}, length},
      {"list", {}, [](const Call& c) { return Value(items_of(c.arena, c.self)); }},
      {"lower", {}, recased<Capitals::none>},
      {"map", {any}, map},
      {"max", {"case_sensitive", "attribute"}, extreme<true>},
      {"min", {"case_sensitive", "attribute"}, extreme<false>},
      {"reject", {any}, selected<false, false>},
      {"rejectattr", {any}, selected<true, false>},
      {"replace", {"old", "new", "count"}, methods::replace},
      {"reverse", {}, reverse},
      {"safe", {}, [](const Call& c) { return Value(str_of(c.arena, c.self), true); }},
      {"select", {any}, selected<false, true>},
      {"selectattr", {any}, selected<true, true>},
      {"sort", {"reverse", "case_sensitive", "attribute"}, sort},
      {"string", {}, [](const Call& c) { return Value(str_of(c.arena, c.self), c.self.is_markup()); }},
      {"sum", {"attribute", "start"}, sum},
      {"title", {}, recased<Capitals::after_space>},
      {"tojson", {"ensure_ascii", "indent", "separators", "sort_keys"}, to_json},
      {"trim", {"chars"}, methods::stripped<true, true>},
      {"unique", {"case_sensitive", "attribute"}, unique},
      {"upper", {}, recased<Capitals::all>}};
  return find_builtin(table, name);
}

}  // namespace quern::detail::jinja
