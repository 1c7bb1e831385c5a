// Making and removing a folder so that its name never holds half of it.
#pragma once

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "quern/io/atomic_file.hpp"

namespace quern::detail {

/// What a folder holds, in order; nothing if there is no such folder.
inline std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) fail_on_file("list", folder, error.value());
  std::sort(paths.begin(), paths.end());
  return paths;
}

inline bool is_link(const std::filesystem::path& path) {
  std::error_code absent;
  return std::filesystem::is_symlink(path, absent);
}

/// Whether a writer that was killed has left it, or one is still at work on it.
inline bool is_partial(const std::filesystem::path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') && name.ends_with(partial_suffix);
}

inline void remove_tree(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  if (error) fail_on_file("remove", path, error.value());
}

/// Removes what killed writers left in a folder. Only whoever has the folder to itself may call it.
inline void remove_partial_entries(const std::filesystem::path& folder) {
  for (const std::filesystem::path& path : list_folder(folder)) {
    if (is_partial(path)) remove_tree(path);
  }
}

inline std::filesystem::path partial_name_for(const std::filesystem::path& path) {
  return path.parent_path() / message('.', path.filename().string(), '.', ::getpid(), partial_suffix);
}

inline void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_on_file(message("rename ", from.string(), " to"), to);
  sync_folder(to.parent_path());
}

/// Hides the folder first, so that a kill leaves all of it or none under its name.
inline void remove_folder(const std::filesystem::path& folder) {
  const std::filesystem::path hidden = partial_name_for(folder);
  remove_tree(hidden);
  rename_durably(folder, hidden);
  remove_tree(hidden);
}

/// A hidden folder that takes its real name on commit(), and is otherwise removed. Fill it through AtomicFile, which
/// puts each file on the disk.
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& path)
      : path_(path.has_filename() ? path : path.parent_path()), temporary_(partial_name_for(path_)) {
    if (path_exists(path_)) fail_on_file("create the folder", path_, EEXIST);
    remove_tree(temporary_);
    create_folders(temporary_);
  }
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder() {
    std::error_code ignored;
    if (!temporary_.empty()) std::filesystem::remove_all(temporary_, ignored);
  }

  const std::filesystem::path& temporary() const { return temporary_; }

  void commit() {
    rename_durably(temporary_, path_);
    temporary_.clear();
  }

 private:
  std::filesystem::path path_, temporary_;
};

}  // namespace quern::detail
