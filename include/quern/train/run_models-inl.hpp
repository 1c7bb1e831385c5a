// The definitions for run_models.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/io/hub/cache.hpp"
#include "quern/train/run_models.hpp"

namespace quern {
namespace detail {

inline bool holds_adapter(const std::filesystem::path& folder) {
  return path_exists(folder / "adapter_config.json") && !path_exists(folder / "config.json");
}

inline bool holds_model_or_adapter(const std::filesystem::path& folder) {
  return path_exists(folder / "config.json") || holds_adapter(folder);
}

/// `record` is that of a checkpoint of the adapter's run, which knows its base.
inline void take_folder(const std::filesystem::path& folder, const std::optional<CheckpointRecord>& record,
                        FoundModel& found) {
  found.model = folder;
  if (!holds_adapter(folder)) return;
  const Json settings = read_json(folder / "adapter_config.json");
  const Json name = settings.is_object() ? settings.value("base_model_name_or_path", Json()) : Json();
  const std::string base = name.is_string() ? name.get<std::string>() : "";
  found.adapter = folder;
  found.model = base.empty() || path_exists(base) ? base : find_cached_model(base).value_or(base).string();
  require(path_exists(found.model), folder.string(), " holds an adapter",
          base.empty() ? "" : ", whose base " + base + " is not there",
          "; give it with `load_adapter`, and its base as the model");
  if (!record || !record->settings.fixed.contains(base_model_setting)) return;
  require(read_model_source(found.model).fingerprint == record->settings.fixed.at(base_model_setting), folder.string(),
          " holds an adapter, but ", base, " is no longer the base that it was trained on");
}

inline bool is_last_step(const CheckpointRecord& record) {
  const auto steps = record.settings.adjustable.find(steps_setting);
  return steps != record.settings.adjustable.end() && steps->second == std::to_string(record.step);
}

/// A run that was extended, and killed before it wrote its model again, has a result that is older than its last step.
inline bool is_older(const std::filesystem::path& result, const std::filesystem::path& checkpoint) {
  std::error_code absent;
  return std::filesystem::last_write_time(result, absent) <
         std::filesystem::last_write_time(checkpoint / checkpoint_record_name, absent);
}

}  // namespace detail

QUERN_INLINE FoundModel find_model(const std::filesystem::path& path) {
  using namespace detail;
  FoundModel found{path};
  if (holds_model_or_adapter(path)) {
    take_folder(path, is_checkpoint(path) ? std::optional(verify_checkpoint(path)) : std::nullopt, found);
    return found;
  }
  const std::filesystem::path result = path / (path_exists(path / "model/config.json") ? "model" : "adapter");
  const bool has_result = holds_model_or_adapter(result);
  std::optional<CheckpointRecord> record;
  for (auto checkpoints = list_checkpoints(path); !checkpoints.empty(); checkpoints.pop_back()) {
    const std::filesystem::path& newest = checkpoints.back();
    try {
      record = CheckpointFolder(newest).record();
      if (has_result && ((is_last_step(*record) && !is_older(result, newest)) || !holds_model_or_adapter(newest)))
        break;
      verify_checkpoint(newest);
    } catch (const DamagedCheckpointError& error) {
      found.notes.push_back(message("warning: ", error.what()));
      if (has_result) break;  // It is newer than any checkpoint that is left.
      continue;
    }
    if (!holds_model_or_adapter(newest)) return found;  // The loader says how to get its model.
    try {
      take_folder(newest, record, found);
    } catch (const InputError&) {
      if (!has_result || !is_last_step(*record)) throw;
      found.adapter.clear();  // Copying a finished run changes its times, and may leave an adapter's base behind.
      break;
    }
    found.notes.push_back(message("using ", newest.string(), ", the run's newest checkpoint"));
    return found;
  }
  require(has_result || !path_exists(path / run_metrics_name), path.string(),
          " holds a run that has no whole checkpoint yet");
  if (has_result) take_folder(result, record, found);
  return found;
}

}  // namespace quern
