// Turns a schema into rules, and removes whatever no value can satisfy, so that generation meets no dead end.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/alternatives.hpp"
#include "quern/infer/grammar/numbers.hpp"
#include "quern/infer/grammar/rules.hpp"
#include "quern/text/jinja/from_json.hpp"

namespace quern::detail::grammar {

class Compiler {
 public:
  /// Strings get only the characters of the alphabet.
  static Grammar compile(std::string_view text, const CodeSet& alphabet) {
    constexpr std::string_view name = "the schema";
    require(text.size() <= std::size_t{1} << 20, name, " is longer than 1 MiB");
    parse_json(text, name);  // The reader that keeps the order of keys would take NaN for null.
    jinja::Arena arena;
    const jinja::Value root = jinja::ValueReader::read(arena, text, jinja::from_template, name);
    Budget budget;
    const SchemaReader reader(root, budget);
    return Compiler(reader.subschemas(), alphabet, budget).run();
  }

 private:
  Compiler(const std::deque<Subschema>& subschemas, const CodeSet& alphabet, Budget& budget)
      : subschemas_(subschemas), alphabet_(alphabet), budget_(budget), alternatives_(subschemas, budget) {}

  Grammar run() {
    place_of({0});
    while (grammar_.places.size() < conjunctions_.size()) {
      const std::size_t place = grammar_.places.size();
      at_place("the schema", pointer_of(place), [&] { grammar_.places.push_back(rules_of(*conjunctions_[place])); });
    }
    alternatives_.require_disjoint_branches();
    at_place("the schema", "#", [&] { find_satisfiable(); });
    if (!is_satisfiable_[0]) fail("no value satisfies the schema at ", pointer_of(cause_of_failure()));
    prune();
    return std::move(grammar_);
  }

  std::string_view pointer_of(std::size_t place) const {
    return subschemas_[conjunctions_[place]->empty() ? 0 : conjunctions_[place]->front()].pointer;
  }

  std::uint32_t place_of(const Conjunction& conjunction) {
    budget_.spend(16 + conjunction.size());
    const auto [entry, is_new] = places_.try_emplace(conjunction, static_cast<std::uint32_t>(conjunctions_.size()));
    if (is_new) conjunctions_.push_back(&entry->first);
    return entry->second;
  }

  template <std::movable Rule>
  static std::uint32_t append(std::vector<Rule>& rules, Rule rule) {
    rules.push_back(std::move(rule));
    return static_cast<std::uint32_t>(rules.size() - 1);
  }

  std::vector<RuleRef> rules_of(const Conjunction& conjunction) {
    std::vector<RuleRef> rules;
    const auto add = [&](RuleKind kind, std::uint32_t index) {
      budget_.spend(16 + rules.size() / 4);
      if (index != none && std::ranges::count(rules, RuleRef{kind, index}) == 0) rules.push_back({kind, index});
      require(rules.size() < max_readings, "it has ", max_readings, " alternatives or more");
    };
    std::set<std::u32string> constants;
    for (const Shape& shape : alternatives_.of(conjunction)) {
      add_constants(shape, constants);
      if (shape.scalars) continue;
      if ((shape.generated() & types::number) != 0) add(RuleKind::scalar, number_rule(shape));
      if ((shape.generated() & types::string) != 0) add(RuleKind::string, string_rule(shape));
      if ((shape.generated() & types::array) != 0) add(RuleKind::array, array_rule(shape));
      if ((shape.generated() & types::object) != 0) add(RuleKind::object, object_rule(shape));
    }
    if (!constants.empty()) add(RuleKind::scalar, append(grammar_.scalars, one_of_words(constants, budget_)));
    return rules;
  }

  std::string spelling_of(std::string_view text) {
    budget_.spend(text.size());
    for (const char32_t code : codes_of(text))
      require(alphabet_.contains(code), "the tokenizer cannot spell \"", clipped(text), '"');
    return quoted_text(text);
  }

  void add_constants(const Shape& shape, std::set<std::u32string>& spellings) {
    static const std::set<Scalar> words{{types::null, "null"}, {types::boolean, "true"}, {types::boolean, "false"}};
    for (const Scalar& value : shape.scalars ? *shape.scalars : words) {
      budget_.spend(16 + value.text.size() * (1 + shape.patterns.size()));
      const bool is_string = value.type == types::string;
      if ((shape.generated() & value.type) == 0) continue;
      if (!shape.may_hold(value) || (is_string && !shape.matches(value.text))) continue;
      std::u32string bytes;
      for (const unsigned char byte : is_string ? spelling_of(value.text) : value.text) bytes += byte;
      spellings.insert(std::move(bytes));
    }
  }

  std::uint32_t number_rule(const Shape& shape) {
    NumberRange range = shape.numbers;
    if ((shape.allowed & types::fraction) == 0) range.narrow({.divisor = 1});
    const auto [entry, is_new] = number_rules_.try_emplace(range, none);
    if (!is_new) return entry->second;
    Dfa dfa = NumberSpeller::dfa_of(range, budget_);
    return entry->second = dfa.states.empty() ? none : append(grammar_.scalars, std::move(dfa));
  }

  std::uint32_t string_rule(const Shape& shape) {
    const Counts length{shape.length.least, std::min(shape.length.most, shape.longest_of_format)};
    const auto [entry, is_new] = string_rules_.try_emplace({length, shape.patterns}, none);
    if (!is_new) return entry->second;
    Dfa dfa = any_text_of(alphabet_);
    for (const Dfa* pattern : shape.patterns) dfa = intersection(*pattern, dfa, budget_);
    StringRule rule(std::move(dfa), length, shape.patterns.empty(), alphabet_, budget_);
    return entry->second = rule.is_satisfiable() ? append(grammar_.strings, std::move(rule)) : none;
  }

