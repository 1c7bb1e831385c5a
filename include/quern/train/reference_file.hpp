// The file in which a run keeps its objectives' ReferenceScores. docs/formats.md describes it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "quern/train/objective.hpp"

namespace quern::detail {

struct KeptScores {
  std::string name;      ///< of its tensor
  std::string identity;  ///< of the model and the examples that it is for
  ReferenceScores* scores;
};

/// Leaves alone those that the file lacks, or has for another identity. It is an InputError if the file is damaged.
void read_reference_file(const std::filesystem::path& path, const std::vector<KeptScores>& wanted);

void write_reference_file(const std::filesystem::path& path, const std::vector<KeptScores>& kept);

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/train/reference_file-inl.hpp"
#endif
