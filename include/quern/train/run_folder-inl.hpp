// The definitions for run_folder.hpp.
#pragma once

#include <sys/file.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <iterator>
#include <thread>

#include "quern/core/compiled.hpp"
#include "quern/train/run_folder.hpp"

namespace quern {
namespace detail {

/// What shows that a folder holds a run.
inline constexpr std::array run_entries{run_metrics_name,     "model",       "adapter",
                                        run_checkpoints_name, run_page_name, run_samples_name};

QUERN_INLINE bool holds_result(const std::filesystem::path& run) {
  return path_exists(run / "model") || path_exists(run / "adapter");
}

QUERN_INLINE Index step_in_name(const std::filesystem::path& path) {
  const std::string name = path.filename();
  Index step = -1;
  std::from_chars(name.data() + std::min(name.size(), sizeof "step-" - 1), name.data() + name.size(), step);
  return step >= 0 && name == checkpoint_name(step) ? step : -1;
}

}  // namespace detail

QUERN_INLINE std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& run) {
  std::vector<std::filesystem::path> paths = detail::list_folder(run / detail::run_checkpoints_name);
  std::erase_if(paths, [](const auto& path) { return detail::step_in_name(path) < 0; });
  std::sort(paths.begin(), paths.end(),
            [](const auto& a, const auto& b) { return detail::step_in_name(a) < detail::step_in_name(b); });
  return paths;
}

namespace detail {

QUERN_INLINE RunFolder::RunFolder(std::filesystem::path path, bool may_continue) : path_(std::move(path)) {
  if (is_folder(path_)) lock();
  if (!may_continue) refuse_earlier_run();
}

QUERN_INLINE void RunFolder::begin() {
  if (lock_.get() < 0) {
    create_folders(path_);
    lock();
    refuse_earlier_run();  // one that began and ended while this one was getting ready
  }
  remove_partial_entries(path_);
  for (const char* name : run_entries) remove_partial_entries(path_ / name);
}

QUERN_INLINE std::filesystem::path RunFolder::set_aside(const std::filesystem::path& entry) {
  for (int number = 1;; ++number) {
    std::filesystem::path aside = message(entry.string(), ".unused-", number);
    if (path_exists(aside)) continue;
    rename_durably(entry, aside);
    return aside;
  }
}

QUERN_INLINE void RunFolder::add_checkpoint(Index step) {
  if (unexamined_.empty()) {
    std::ranges::copy(list_checkpoints(path_), std::back_inserter(unexamined_));
  } else {
    unexamined_.push_back(path_of_step(step));
  }
}

QUERN_INLINE Index RunFolder::prune(Index keep) {
  Index examined = 0;
  for (; std::ssize(unexamined_) > keep; unexamined_.pop_front(), ++examined) {
    if (is_ordinary(unexamined_.front())) remove_folder(unexamined_.front());
  }
  return examined;
}

QUERN_INLINE bool RunFolder::is_ordinary(const std::filesystem::path& checkpoint) try {
  return !CheckpointFolder(checkpoint).record().milestone;
} catch (const InputError&) {
  return false;
}

QUERN_INLINE void RunFolder::refuse_earlier_run() const {
  std::error_code unreadable;  // reported when the folder is made
  for (const char* name : run_entries) {
    require(!std::filesystem::exists(std::filesystem::symlink_status(path_ / name, unreadable)), path_.string(),
            " already holds a run (", name, "); continue it with `resume`, choose another `folder`, or remove it");
  }
}

QUERN_INLINE void RunFolder::lock() {
  const int number = open_file(path_ / ".lock", O_RDWR | O_CREAT);
  if (number < 0) fail_on_file("write to", path_);
  lock_ = Descriptor(number);
  // A process that was killed a moment ago may still be giving back its memory.
  for (int attempt = 0; ::flock(number, LOCK_EX | LOCK_NB) != 0; ++attempt) {
    guarded_ = errno == EWOULDBLOCK || errno == EINTR;
    if (!guarded_) return;
    require(attempt < 100, "another run is using ", path_.string(), "; stop it, or choose another `folder`");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace detail
}  // namespace quern