  std::uint32_t array_rule(const Shape& shape) {
    if (shape.item_count.is_empty()) return none;
    ArrayRule rule{{}, limit_of(shape.item_count.least), limit_of(shape.item_count.most)};
    for (Index index = 0; index <= std::min<Index>(std::ssize(shape.first_items), shape.item_count.most - 1); ++index)
      rule.items.push_back(place_of(shape.item(index)));
    return append(grammar_.arrays, std::move(rule));
  }

  std::uint32_t object_rule(const Shape& shape) {
    ObjectRule rule;
    std::set<std::string_view> listed;
    const std::set<std::string_view> required(shape.required.begin(), shape.required.end());
    budget_.spend(8 * shape.required.size());
    const auto add = [&](std::string_view name, const Conjunction& value) {
      if (listed.insert(name).second)
        rule.properties.push_back({spelling_of(name) + ':', place_of(value), required.contains(name)});
    };
    for (const auto& [name, value] : shape.properties) add(name, value);
    for (const std::string_view name : shape.required) add(name, shape.other_properties);
    require(listed.size() < max_readings, "it has ", max_readings, " properties or more");
    // A schema that lists properties and is silent on others allows them, but its author does not want them.
    if ((shape.invites_other_properties || !shape.lists_properties) && may_be_satisfiable(shape.other_properties)) {
      rule.other_key = key_rule(listed);
      rule.other_value = place_of(shape.other_properties);
    }
    return append(grammar_.objects, std::move(rule));
  }

  /// Saves building the rule for other keys under the usual `"additionalProperties": false`.
  bool may_be_satisfiable(const Conjunction& conjunction) const {
    return std::ranges::none_of(conjunction, [&](std::uint32_t part) { return subschemas_[part].own.allowed == 0; });
  }

  std::uint32_t key_rule(const std::set<std::string_view>& listed) {
    std::set<std::u32string> names;
    for (const std::string_view name : listed) names.insert(codes_of(name));
    Dfa others = intersection(complement(one_of_words(names, budget_), budget_), any_text_of(alphabet_), budget_);
    return append(grammar_.strings, StringRule(std::move(others), {}, false, alphabet_, budget_));
  }

  /// A place that the rule cannot do without, and that is not known to be satisfiable; `none` if there is none.
  std::uint32_t obstacle_of(const RuleRef& rule) const {
    if (rule.kind == RuleKind::array) {
      const ArrayRule& array = grammar_.arrays[rule.index];
      for (std::size_t index = 0; index < std::min<std::size_t>(array.least, array.items.size()); ++index) {
        if (!is_satisfiable_[array.items[index]]) return array.items[index];
      }
    } else if (rule.kind == RuleKind::object) {
      for (const ObjectRule::Property& property : grammar_.objects[rule.index].properties) {
        if (property.is_required && !is_satisfiable_[property.value]) return property.value;
      }
    }
    return none;
  }

  /// Each rule waits for one obstacle at a time. A recursion with no way out is never reached.
  void find_satisfiable() {
    using Waiting = std::vector<std::pair<std::uint32_t, RuleRef>>;
    is_satisfiable_.assign(grammar_.places.size(), false);
    std::vector<Waiting> waiting_for(grammar_.places.size());
    Waiting ready;
    for (std::uint32_t place = 0; place < grammar_.places.size(); ++place) {
      for (const RuleRef& rule : grammar_.places[place]) ready.emplace_back(place, rule);
    }
    while (!ready.empty()) {
      const auto [place, rule] = ready.back();
      ready.pop_back();
      if (is_satisfiable_[place]) continue;
      budget_.spend(rule.kind == RuleKind::array ? grammar_.arrays[rule.index].items.size() : 64);
      if (const std::uint32_t obstacle = obstacle_of(rule); obstacle != none) {
        waiting_for[obstacle].emplace_back(place, rule);
      } else {
        is_satisfiable_[place] = true;
        ready.insert(ready.end(), waiting_for[place].begin(), waiting_for[place].end());
      }
    }
  }

  std::uint32_t cause_of_failure() const {
    std::uint32_t place = 0;
    for (std::set<std::uint32_t> seen; grammar_.places[place].size() == 1 && seen.insert(place).second;)
      place = obstacle_of(grammar_.places[place][0]);
    return place;
  }

  void prune() {
    for (std::vector<RuleRef>& rules : grammar_.places)
      std::erase_if(rules, [&](const RuleRef& rule) { return obstacle_of(rule) != none; });
    for (ArrayRule& array : grammar_.arrays) {
      for (std::uint32_t index = 0; index < array.items.size(); ++index) {
        if (!is_satisfiable_[array.items[index]]) array.most = std::min(array.most, index);
      }
    }
    for (ObjectRule& object : grammar_.objects) {
      std::erase_if(object.properties, [&](const ObjectRule::Property& one) { return !is_satisfiable_[one.value]; });
      for (std::size_t index = 0; index < object.properties.size(); ++index) {
        if (object.properties[index].is_required) object.required_end = index + 1;
      }
      if (object.other_key != none && !is_satisfiable_[object.other_value]) object.other_key = none;
    }
  }

  const std::deque<Subschema>& subschemas_;
  const CodeSet& alphabet_;
  Budget& budget_;
  Alternatives alternatives_;
  Grammar grammar_;
  std::map<Conjunction, std::uint32_t> places_;
  std::vector<const Conjunction*> conjunctions_;  // of each place
  std::map<NumberRange, std::uint32_t> number_rules_;
  std::map<std::pair<Counts, std::vector<const Dfa*>>, std::uint32_t> string_rules_;
  std::vector<bool> is_satisfiable_;
};

}  // namespace quern::detail::grammar
