// What train and finetune say about the files that their data flags name.
#pragma once

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "quern/io/glob.hpp"

namespace program {

inline std::vector<std::filesystem::path> files_named(const std::vector<std::string>& patterns) {
  std::vector<std::filesystem::path> files;
  for (const std::string& pattern : patterns) {
    if (pattern != "-") std::ranges::copy(quern::detail::expand_glob(pattern), std::back_inserter(files));
  }
  return files;
}

inline void warn_of_leak(const std::vector<std::filesystem::path>& training,
                         const std::vector<std::filesystem::path>& validation) {
  std::error_code ignored;
  std::set<std::filesystem::path> trained;
  for (const auto& path : training) trained.insert(std::filesystem::canonical(path, ignored));
  trained.erase(std::filesystem::path());  // pipes
  const auto leaked = std::ranges::find_if(
      validation, [&](const auto& path) { return trained.contains(std::filesystem::canonical(path, ignored)); });
  if (leaked == validation.end()) return;
  std::cerr << "warning: " << leaked->string() << " is in --data as well as --val-data, so val_loss will be too low\n";
}

inline std::string listed(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  return list;
}

}  // namespace program
