// Jinja's operators, tests and filters, on JSON values. Whatever is not here is refused by name.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/io/json.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::jinja {

using Arguments = std::vector<Json>;

inline Json undefined() { return Json::value_t::discarded; }
inline Json argument(const Arguments& all, std::size_t index) { return index < all.size() ? all[index] : undefined(); }

/// A value's weight is its bytes of text, and so much more for itself and each of its elements.
inline constexpr Index element_weight = 16, max_weight = 1 << 16;

inline void check_weight(Index weight) { require(weight <= max_weight, "it writes too much"); }

/// Refuses a value that is too large or too deep.
inline Index weight_of(const Json& value, int depth = 0) {
  require(depth <= max_json_depth, "it has a value that is nested too deeply");
  Index weight = element_weight + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) : 0);
  for (auto item = value.begin(); value.is_structured() && item != value.end(); ++item) {
    weight += weight_of(*item, depth + 1) + (value.is_object() ? std::ssize(item.key()) : 0);
  }
  check_weight(weight);
  return weight;
}

inline bool is_true(const Json& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  if (value.is_boolean()) return value.get<bool>();
  return value.is_number() ? value.get<Index>() != 0 : value.is_structured() && !value.empty();
}

inline std::string text_of(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return is_true(value) ? "True" : "False";
  return value.is_discarded() ? "" : value.is_null() ? "None" : print_json(value);
}

/// Small enough that no operator overflows.
inline Index integer_of(const Json& value) {
  const bool fits = value.is_number() && value.get<Index>() > -(1 << 20) && value.get<Index>() < 1 << 20;
  require(fits, "it takes \"", text_of(value), "\" for a small number");
  return value.get<Index>();
}

/// What a loop over the value visits.
inline Arguments items_of(const Json& value) {
  Arguments items;
  if (value.is_string()) {
    for (const char byte : text_of(value)) items.emplace_back(std::string{byte});
  } else if (!value.is_discarded()) {
    require(value.is_structured(), "it takes ", text_of(value), " for a list");
    for (auto item = value.begin(); item != value.end(); ++item) {
      items.push_back(value.is_object() ? Json(item.key()) : *item);
    }
  }
  return items;
}

inline Json item_of(const Json& container, const Json& key) {
  require(!container.is_discarded(), "it reads \"", text_of(key), "\" of something undefined");
  if (container.is_object()) return container.contains(text_of(key)) ? container[text_of(key)] : undefined();
  if (!key.is_number()) return undefined();
  const Arguments items = items_of(container);
  return argument(items, integer_of(key) + (integer_of(key) < 0 ? std::ssize(items) : 0));
}

inline std::string join(const Arguments& items, const std::string& separator) {
  std::string text;
  for (std::size_t i = 0; i < items.size(); ++i) {
    check_weight(std::ssize(text.append(i > 0 ? separator : "").append(text_of(items[i]))));
  }
  return text;
}

inline Json slice_of(const Json& container, const Json& start, const Json& stop, const Json& step) {
  const Arguments items = items_of(container);
  const Index size = std::ssize(items), stride = step.is_number() ? integer_of(step) : 1, back = stride < 0 ? 1 : 0;
  require(stride != 0, "it has a slice with a step of 0");
  const auto bound = [&](const Json& given, bool at_end) {
    if (!given.is_number()) return (at_end ? size : 0) - back;
    return std::clamp(integer_of(given) + (integer_of(given) < 0 ? size : 0), -back, size - back);
  };
  Arguments taken;
  for (Index at = bound(start, stride < 0); (bound(stop, stride > 0) - at) * stride > 0; at += stride) {
    taken.push_back(items[at]);
  }
  return container.is_string() ? Json(join(taken, "")) : Json(taken);
}

