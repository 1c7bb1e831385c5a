// A recipe as JSON, which a checkpoint records and people may edit. docs/formats.md describes it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "quern/train/pretraining/recipe.hpp"

namespace quern {

/// One line with every field, which `parse_recipe` reads back exactly.
std::string to_json(const Recipe& recipe);

/// Fields that the text leaves out are those of the recipe that its "base" names, which only what `to_json` wrote may
/// lack; that has those of `classic`. `source` is for messages.
Recipe parse_recipe(std::string_view text, const std::string& source);

/// One of `recipe_names()`, or else the path of a file.
Recipe load_recipe(const std::filesystem::path& name_or_file);

namespace detail {

/// Each field that differs, in words. Names are not compared.
std::vector<std::string> recipe_changes(const Recipe& before, const Recipe& now);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/pretraining/recipe_file-inl.hpp"
#endif
