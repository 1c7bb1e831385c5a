// A reward that another program computes, in any language. docs/grpo.md describes the lines that it reads and writes.
#pragma once

#include <string>

#include "quern/eval/rewards.hpp"

namespace quern {

/// Runs `command` in the shell, anew for each batch. It reads a line of JSON for each completion, and prints a line
/// with the score of each. A model's text reaches it only as a string in those lines. After `timeout` seconds it is
/// killed, with all that it has started; 0 is no limit.
Reward reward_command(std::string command, double timeout = 60);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/eval/reward_command-inl.hpp"
#endif