inline Json apply_operator(const std::string& symbol, const Json& left, const Json& right) {
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  if (symbol == "~" || (symbol == "+" && left.is_string() && right.is_string())) return text_of(left) + text_of(right);
  if (symbol == "in" && right.is_string()) return text_of(right).find(text_of(left)) != std::string::npos;
  if (symbol == "in") {
    const Arguments items = items_of(right);
    return std::find(items.begin(), items.end(), left) != items.end();
  }
  if (symbol == "+" && left.is_array() && right.is_array()) {
    Json both = left;
    for (const Json& item : right) both.push_back(item);
    return both;
  }
  const Index a = integer_of(left), b = integer_of(right);
  if (symbol[0] == '<' || symbol[0] == '>') return a == b ? symbol.size() == 2 : (a < b) == (symbol[0] == '<');
  if (symbol == "+" || symbol == "-" || symbol == "*") return symbol == "+" ? a + b : symbol == "-" ? a - b : a * b;
  require(symbol != "/" && b > 0, "it computes ", a, " ", symbol, " ", b);
  const Index remainder = (a % b + b) % b;
  return symbol == "%" ? remainder : (a - remainder) / b;
}

inline bool apply_test(const std::string& name, const Json& value, const Json& other) {
  if (name == "defined" || name == "undefined") return value.is_discarded() == (name == "undefined");
  if (name == "none") return value.is_null();
  if (name == "string") return value.is_string();
  if (name == "mapping") return value.is_object();
  if (name == "boolean") return value.is_boolean();
  if (name == "number" || name == "integer") return value.is_number();
  if (name == "true" || name == "false") return value.is_boolean() && is_true(value) == (name == "true");
  if (name == "iterable" || name == "sequence")
    return value.is_structured() || value.is_string() || value.is_discarded();
  if (name == "even" || name == "odd") return (integer_of(value) % 2 == 0) == (name == "even");
  if (name == "equalto" || name == "eq" || name == "sameas") return value == other;
  require(name == "==" || name == "!=" || name == "ne" || name == "in", "it uses the test \"", name, "\"");
  return is_true(apply_operator(name == "ne" ? "!=" : name, value, other));
}

inline Json apply_string_filter(const std::string& name, const std::string& text, const Arguments& arguments) {
  const std::string other = text_of(argument(arguments, 1));
  if (name == "string" || name == "safe") return text;
  if (name == "trim" || name == "strip") return std::string(strip(text, other));
  if (name == "lstrip") return std::string(strip_left(text, other));
  if (name == "rstrip") return std::string(strip_right(text, other));
  if (name == "startswith") return text.starts_with(other);
  if (name == "endswith") return text.ends_with(other);
  if (name == "lower") return ascii_lower(text);
  require((name == "split" || name == "replace") && !other.empty(), "it uses \"", name, "\"");
  Arguments parts;
  for (const std::string_view part : split_at(text, other)) parts.emplace_back(std::string(part));
  return name == "split" ? Json(parts) : Json(join(parts, text_of(argument(arguments, 2))));
}

/// A filter or a method, whose subject is the first argument.
inline Json apply_filter(const std::string& name, const Arguments& arguments) {
  const Json& subject = arguments[0];
  const Json first = argument(arguments, 1), second = argument(arguments, 2);
  if (name == "default") return subject.is_discarded() || (is_true(second) && !is_true(subject)) ? first : subject;
  if (name == "get") {
    const Json found = item_of(subject, first);
    return !found.is_discarded() ? found : second.is_discarded() ? Json() : second;
  }
  if (name == "length" || name == "count") return std::ssize(items_of(subject));
  if (name == "list") return items_of(subject);
  if (name == "first" || name == "last") return item_of(subject, name == "first" ? 0 : -1);
  if (name == "reverse") return slice_of(subject, Json(), Json(), -1);
  if (name == "join") return join(items_of(subject), text_of(first));
  if (name != "items" && name != "selectattr" && name != "rejectattr") {
    return apply_string_filter(name, text_of(subject), arguments);
  }
  Json kept = Json::array();
  for (const Json& item : items_of(subject)) {
    if (name == "items") {
      kept.push_back(Json::array({item, item_of(subject, item)}));
      continue;
    }
    const Json field = item_of(item, first);
    const bool passes =
        second.is_string() ? apply_test(text_of(second), field, argument(arguments, 3)) : is_true(field);
    if (passes == (name == "selectattr")) kept.push_back(item);
  }
  return kept;
}

}  // namespace quern::detail::jinja
