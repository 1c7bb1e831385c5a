// The flags that choose how a model's replies are scored, for GRPO and for quern eval.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>
#include <vector>

#include "quern/eval/reward_command.hpp"
#include "run_flags.hpp"

namespace program {

struct RewardFlags {
  std::vector<std::string> names{};
  std::string command_line{};
  double timeout = 60;

  void add_to(CLI::App& command, const std::string& help) {
    const std::vector<std::string> known(quern::reward_names.begin(), quern::reward_names.end());
    const auto underscored = [](std::string name) {
      std::ranges::replace(name, '-', '_');
      return name;
    };
    command.add_option("--reward", names, help)->delimiter(',')->transform(underscored)->check(CLI::IsMember(known));
    CLI::Option* own = command
                           .add_option("--reward-command", command_line,
                                       "A shell command that reads a line of JSON for each reply, and prints its score")
                           ->type_name("CMD");
    add_duration(command, "--reward-timeout", timeout, "The longest that it may take for a batch; 0 for no limit")
        ->default_str("60s")
        ->needs(own);
  }

  std::vector<quern::Reward> rewards() const {
    std::vector<quern::Reward> all;
    for (const std::string& name : names) {
      if (std::ranges::count(all, name, &quern::Reward::name) == 0) all.push_back(quern::reward_named(name));
    }
    if (!command_line.empty()) all.push_back(quern::reward_command(command_line, timeout));
    return all;
  }
};

}  // namespace program
