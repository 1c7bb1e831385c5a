// The definitions for training_run.hpp.
#pragma once

#include <iomanip>

#include "quern/core/compiled.hpp"
#include "quern/train/training_run.hpp"

namespace quern {

QUERN_INLINE void TrainingRun::add_sample(std::string prompt, std::string text) {
  detail::require(has_begun_, "a run takes samples only once its training has started");
  if (!report_) return;
  report_->add(detail::report::TextSample{report_->page().step(), std::move(prompt), std::move(text)});
  if (!is_training_) report_->write_page();
}

QUERN_INLINE void TrainingRun::add_details(const Settings& details) {
  for (const auto& [name, value] : details) details_[name] = value;
}

QUERN_INLINE void TrainingRun::start_report(const CheckpointSettings& settings, Index steps, const std::string& unit) {
  detail::report::Page& page = report_->page();
  page.status = "Training";
  page.error.clear();
  page.steps = steps;
  page.unit = unit;
  page.command = command_;
  page.settings = details_;
  for (const Settings* part : {&settings.fixed, &settings.adjustable}) page.settings.insert(part->begin(), part->end());
  report_->write_page();
  is_training_ = true;
}

QUERN_INLINE void TrainingRun::end_report(const char* status, const char* error) {
  if (!std::exchange(is_training_, false)) return;
  report_->page().status = status;
  report_->page().error = error;
  report_->write_page();
}

QUERN_INLINE double TrainingRun::seconds() const {
  return std::chrono::duration<double>(Clock::now() - made_at_).count();
}

QUERN_INLINE bool TrainingRun::is_save_owed(Index step) {
  owes_milestone_ = owes_milestone_ || detail::is_due(step, options_.keep_every);
  owes_save_ = owes_save_ || owes_milestone_ || detail::is_due(step, options_.save_every) ||
               (options_.save_seconds > 0 && seconds() - saved_at_ >= options_.save_seconds);
  return owes_save_;
}

QUERN_INLINE std::string TrainingRun::identify(Index size, const char* what, std::uint64_t digest) {
  return detail::message(size, ' ', what, " with the fingerprint ", std::hex, std::setfill('0'), std::setw(16), digest);
}

QUERN_INLINE void TrainingRun::add_settings(CheckpointSettings& settings, const ObjectiveInfo& info,
                                            const std::string& data, const std::string& held_out,
                                            const TrainOptions& loop) {
  settings.fixed.insert(settings.fixed_if_recorded.begin(), settings.fixed_if_recorded.end());
  for (const auto& [name, value] : info.fixed) settings.fixed[name] = value;
  settings.adjustable.insert(info.adjustable.begin(), info.adjustable.end());
  settings.fixed[data_setting] = data;
  settings.fixed["the batch size"] = std::to_string(loop.batch_size);
  settings.fixed["the seed"] = std::to_string(loop.seed);
  settings.adjustable[detail::steps_setting] = std::to_string(loop.steps);
  if (!held_out.empty()) settings.adjustable["the validation data"] = held_out;
  if (loop.validation && loop.validation->size() > 0)
    settings.adjustable["the validation data"] = identify(*loop.validation);
}

QUERN_INLINE void TrainingRun::require_agreement(const detail::AnyRanks& ranks, const CheckpointSettings& settings) {
  Settings all = settings.fixed;
  all.insert(settings.adjustable.begin(), settings.adjustable.end());
  const auto agree = [&](const std::string& name, const std::string& value) {
    detail::require_same_on_ranks(ranks, name, detail::Checksum().add(value).value());
  };
  std::string names;
  for (const auto& [name, value] : all) names += name + '\n';
  agree("the list of settings", names);
  for (const auto& [name, value] : all) agree(name, value);
}

QUERN_INLINE std::string TrainingRun::identify_reference(const Settings& fixed, const std::string& examples) {
  return detail::Checksum().add(detail::print_json(fixed)).add(examples).text();
}

QUERN_INLINE Index TrainingRun::count_scores(const std::vector<detail::KeptScores>& kept) {
  Index count = 0;
  for (const detail::KeptScores& one : kept) count += std::ssize(one.scores->values);
  return count;
}

QUERN_INLINE Index TrainingRun::read_references(const std::vector<detail::KeptScores>& wanted,
                                                const detail::AnyRanks& ranks) const {
  if (count_scores(wanted) > 0) return has_begun_ ? count_scores(wanted) : 0;  // An earlier call has computed them.
  const std::filesystem::path own = options_.folder / detail::run_reference_name;
  const bool is_own = has_begun_ || (origin_.empty() ? options_.resume : is_among_own_checkpoints(origin_));
  const std::filesystem::path path =
      is_own || origin_.empty() ? own : origin_ / ".." / ".." / detail::run_reference_name;
  try {
    if (folder_ && (is_own || !origin_.empty()) && detail::path_exists(path)) detail::read_reference_file(path, wanted);
  } catch (const InputError& error) {
    note("warning: ", error.what(), "; the reference is computed again");
  }
  for (const detail::KeptScores& one : wanted) one.scores->values = gather_lists(ranks, one.scores->values)[0];
  return is_own ? count_scores(wanted) : 0;
}

QUERN_INLINE std::optional<CheckpointRecord> TrainingRun::newest_whole_checkpoint() {
  for (auto paths = list_checkpoints(options_.folder); !paths.empty(); paths.pop_back()) {
    try {
      CheckpointRecord record = verify_checkpoint(paths.back());
      origin_ = paths.back();
      return record;
    } catch (const DamagedCheckpointError& error) {
      note("warning: ", error.what());
    }
  }
  return std::nullopt;
}

QUERN_INLINE std::optional<std::string> TrainingRun::recorded_setting(const std::string& name) const {
  const std::optional<CheckpointRecord> record = peek_at_record();
  if (!record) return std::nullopt;
  for (const Settings* part : {&record->settings.adjustable, &record->settings.fixed}) {
    if (part->contains(name)) return part->at(name);
  }
  return std::nullopt;
}

QUERN_INLINE std::optional<CheckpointRecord> TrainingRun::peek_at_record() const {
  if (!folder_) return std::nullopt;
  std::vector<std::filesystem::path> paths;
  if (options_.resume) paths = list_checkpoints(options_.folder);
  if (!options_.resume_from.empty()) paths.insert(paths.begin(), options_.resume_from);
  for (; !paths.empty(); paths.pop_back()) {
    try {
      return detail::CheckpointFolder(paths.back()).record();
    } catch (const DamagedCheckpointError&) {
      continue;  // `train` reports it.
    }
  }
  return std::nullopt;
}

QUERN_INLINE bool TrainingRun::choose_checkpoint(const CheckpointSettings& settings, Index steps) {
  std::optional<CheckpointRecord> record = options_.resume ? newest_whole_checkpoint() : std::nullopt;
  if (!record && !options_.resume_from.empty()) record = verify_checkpoint(origin_ = options_.resume_from);
  if (!record) {
    if (options_.resume) note(options_.folder.string(), " has no whole checkpoint, so the run starts afresh");
    return false;
  }
  record->settings.fixed.insert(settings.fixed_if_recorded.begin(), settings.fixed_if_recorded.end());
  detail::require_same_settings(origin_, record->settings.fixed, settings.fixed);
  detail::require(record->step <= steps, "cannot resume from ", origin_.string(), ": it has taken ", record->step,
                  " steps, which is more than the ", steps, " that are asked for");
  note("resuming after step ", record->step, ", from ", origin_.string());
  for (const std::string& change : detail::list_changes(record->settings.adjustable, settings.adjustable)) note(change);
  return true;
}

QUERN_INLINE bool TrainingRun::is_among_own_checkpoints(const std::filesystem::path& path) const {
  std::error_code absent;
  return !path.empty() &&
         std::filesystem::equivalent(path / "..", options_.folder / detail::run_checkpoints_name, absent);
}

QUERN_INLINE void TrainingRun::begin(Index step) {
  folder_->begin();
  if (!folder_->is_guarded()) note("warning: this file system has no locks to keep a second run out of the folder");
  std::error_code absent;
  const bool is_own = std::filesystem::equivalent(origin_, folder_->path_of_step(step), absent);
  const auto set_aside = [&](const std::filesystem::path& path) {
    if (!detail::path_exists(path)) return;
    note(path.string(), " is now ", detail::RunFolder::set_aside(path).filename().string(), ", and can be removed");
  };
  if (!is_among_own_checkpoints(origin_) && detail::holds_result(options_.folder)) {  // it has no checkpoint left
    for (const char* name : {detail::run_metrics_name, detail::run_page_name, detail::run_samples_name,
                             detail::run_events_name, "model", "adapter"})
      set_aside(options_.folder / name);
  }
  // Oldest first: until the newest has gone, a resume finds the earlier run whole.
  for (const std::filesystem::path& path : list_checkpoints(options_.folder)) {
    if (detail::step_in_name(path) >= step + (is_own ? 1 : 0)) set_aside(path);
  }
  const bool has_history =
      !origin_.empty() && std::filesystem::canonical(origin_ / "..", absent).filename() == detail::run_checkpoints_name;
  for (const char* name : {detail::run_metrics_name, detail::run_samples_name}) {
    const std::filesystem::path history = origin_ / ".." / ".." / name;
    if (has_history && !is_own && detail::path_exists(history))
      write_file(options_.folder / name, detail::lines_up_to(read_file(history), step));
  }
  metrics_.emplace(options_.folder / detail::run_metrics_name, step);
  report_.emplace(options_.folder, options_.on_note).begin(step);
}

}  // namespace quern
