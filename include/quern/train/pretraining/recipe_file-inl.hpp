// The definitions for recipe_file.hpp.
#pragma once

#include <algorithm>
#include <map>
#include <type_traits>
#include <variant>

#include "quern/core/compiled.hpp"
#include "quern/io/json_field.hpp"
#include "quern/train/checkpoint_record.hpp"
#include "quern/train/pretraining/recipe_file.hpp"

namespace quern {
namespace detail {

inline constexpr int recipe_version = 1;
inline constexpr const char* recipe_version_key = "quern_recipe_version";

/// A recipe's numbers and switches, by their keys.
inline auto fields_of(Recipe& recipe) {
  std::map<std::string, std::variant<double*, Index*, int*, bool*>> fields{
      {"ffn_ratio", &recipe.ffn_ratio},
      {"initialization.embedding", &recipe.initialization.embedding},
      {"initialization.head", &recipe.initialization.head},
      {"initialization.feed_forward_input", &recipe.initialization.feed_forward_input},
      {"initialization.branch_output", &recipe.initialization.branch_output},
      {"muon.lr", &recipe.muon.lr},
      {"muon.momentum", &recipe.muon.momentum},
      {"muon.ns_steps", &recipe.muon.ns_steps},
      {"muon.beta2", &recipe.muon.beta2},
      {"muon.weight_decay", &recipe.muon.weight_decay},
      {"max_gradient_norm", &recipe.max_gradient_norm},
      {"muon_width_power", &recipe.muon_width_power},
      {"batch_power", &recipe.batch_power},
      {"most_total_decay", &recipe.most_total_decay},
      {"one_rate_without_muon", &recipe.one_rate_without_muon},
      {"warmup_share", &recipe.warmup_share},
      {"decay_share", &recipe.decay_share},
      {"final_scale", &recipe.final_scale},
      {"first_momentum", &recipe.first_momentum},
      {"momentum_steps", &recipe.momentum_steps},
      {"weight_decay_falls", &recipe.weight_decay_falls},
      {"sampled_softmax_share", &recipe.sampled_softmax_share},
      {"least_full_softmax_steps", &recipe.least_full_softmax_steps}};
  const auto add = [&](const std::string& role, AdamW& rule) {
    fields.insert({{role + ".lr", &rule.lr},
                   {role + ".beta1", &rule.betas.front()},
                   {role + ".beta2", &rule.betas.back()},
                   {role + ".eps", &rule.eps},
                   {role + ".weight_decay", &rule.weight_decay}});
  };
  add("embedding", recipe.embedding);
  add("head", recipe.head);
  add("vectors", recipe.vectors);
  return fields;
}

inline Json json_of(Recipe recipe) {
  Json json{{recipe_version_key, recipe_version},
            {"family", name_of(recipe.family)},
            {"muon.variant", recipe.muon.variant == MuonVariant::pytorch ? "pytorch" : "nanochat"}};
  for (const auto& field : fields_of(recipe))
    std::visit([&](auto* value) { json[field.first] = *value; }, field.second);
  return json;
}

inline void read_field(const JsonField& field, double* value) {
  if (!field.json().is_number()) field.refuse("must be a number, not ", print_json(field.json()).substr(0, 80));
  *value = field.json().get<double>();
}

template <std::integral T>
void read_field(const JsonField& field, T* value) {
  if constexpr (std::same_as<T, bool>) {
    if (field.is_null()) field.refuse("must be true or false, not null");
    *value = field.flag_or(false);
  } else {
    *value = field.number();
  }
}

QUERN_INLINE std::vector<std::string> recipe_changes(const Recipe& before, const Recipe& now) {
  const auto settings_of = [](const Recipe& recipe) {
    const Json json = json_of(recipe);
    Settings settings;
    for (const auto& item : json.items()) settings[item.key()] = print_json(item.value());
    return settings;
  };
  return list_changes(settings_of(before), settings_of(now));
}

}  // namespace detail

QUERN_INLINE std::string to_json(const Recipe& recipe) {
  detail::Json json = detail::json_of(recipe);
  json["name"] = recipe.name;
  return detail::print_json(json);
}

QUERN_INLINE Recipe parse_recipe(std::string_view text, const std::string& source) {
  using namespace detail;
  const Json json = parse_json(text, source);
  const JsonField root(json, source), version = root[recipe_version_key];
  if (!version.is_null() && version.json() != recipe_version)
    version.refuse("is ", print_json(version.json()), ", but this quern reads version ", recipe_version);
  const std::optional<Recipe> base = recipe_named(root["base"].text_or("classic"));
  if (!base) root["base"].refuse("must be classic, standard or fast");
  Recipe recipe = *base;
  recipe.name = root["name"].text_or("custom");
  const auto fields = fields_of(recipe);
  for (const auto& item : json.items()) {
    const std::string& key = item.key();
    const JsonField field = root[key];
    if (key == recipe_version_key || key == "base" || key == "name") continue;
    if (key == "family") {
      if (std::ranges::count(family_names(), field.text()) == 0) field.refuse("is no family: ", field.text());
      recipe.family = family_named(field.text());
    } else if (key == "muon.variant") {
      if (field.text() != "nanochat" && field.text() != "pytorch") field.refuse("must be nanochat or pytorch");
      recipe.muon.variant = field.text() == "pytorch" ? MuonVariant::pytorch : MuonVariant::nanochat;
    } else if (fields.contains(key)) {
      std::visit([&](auto* value) { read_field(field, value); }, fields.at(key));
    } else {
      field.refuse(R"(is no field of a recipe; keys are flat, such as "muon.lr" and "decay_share")");
    }
  }
  try {
    recipe.check();
  } catch (const InputError& error) {
    fail(source, ": ", error.what());
  }
  require(!version.is_null() || !root["base"].is_null(), source,
          R"( must name the recipe that it changes, as in "base": "fast")");
  return recipe;
}

QUERN_INLINE Recipe load_recipe(const std::filesystem::path& name_or_file) {
  const std::string name = name_or_file.string();
  if (const std::optional<Recipe> named = recipe_named(name)) return *named;
  detail::require(detail::path_exists(name_or_file), "there is no recipe ", name,
                  "; give classic, standard, fast or the path of a JSON file");
  return parse_recipe(detail::read_limited_text(name_or_file), name);
}

}  // namespace quern
