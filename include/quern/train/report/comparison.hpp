// One page that shows several runs on the same charts.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "quern/train/checkpoint_record.hpp"

namespace quern {

/// Only the folder must be given. The run may be unfinished, or still going on.
struct ComparedRun {
  std::filesystem::path folder{};
  Settings settings{};    ///< besides those of its newest checkpoint
  std::string command{};  ///< that starts such a run
};

/// The HTML of a page with the runs' figures and curves, and the settings in which they differ.
std::string compare_runs(const std::vector<ComparedRun>& runs);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/report/comparison-inl.hpp"
#endif
