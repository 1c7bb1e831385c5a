// Help pages, and what to say of a command line that cannot be read.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <concepts>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace program {

/// Newer CLI11 wraps a footer, and an example would then break when it is pasted.
template <std::derived_from<CLI::FormatterBase> Formatter>
void keep_examples_whole(Formatter& formatter) {
  if constexpr (requires { formatter.footer_paragraph_width(0); }) formatter.footer_paragraph_width(1000);
}

/// How many letters must be added, dropped or changed to turn one word into the other.
inline std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t changed = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

/// The flags or commands that hold the word, or else those that are a slip of the hand away.
inline std::string nearest_names(const CLI::App& command, const std::string& word) {
  std::vector<std::string> names;
  for (const CLI::App* below : command.get_subcommands({})) names.push_back(below->get_name());
  for (const CLI::Option* flag : command.get_options()) names.push_back(flag->get_name());
  const std::string stem = word.substr(std::min(word.find_first_not_of('-'), word.size()));
  std::string holding, near;
  for (const std::string& name : names) {
    if (stem.size() >= 2 && name.find(stem) != std::string::npos) holding += " or " + name;
    if (edit_distance(word, name) <= std::min<std::size_t>(stem.size() / 2, 2)) near += " or " + name;
  }
  const std::string& list = holding.empty() ? near : holding;
  return list.empty() ? list : list.substr(4);
}

/// A word that was not understood comes first, since it is often why another seems to be missing.
inline std::string describe_misuse(const CLI::App& app, const CLI::ParseError& error) {
  const CLI::App& command = app.get_subcommands().empty() ? app : *app.get_subcommands().front();
  const std::string name = &command == &app ? "quern" : "quern " + command.get_name();
  const std::vector<std::string> unknown = command.remaining();
  std::string cause = error.what();
  if (!unknown.empty()) {
    const std::string word = unknown.front().substr(0, unknown.front().find('='));
    const std::string nearest = nearest_names(command, word);
    if (!nearest.empty()) return word + " was not expected; did you mean " + nearest + "?";
    cause = word + " was not expected";
  }
  return cause + "; see " + name + " --help";
}

/// An unset shell variable makes an empty value, which would pass for the flag's absence.
inline void refuse_empty_values(CLI::App& app) {
  for (CLI::App* command : app.get_subcommands({})) {
    for (CLI::Option* option : command->get_options()) {
      if (option->get_items_expected_max() == 0 || option->check_name("--system")) continue;
      option->check([](const std::string& value) { return value.empty() ? "the value is empty" : ""; });
    }
  }
}

}  // namespace program
