// Refusing a flag that the chosen objective or task would not use.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>
#include <vector>

#include "quern/core/error.hpp"

namespace program {

/// Flags that only some values of another flag use.
struct FlagOwners {
  std::vector<std::string> values, flags;
};

inline void refuse_unused_flags(const CLI::App& command, const std::string& chooser, const std::string& chosen,
                                const std::vector<FlagOwners>& table) {
  for (const auto& [values, flags] : table) {
    std::string owners;
    for (const std::string& value : values) owners += (owners.empty() ? "" : " or ") + value;
    for (const std::string& flag : flags) {
      quern::detail::require(command.count(flag) == 0 || std::ranges::count(values, chosen) > 0, flag, " is for ",
                             chooser, ' ', owners, ", not ", chosen);
    }
  }
}

}  // namespace program
