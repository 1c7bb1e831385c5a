// The folder of a run: who may write to it, and which checkpoints it holds.
#pragma once

#include <deque>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/atomic_folder.hpp"
#include "quern/train/checkpoint_record.hpp"

namespace quern {
namespace detail {

inline constexpr const char* run_checkpoints_name = "checkpoints";
inline constexpr const char* run_metrics_name = "metrics.jsonl";
inline constexpr const char* run_page_name = "report.html";
inline constexpr const char* run_samples_name = "report-samples.jsonl";
inline constexpr const char* run_reference_name = "reference.safetensors";
inline constexpr const char* run_events_name = "tensorboard";

inline constexpr const char* steps_setting = "the number of steps";
inline constexpr const char* base_model_setting = "the base model";  // its fingerprint

bool holds_result(const std::filesystem::path& run);

inline std::string checkpoint_name(Index step) { return message("step-", std::setfill('0'), std::setw(8), step); }

/// The step in a checkpoint's name, or -1 for any other name.
Index step_in_name(const std::filesystem::path& path);

}  // namespace detail

/// The checkpoints in the folder of a run, oldest first. They have not been verified.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& run);

namespace detail {

/// It changes nothing before `begin`, so that bad input leaves no trace.
class RunFolder {
 public:
  /// Locks a folder that exists, and refuses one that holds a run unless that may be continued.
  RunFolder(std::filesystem::path path, bool may_continue);

  std::filesystem::path path_of_step(Index step) const { return path_ / run_checkpoints_name / checkpoint_name(step); }

  /// Whether the file system has locks at all.
  bool is_guarded() const { return guarded_; }

  void begin();

  /// Renames an entry, so that it is not resumed from, replaced or removed.
  static std::filesystem::path set_aside(const std::filesystem::path& entry);

  /// Call it after each checkpoint is saved. The folder is listed only the first time.
  void add_checkpoint(Index step);

  /// Removes all but the last `keep` checkpoints and the milestones. One whose record cannot be read may be a
  /// milestone. Returns how many records it read, which is each one once in a run, however many milestones there are.
  Index prune(Index keep);

 private:
  static bool is_ordinary(const std::filesystem::path& checkpoint);
  void refuse_earlier_run() const;

  /// The system drops the lock when its process ends, however it ends. It is on a file, since NFS cannot lock a folder.
  void lock();

  std::filesystem::path path_;
  Descriptor lock_;
  bool guarded_ = true;
  std::deque<std::filesystem::path> unexamined_;  // the checkpoints that prune has yet to look at, oldest first
};

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/run_folder-inl.hpp"
#endif
