// Flags from a TOML file, and the config.toml in which a run keeps its own.
#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace program {

/// Gives every command --config.
void add_config_flags(CLI::App& app);

/// The command line, with the settings of its --config that it does not override. A run that is resumed without naming
/// its data gets those of its own config.toml.
std::vector<std::string> with_config(const CLI::App& app, std::vector<std::string> words);

/// The flags that a command was given, without those that are for this start alone. Paths become absolute.
std::string config_of(const CLI::App& command);

/// The flags in the text that `config_of` gives.
struct RecordedFlags {
  std::string command{};  ///< for a shell
  std::map<std::string, std::string> values{};
};

RecordedFlags read_recorded_flags(const std::string& text, const std::string& file);
/// Nothing for a run that has no config.toml of its own.
RecordedFlags read_recorded_flags(const std::filesystem::path& run);

/// A config.toml that no run wrote is set aside, not lost.
void save_config(const std::filesystem::path& run, const std::string& config);

}  // namespace program
