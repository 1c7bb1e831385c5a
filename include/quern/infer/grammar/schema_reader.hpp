// Reads the keywords of a schema and of every subschema that it uses, and refuses those that would not be enforced.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/formats.hpp"
#include "quern/infer/grammar/pattern.hpp"
#include "quern/infer/grammar/schema_values.hpp"

namespace quern::detail::grammar {

struct Subschema {
  std::string pointer;
  Shape own{};
  Conjunction all_of{};                               ///< with the target of $ref
  std::vector<std::vector<std::uint32_t>> choices{};  ///< One of each list must hold.
  std::vector<std::uint32_t> one_of{};                ///< also among the choices
};

class SchemaReader {
 public:
  /// The root is subschema 0. Shapes refer to its text and to this reader.
  SchemaReader(const jinja::Value& root, Budget& budget) : root_(root), budget_(budget) {
    add(root, "#");
    while (!unread_.empty()) {
      const auto [number, value] = unread_.front();
      unread_.pop_front();
      read(*value, subschemas_[number]);
    }
  }

  const std::deque<Subschema>& subschemas() const { return subschemas_; }

 private:
  using Value = jinja::Value;

  static bool is_annotation(std::string_view keyword) {
    constexpr auto annotations =
        std::to_array<std::string_view>({"$comment", "$defs", "$schema", "default", "definitions", "deprecated",
                                         "description", "example", "examples", "readOnly", "title", "writeOnly"});
    return std::ranges::find(annotations, keyword) != annotations.end();
  }

  std::uint32_t add_read(Subschema subschema) {
    budget_.spend(128);
    subschemas_.push_back(std::move(subschema));
    return static_cast<std::uint32_t>(subschemas_.size() - 1);
  }

  std::uint32_t add(const Value& value, std::string pointer) {
    const auto [entry, is_new] = numbers_.try_emplace(&value);
    if (is_new) unread_.emplace_back(entry->second = add_read({std::move(pointer)}), &value);
    return entry->second;
  }

  std::vector<std::uint32_t> add_each(const Value& list, const std::string& pointer) {
    std::vector<std::uint32_t> numbers;
    for (const Value& item : list_in(list))
      numbers.push_back(add(item, pointer_to(pointer, std::to_string(numbers.size()))));
    return numbers;
  }

  std::uint32_t add_scalars(std::set<Scalar> scalars, const std::string& pointer) {
    return add_read({pointer, {types::scalar, std::make_shared<const std::set<Scalar>>(std::move(scalars))}});
  }

  /// A subschema that only this value satisfies.
  std::uint32_t add_constant(const Value& value, const std::string& pointer) {
    if (!is_container(value)) return add_scalars({scalar_in(value)}, pointer);
    Shape shape{value.is(jinja::Type::list) ? types::array : types::object};
    if (shape.allowed == types::array) {
      for (const Value& item : value.items()) shape.first_items.push_back({add_constant(item, pointer)});
      shape.item_count = {std::ssize(value.items()), std::ssize(value.items())};
    } else {
      for (const auto& [key, member] : value.entries()) {
        shape.properties.push_back({key.view(), {add_constant(member, pointer)}});
        shape.required.push_back(key.view());
      }
      shape.other_properties = {add_scalars({}, pointer)};
    }
    return add_read({pointer, std::move(shape)});
  }

  std::vector<std::uint32_t> add_enum(const Value& list, const std::string& pointer) {
    std::vector<std::uint32_t> choices;
    std::set<Scalar> scalars;
    for (const Value& value : list_in(list)) {
      if (is_container(value)) {
        choices.push_back(add_constant(value, pointer));
      } else {
        budget_.spend(32 + scalars.insert(scalar_in(value)).first->text.size());
      }
    }
    choices.push_back(add_scalars(std::move(scalars), pointer));
    return choices;
  }

  void read(const Value& value, Subschema& subschema) {
    if (value.is(jinja::Type::boolean)) {
      subschema.own.allowed = value.is_true() ? types::any : 0;
      return;
    }
    require(value.is(jinja::Type::dictionary), "the schema at ", subschema.pointer,
            " must be an object, true or false, not ", value.type_name());
    for (const jinja::Entry& entry : value.entries()) {
      const std::string_view keyword = entry.key.view();
      // Below the root, $id would change what references mean.
      if (is_annotation(keyword) || (keyword == "$id" && &value == &root_)) continue;
      const Keyword given{keyword, entry.value, pointer_to(subschema.pointer, keyword), value};
      at_place(message('"', clipped(keyword), '"'), given.pointer, [&] {
        if (!read_general(given, subschema)) subschema.own.described |= read_for_one_type(given, subschema.own);
      });
    }
  }

  struct Keyword {
    std::string_view name;
    const Value& value;
    std::string pointer;
    const Value& parent;
  };

  /// Returns that type.
  unsigned read_for_one_type(const Keyword& keyword, Shape& shape) {
    if (read_for_numbers(keyword, shape.numbers)) return types::number;
    if (read_for_strings(keyword, shape)) return types::string;
    if (read_for_arrays(keyword, shape)) return types::array;
    require(read_for_objects(keyword, shape), "this keyword is not supported");
    return types::object;
  }

