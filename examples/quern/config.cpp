// The definitions for config.hpp.
#include "config.hpp"

#include <algorithm>
#include <cctype>
#include <iostream>
#include <map>
#include <set>
#include <sstream>
#include <string_view>

#include "quern/io/atomic_file.hpp"
#include "quern/io/json.hpp"
#include "quern/train/pretraining/recipe.hpp"
#include "quern/train/run_folder.hpp"
#include "usage.hpp"

namespace program {
namespace config {

using quern::detail::message;
using quern::detail::require;

constexpr std::string_view heading = "# The flags of this run, as quern recorded them.\n";
constexpr std::string_view format_version = "1";
constexpr const char* file_name = "config.toml";

/// Each flag on the command line, with the word that may be its value.
std::map<std::string, std::string> flags_in(const std::vector<std::string>& words) {
  std::map<std::string, std::string> flags;
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    const std::size_t mark = word->find('=');
    if (!word->starts_with("--")) continue;
    flags[word->substr(0, mark)] = mark != std::string::npos ? word->substr(mark + 1)
                                   : word + 1 != words.end() ? word[1]
                                                             : "";
  }
  return flags;
}

/// CLI11 also reads INI files, and so would pass over much that is wrong in TOML.
void check_lines(const std::string& text, const std::string& file) {
  std::istringstream lines(text);
  bool is_inside = false;  // a list or a string of several lines
  quern::Index number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::size_t start = line.find_first_not_of(" \t"), mark = line.find('=');
    if (start == std::string::npos || line[start] == '#') continue;
    const std::size_t value = mark == std::string::npos ? mark : line.find_first_not_of(" \t", mark + 1);
    const bool has_long_quotes = line.find(R"(""")") != std::string::npos || line.find("'''") != std::string::npos;
    if (is_inside || line[start] == '[') {
      is_inside = is_inside && line.find(']') == std::string::npos && !has_long_quotes;
      continue;
    }
    require(value != std::string::npos && mark > start, file, ", line ", number,
            ": a setting must be like steps = 100");
    const char first = line[value];
    is_inside = first == '[' ? line.find(']', value) == std::string::npos
                             : has_long_quotes && line.find(line.substr(value, 3), value + 3) == std::string::npos;
    const bool is_quoted = first == '"' || first == '\'';
    require(is_inside || !is_quoted || line.find(first, value + 1) != std::string::npos, file, ", line ", number,
            ": a string never ends");
    require(static_cast<unsigned char>(first) != 0xE2, file, ", line ", number, ": a string needs straight quotes");
  }
  require(!is_inside, file, ": a list or string never ends, so the file may have been cut short");
}

std::vector<CLI::ConfigItem> items_in(std::string text, const std::string& file) try {
  std::ranges::replace(text, '\r', '\n');
  check_lines(text, file);
  std::istringstream stream(text);
  return CLI::ConfigTOML().from_config(stream);
} catch (const CLI::Error& error) {
  quern::detail::fail(file, ": ", error.what());
}

/// Whether the item describes the file, and is no flag.
bool is_about_the_file(const CLI::ConfigItem& item, const std::string& file, const std::string& command, bool is_own) {
  const std::string value = item.inputs.empty() ? "" : item.inputs[0];
  require(item.name != "config-version" || value == format_version, file, " has config-version ", value,
          ", and this quern reads ", format_version);
  require(item.name != "command" || value == command, is_own ? "the run was started by" : file + " is for", " quern ",
          value, ", not quern ", command);
  return item.name == "config-version" || item.name == "command" || item.name == "version";
}

void add_words(const CLI::Option& option, const CLI::ConfigItem& item, const std::string& file,
               std::vector<std::string>& words) {
  const std::string flag = option.get_name();
  if (option.get_items_expected_max() == 0) {
    const bool is_on = item.inputs == std::vector<std::string>{"true"};
    require(is_on || item.inputs == std::vector<std::string>{"false"}, file, ": ", item.name, " must be true or false");
    if (is_on) words.push_back(flag);
    return;
  }
  const bool is_repeatable = option.get_expected_max() > 1 || option.get_trigger_on_parse();
  require(is_repeatable || item.inputs.size() == 1, file, ": ", item.name, " takes one value, not ",
          item.inputs.size());
  for (const std::string& value : item.inputs) {
    words.push_back(value.empty() ? flag : message(flag, '=', value));
    if (value.empty()) words.emplace_back();
  }
}

bool names_paths(const CLI::Option& option) {
  const std::string type = option.get_type_name().substr(0, option.get_type_name().find(':'));
  return std::set<std::string>{"PATH", "FILE", "GLOB", "DIR", "MODEL"}.contains(type) ||
         option.check_name("--tokenizer");
}

std::string toml_of(const CLI::Option& option, const std::string& value) {
  const bool is_path = option.check_name("--recipe") ? !quern::recipe_named(value)
                                                     : names_paths(option) && value != "-" &&
                                                           (value != "bytes" || !option.check_name("--tokenizer"));
  const bool is_number =
      (option.get_type_name() == "N" || option.get_type_name() == "X") && quern::detail::Json::accept(value);
  return is_number ? value : quern::detail::print_json(is_path ? std::filesystem::absolute(value).string() : value);
}

/// As one word of a POSIX shell.
std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-+=.,/:@%").find(letter) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string text = "'";
  for (const char letter : word) text += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return text + '\'';
}

}  // namespace config

void add_config_flags(CLI::App& app) {
  for (CLI::App* command : app.get_subcommands({}))
    command->add_option("--config", "Take flags from this TOML file; those given here override it")
        ->type_name("FILE.toml")
        ->group("Options");
}

std::vector<std::string> with_config(const CLI::App& app, std::vector<std::string> words) {
  using namespace config;
  const auto commands =
      app.get_subcommands([&](const CLI::App* one) { return !words.empty() && one->check_name(words[0]); });
  std::map<std::string, std::string> given = flags_in(words);
  if (commands.empty() || given.contains("--help")) return words;
  const CLI::App& command = *commands[0];
  const bool is_own = !given.contains("--config") && given.contains("--resume") && given.contains("--out") &&
                      command.get_option_no_throw("--resume-from") != nullptr && !given.contains("--data") &&
                      !given.contains("--text");
  const std::string file = is_own ? (std::filesystem::path(given["--out"]) / file_name).string() : given["--config"];
  if (file.empty()) return words;
  require(!is_own || quern::detail::path_exists(file), given["--out"], " has no ", file_name,
          " to resume by; give the flags that started the run");
  for (CLI::ConfigItem& item : items_in(quern::detail::read_limited_text(file), file)) {
    std::ranges::replace(item.name, '_', '-');
    if (item.name == "++" || item.name == "--") continue;  // CLI11's marks of a section
    if (!item.parents.empty()) {
      const auto sections = app.get_subcommands([&](const CLI::App* one) { return one->check_name(item.parents[0]); });
      require(item.parents.size() == 1 && !sections.empty(), file, ": the section of ", item.fullname(),
              " must be a command's name");
      if (sections[0] != &command) continue;
    }
    if (is_about_the_file(item, file, command.get_name(), is_own)) continue;
    const CLI::Option* option = item.name == "config" ? nullptr : command.get_option_no_throw("--" + item.name);
    const std::string nearest = option == nullptr ? nearest_names(command, "--" + item.name) : "";
    require(option != nullptr, file, ": quern ", command.get_name(), " has no setting \"", item.name, '"',
            nearest.empty() ? "" : "; did you mean " + nearest + "?");
    const auto is_given = [&](const CLI::Option* one) { return given.contains(one->get_name()); };
    // These two do not exclude each other, since a run that had a budget may be resumed with --steps.
    const bool is_replaced =
        (item.name == "steps" && given.contains("--budget")) || (item.name == "budget" && given.contains("--steps"));
    if (!is_given(option) && !is_replaced && std::ranges::none_of(option->get_excludes(), is_given))
      add_words(*option, item, file, words);
  }
  return words;
}

std::string config_of(const CLI::App& command) {
  using namespace config;
  const std::set<std::string> for_this_start{"--config",   "--out",     "--resume", "--resume-from",
                                             "--max-time", "--profile", "--gpu"};
  std::string text = message(heading, "config-version = ", format_version,
                             "\nversion = \"" QUERN_VERSION "\"\ncommand = \"", command.get_name(), "\"\n\n");
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() == 0 || for_this_start.contains(option->get_name())) continue;
    std::string values;
    for (const std::string& value : option->results()) values += (values.empty() ? "" : ", ") + toml_of(*option, value);
    if (option->get_items_expected_max() == 0) values = option->as<bool>() ? "true" : "false";
    const bool is_list = option->get_expected_max() > 1;
    text += message(option->get_name().substr(2), " = ", is_list ? "[" : "", values, is_list ? "]\n" : "\n");
  }
  return text;
}

RecordedFlags read_recorded_flags(const std::string& text, const std::string& file) {
  using namespace config;
  RecordedFlags flags;
  std::string name, words;
  for (const CLI::ConfigItem& item : items_in(text, file)) {
    if (item.name == "command" && !item.inputs.empty()) name = item.inputs[0];
    if (item.name == "command" || item.name == "version" || item.name == "config-version") continue;
    const std::string flag = "--" + item.name;
    // A string is always in quotes, so only a switch stands bare in the file.
    const bool is_switch = text.find(message('\n', item.name, " = true")) != std::string::npos;
    if (text.find(message('\n', item.name, " = false")) != std::string::npos) continue;
    for (const std::string& value : item.inputs) {
      words +=
          message(' ', shell_word(flag), is_switch ? "" : (value.starts_with('-') ? "=" : " ") + shell_word(value));
      std::string& listed = flags.values[flag];
      listed += (listed.empty() ? "" : ", ") + (is_switch ? "on" : value);
    }
  }
  flags.command = message("quern ", shell_word(name), words);
  return flags;
}

RecordedFlags read_recorded_flags(const std::filesystem::path& run) {
  const std::filesystem::path path = run / config::file_name;
  if (!quern::detail::path_exists(path)) return {};
  const std::string text = quern::detail::read_limited_text(path);
  return text.starts_with(config::heading) ? read_recorded_flags(text, path) : RecordedFlags();
}

void save_config(const std::filesystem::path& run, const std::string& config) {
  const std::filesystem::path path = run / config::file_name;
  if (quern::detail::path_exists(path) && !quern::read_file(path).starts_with(config::heading))
    std::cerr << path.string() << " is now " << quern::detail::RunFolder::set_aside(path).filename().string() << '\n';
  quern::write_file(path, config);
}

}  // namespace program
