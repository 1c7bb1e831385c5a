// The rows of several files, numbered from 0 over all of them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "quern/data/conversations/row_file.hpp"
#include "quern/data/input_files.hpp"

namespace quern::detail {

/// A folder that the `datasets` library saved stands for its Arrow files.
inline std::vector<std::filesystem::path> row_files_of(const std::filesystem::path& pattern) {
  if (auto tables = saved_dataset_files(pattern); !tables.empty()) return tables;
  return find_input_files(pattern, {.keep_clutter = true, .walk_folders = false}).files;
}

/// Copies share the files.
class RowFiles {
 public:
  RowFiles(const Paths& paths, const Containers& containers) {
    for (const std::filesystem::path& pattern : paths) {
      if (name_.size() < 200)
        name_.append(name_.empty() ? "" : ", ").append(pattern.string());
      else if (!name_.ends_with(" and others"))
        name_ += " and others";
      for (const auto& path : row_files_of(pattern))
        starts_.push_back(starts_.back() + files_->emplace_back(path, containers).size());
    }
  }

  Index size() const { return starts_.back(); }
  std::string name() const { return name_.empty() ? "the list of files" : name_; }
  std::string place(Index row) const { return file_of(row).place(number_of(row)); }
  bool is_doubtful(Index row) const { return file_of(row).is_doubtful(number_of(row)); }
  jinja::Value read(Index row, jinja::Arena& arena) const { return file_of(row).read(number_of(row), arena); }

 private:
  Index find(Index row) const { return std::ranges::upper_bound(starts_, row) - starts_.begin() - 1; }
  const RowFile& file_of(Index row) const { return (*files_)[find(row)]; }
  Index number_of(Index row) const { return row - starts_[find(row)]; }

  std::shared_ptr<std::vector<RowFile>> files_ = std::make_shared<std::vector<RowFile>>();
  std::vector<Index> starts_{0};
  std::string name_;
};

}  // namespace quern::detail
