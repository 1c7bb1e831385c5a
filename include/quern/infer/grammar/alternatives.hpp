// Multiplies out allOf, anyOf, oneOf and $ref, so that the values of a place are those of a list of shapes.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "quern/infer/grammar/schema_reader.hpp"

namespace quern::detail::grammar {

class Alternatives {
 public:
  using Shapes = std::vector<Shape>;

  Alternatives(const std::deque<Subschema>& subschemas, Budget& budget)
      : subschemas_(subschemas), budget_(budget), expanded_(subschemas.size()), is_begun_(subschemas.size()) {}

  const Shapes& of(const Conjunction& conjunction) {
    budget_.spend(4 + conjunction.size());
    if (conjunction.size() == 1) return expand(conjunction[0], 0);
    if (const auto known = products_.find(conjunction); known != products_.end()) return known->second;
    Shapes shapes(1);
    for (const std::uint32_t part : conjunction) shapes = product(shapes, expand(part, 0));
    return products_[conjunction] = std::move(shapes);
  }

  /// A oneOf is expanded as an anyOf, which is right only if no value fits two branches. The proof looks into
  /// properties, which may refer to the oneOf itself, so it waits until nothing is being expanded.
  void require_disjoint_branches() {
    while (!unproven_.empty()) {
      const std::uint32_t number = unproven_.back();
      unproven_.pop_back();
      const Subschema& subschema = subschemas_[number];
      at_place("\"oneOf\"", pointer_to(subschema.pointer, "oneOf"), [&] { require_disjoint(subschema); });
    }
  }

 private:
  Shapes product(const Shapes& left, const Shapes& right) {
    Shapes shapes;
    budget_.spend(left.size() * right.size());
    for (const Shape& one : left) {
      for (const Shape& other : right) {
        if ((one.allowed & other.allowed) != 0) shapes.push_back(intersection(one, other, budget_));
      }
    }
    return shapes;
  }

  Shapes without_choices(const Subschema& subschema, int depth) {
    Shapes shapes{subschema.own};
    budget_.spend(128 + 8 * (subschema.own.properties.size() + subschema.own.first_items.size()));
    for (const std::uint32_t part : subschema.all_of) shapes = product(shapes, expand(part, depth + 1));
    return shapes;
  }

  const Shapes& expand(std::uint32_t number, int depth) {
    constexpr int deepest = 100;
    if (expanded_[number]) return *expanded_[number];
    const Subschema& subschema = subschemas_[number];
    require(!is_begun_[number], "$ref leads back to ", subschema.pointer, " with no array or object in between");
    require(depth < deepest, "$ref, allOf, anyOf and oneOf are nested more than ", deepest, " deep");
    is_begun_[number] = true;
    Shapes shapes = without_choices(subschema, depth);
    for (const std::vector<std::uint32_t>& branches : subschema.choices) {
      Shapes chosen;
      for (const std::uint32_t branch : branches) {
        for (Shape& shape : product(shapes, expand(branch, depth + 1))) chosen.push_back(std::move(shape));
      }
      shapes = std::move(chosen);
    }
    if (subschema.one_of.size() > 1) unproven_.push_back(number);
    return expanded_[number].emplace(std::move(shapes));
  }

  void require_disjoint(const Subschema& subschema) {
    const Shapes shared = without_choices(subschema, 0);
    std::vector<Shapes> branches;
    for (const std::uint32_t branch : subschema.one_of) {
      branches.push_back(product(shared, expand(branch, 0)));
      for (std::size_t earlier = 0; earlier + 1 < branches.size(); ++earlier) {
        // Shallow proofs first: a tag settles it without a search through the recursive properties before it.
        const auto is_proven = [&](int depth) { return are_disjoint(branches[earlier], branches.back(), depth); };
        require(is_proven(1) || is_proven(2) || is_proven(4), "a value might fit both branch ", earlier, " and branch ",
                branches.size() - 1, "; use anyOf, or give each a required property with a const of its own");
      }
    }
  }

  /// False if there is no proof within `depth` levels of items and properties.
  bool are_disjoint(const Shapes& left, const Shapes& right, int depth) {
    budget_.spend(1 + left.size() * right.size());
    return std::ranges::all_of(left, [&](const Shape& one) {
      return std::ranges::all_of(right, [&](const Shape& other) { return are_disjoint(one, other, depth); });
    });
  }

  /// Patterns prove nothing, since their automata leave out the strings on which dialects disagree.
  bool are_disjoint(const Shape& left, const Shape& right, int depth) {
    if (left.scalars || right.scalars) {
      return std::ranges::none_of(left.scalars ? *left.scalars : *right.scalars, [&](const Scalar& value) {
        budget_.spend(4 + value.text.size() / 4);
        return right.may_hold(value) && left.may_hold(value);
      });
    }
    const auto share = [&](unsigned type) { return (left.allowed & right.allowed & type) != 0; };
    NumberRange numbers = left.numbers;
    numbers.narrow({right.numbers.low, right.numbers.high});
    Counts length = left.length;
    length.narrow(right.length);
    return !share(types::null | types::boolean) && (!share(types::number) || numbers.are_bounds_crossed()) &&
           (!share(types::string) || length.is_empty()) &&
           (!share(types::array) || arrays_differ(left, right, depth)) &&
           (!share(types::object) || objects_differ(left, right, depth));
  }

  bool arrays_differ(const Shape& left, const Shape& right, int depth) {
    Counts count = left.item_count;
    count.narrow(right.item_count);
    const Index distinct = std::max(std::ssize(left.first_items), std::ssize(right.first_items)) + 1;
    for (Index index = 0; depth > 0 && index < std::min(count.least, distinct); ++index) {
      if (are_disjoint(of(left.item(index)), of(right.item(index)), depth - 1)) return true;
    }
    return count.is_empty();
  }

  bool objects_differ(const Shape& left, const Shape& right, int depth) {
    const auto differs = [&](std::string_view name) {
      budget_.spend(left.properties.size() + right.properties.size());
      return are_disjoint(of(left.property(name)), of(right.property(name)), depth - 1);
    };
    return depth > 0 && (std::ranges::any_of(left.required, differs) || std::ranges::any_of(right.required, differs));
  }

  const std::deque<Subschema>& subschemas_;
  Budget& budget_;
  std::vector<std::optional<Shapes>> expanded_;
  std::vector<bool> is_begun_;
  std::map<Conjunction, Shapes> products_;
  std::vector<std::uint32_t> unproven_;
};

}  // namespace quern::detail::grammar
