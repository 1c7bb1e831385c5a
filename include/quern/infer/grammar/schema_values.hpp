// The values of a schema's keywords, checked and converted, and the places that errors name.
#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <limits>
#include <string>
#include <string_view>

#include "quern/infer/grammar/shape.hpp"
#include "quern/text/jinja/value.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::grammar {

/// The text, or its start if a message should not repeat it all.
inline std::string clipped(std::string_view text) {
  constexpr std::size_t longest = 300;
  if (text.size() <= longest) return std::string(text);
  return std::string(text.substr(0, utf8::well_formed_prefix(text.substr(0, longest)))) + "...";
}

/// The JSON pointer of a member.
inline std::string pointer_to(std::string pointer, std::string_view member) {
  pointer += '/';
  for (const char byte : clipped(member)) pointer += byte == '~' ? "~0" : byte == '/' ? "~1" : std::string(1, byte);
  return clipped(pointer);
}

/// Runs the work, and puts the place before any error of it.
template <std::invocable Work>
void at_place(std::string_view what, std::string_view pointer, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    fail(what, " at ", pointer, ": ", error.what());
  }
}

inline std::string_view text_in(const jinja::Value& value) {
  require(value.is_string(), "it must be a string, not ", value.type_name());
  return value.view();
}

inline jinja::Values list_in(const jinja::Value& value) {
  require(value.is(jinja::Type::list), "it must be a list, not ", value.type_name());
  return value.items();
}

/// To a template a boolean is a number too.
inline bool is_json_number(const jinja::Value& value) { return value.is_number() && !value.is(jinja::Type::boolean); }

inline Decimal decimal_in(const jinja::Value& value) {
  require(is_json_number(value), "it must be a number, not ", value.type_name());
  if (value.is_whole()) return Decimal::parse(std::to_string(value.integer()));
  return value.digits().empty() ? Decimal::of(value.real()) : Decimal::parse(value.digits());
}

/// A validator rounds 0.99999999999999999 to 1, so an exclusive bound becomes the next double inside it, inclusive.
/// `inward` is 1 for a minimum and -1 for a maximum.
inline Bound exclusive_bound_in(const jinja::Value& value, double inward) {
  const Decimal exact = decimal_in(value);
  if (std::abs(value.real()) >= 0x1p53) return {exact, true};  // Only integers are written there.
  return {Decimal::of(std::nextafter(value.real(), inward * std::numeric_limits<double>::max()))};
}

inline Index count_in(const jinja::Value& value) {
  const Decimal count = decimal_in(value);
  require(!count.is_negative && count.fraction.empty(), "it must be a whole number, 0 or more");
  return value.real() < 1e9 ? static_cast<Index>(value.real()) : 1'000'000'000;
}

inline Index least_count_in(const jinja::Value& value) {
  constexpr Index largest = 100'000;
  const Index count = count_in(value);
  require(count <= largest, "it must be at most ", largest);
  return count;
}

inline unsigned type_named(std::string_view name) {
  if (name == "null") return types::null;
  if (name == "boolean") return types::boolean;
  if (name == "integer") return types::integer;
  if (name == "number") return types::number;
  if (name == "string") return types::string;
  if (name == "array") return types::array;
  require(name == "object", '"', clipped(name), "\" is not null, boolean, integer, number, string, array or object");
  return types::object;
}

inline unsigned types_in(const jinja::Value& value) {
  if (!value.is(jinja::Type::list)) return type_named(text_in(value));
  unsigned all = 0;
  for (const jinja::Value& name : value.items()) all |= type_named(text_in(name));
  return all;
}

inline bool is_container(const jinja::Value& value) {
  return value.is(jinja::Type::list) || value.is(jinja::Type::dictionary);
}

inline Scalar scalar_in(const jinja::Value& value) {
  if (value.is_null()) return {types::null, "null"};
  if (value.is(jinja::Type::boolean)) return {types::boolean, value.is_true() ? "true" : "false"};
  if (value.is_string()) return {types::string, std::string(value.view())};
  const Decimal number = decimal_in(value);
  return {number.fraction.empty() ? types::integer : types::fraction, number.text()};
}

/// A member's name, from its spelling in the fragment of a URI.
inline std::string member_spelled(std::string_view spelling) {
  std::string name;
  for (std::size_t at = 0; at < spelling.size(); ++at) {
    const std::string_view rest = spelling.substr(at, 3);
    const char* end = rest.data() + rest.size();
    if (unsigned byte = 0; rest[0] == '%' && rest.size() == 3 && std::from_chars(&rest[1], end, byte, 16).ptr == end) {
      name += static_cast<char>(byte);
      at += 2;
    } else if (rest.starts_with("~0") || rest.starts_with("~1")) {
      name += rest[1] == '0' ? '~' : '/';
      ++at;
    } else {
      name += rest[0];
    }
  }
  return name;
}

/// What a $ref points at.
inline const jinja::Value& resolve(const jinja::Value& root, std::string_view reference, Budget& budget) {
  require(reference == "#" || reference.starts_with("#/"),
          "only a JSON pointer into this schema is supported, such as ", "#/$defs/Name, and not ", clipped(reference));
  const jinja::Value* target = &root;
  if (reference == "#") return *target;
  for (const std::string_view spelling : split_at(reference.substr(2), "/")) {
    const std::string name = member_spelled(spelling);
    if (target->is(jinja::Type::dictionary)) {
      budget.spend(target->entries().size() / 4);
      target = target->find(name);
    } else {
      std::size_t index = none;
      const char* end = name.data() + name.size();
      const bool is_index = target->is(jinja::Type::list) && std::from_chars(name.data(), end, index).ptr == end;
      target = is_index && index < target->items().size() ? &target->items()[index] : nullptr;
    }
    require(target != nullptr, "there is nothing at ", clipped(reference));
  }
  return *target;
}

}  // namespace quern::detail::grammar