  bool read_general(const Keyword& keyword, Subschema& subschema) {
    const auto& [name, value, pointer, parent] = keyword;
    if (name == "type") {
      subschema.own.allowed = types_in(value);
    } else if (name == "const") {
      subschema.all_of.push_back(add_constant(value, pointer));
    } else if (name == "enum") {
      subschema.choices.push_back(add_enum(value, pointer));
    } else if (name == "$ref") {
      subschema.all_of.push_back(add(resolve(root_, text_in(value), budget_), clipped(value.view())));
    } else if (name == "allOf") {
      for (const std::uint32_t part : add_each(value, pointer)) subschema.all_of.push_back(part);
    } else if (name == "anyOf" || name == "oneOf") {
      subschema.choices.push_back(add_each(value, pointer));
      if (name == "oneOf") subschema.one_of = subschema.choices.back();
    } else if (name == "discriminator") {
      // pydantic does not require a tag that has a default, but only the tag keeps the branches apart.
      const Value* tag = value.is(jinja::Type::dictionary) ? value.find("propertyName") : nullptr;
      require(tag != nullptr && tag->is_string(), "it must have a propertyName");
      subschema.own.required.push_back(tag->view());
    } else {
      return false;
    }
    return true;
  }

  static bool read_for_numbers(const Keyword& keyword, NumberRange& range) {
    const auto& [name, value, pointer, parent] = keyword;
    if (name == "minimum") {
      range.raise_to({decimal_in(value)});
    } else if (name == "maximum") {
      range.lower_to({decimal_in(value)});
    } else if (name == "exclusiveMinimum") {
      range.raise_to(exclusive_bound_in(value, 1));
    } else if (name == "exclusiveMaximum") {
      range.lower_to(exclusive_bound_in(value, -1));
    } else if (name == "multipleOf") {
      require(decimal_in(value).fraction.empty() && value.real() >= 1 && value.real() <= NumberRange::largest_divisor,
              "only whole numbers from 1 to ", NumberRange::largest_divisor, " are supported");
      range.divisor = static_cast<std::uint32_t>(value.real());
    } else {
      return false;
    }
    return true;
  }

  const Dfa* dfa_of(const std::string& pattern) {
    if (!patterns_.contains(pattern)) patterns_[pattern] = dfa_of_pattern(pattern, budget_);
    return &patterns_[pattern];
  }

  bool read_for_strings(const Keyword& keyword, Shape& shape) {
    const auto& [name, value, pointer, parent] = keyword;
    if (name == "minLength") {
      shape.length.narrow({.least = least_count_in(value)});
    } else if (name == "maxLength") {
      shape.length.narrow({.most = count_in(value)});
    } else if (name == "pattern") {
      shape.patterns.push_back(dfa_of(std::string(text_in(value))));
    } else if (name == "format") {
      const auto format = string_formats().find(text_in(value));
      require(format != string_formats().end(), "the format \"", clipped(value.view()), "\" is not supported");
      shape.patterns.push_back(dfa_of("^(" + format->second.pattern + ")$"));
      if (format->second.longest > 0) shape.longest_of_format = format->second.longest;
    } else {
      return false;
    }
    return true;
  }

  bool read_for_arrays(const Keyword& keyword, Shape& shape) {
    const auto& [name, value, pointer, parent] = keyword;
    // Before the draft of 2020, a list under `items` was a tuple, and `additionalItems` described the rest.
    const Value* items = parent.find("items");
    const bool is_old_tuple = items != nullptr && items->is(jinja::Type::list);
    if (name == "minItems") {
      shape.item_count.least = least_count_in(value);
    } else if (name == "maxItems") {
      shape.item_count.most = count_in(value);
    } else if (name == (is_old_tuple ? "items" : "prefixItems")) {
      for (const std::uint32_t item : add_each(value, pointer)) shape.first_items.push_back({item});
    } else if (name == (is_old_tuple ? "additionalItems" : "items")) {
      shape.other_items = {add(value, pointer)};
    } else {
      return name == "uniqueItems" && value.is(jinja::Type::boolean) && !value.is_true();
    }
    return true;
  }

  bool read_for_objects(const Keyword& keyword, Shape& shape) {
    const auto& [name, value, pointer, parent] = keyword;
    if (name == "properties") {
      require(value.is(jinja::Type::dictionary), "it must be an object, not ", value.type_name());
      for (const auto& [key, property] : value.entries())
        shape.properties.push_back({key.view(), {add(property, pointer_to(pointer, key.view()))}});
      shape.lists_properties = true;
    } else if (name == "required") {
      for (const Value& key : list_in(value)) shape.required.push_back(text_in(key));
    } else if (name == "additionalProperties") {
      shape.other_properties = {add(value, pointer)};
      shape.invites_other_properties = true;
    } else {
      return name == "propertyNames" && allows_any_string(value);  // as zod writes for a record
    }
    return true;
  }

  static bool allows_any_string(const Value& schema) {
    return schema.is(jinja::Type::dictionary) && std::ranges::all_of(schema.entries(), [](const jinja::Entry& entry) {
             return entry.key.view() == "type" && (types_in(entry.value) & types::string) != 0;
           });
  }

  const Value& root_;
  Budget& budget_;
  std::deque<Subschema> subschemas_;
  std::map<const Value*, std::uint32_t> numbers_;
  std::deque<std::pair<std::uint32_t, const Value*>> unread_;
  std::map<std::string, Dfa> patterns_;
};

}  // namespace quern::detail::grammar
