// The definitions for input_files.hpp.
#pragma once

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/data/input_files.hpp"
#include "quern/io/json_field.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern {

QUERN_INLINE std::string PassedOver::summary() const {
  std::string kinds;
  const auto add = [&](const std::set<std::filesystem::path>& paths, const char* kind) {
    if (paths.empty()) return;
    kinds += detail::message(kinds.empty() ? ": " : "; ", paths.size(), ' ', kind, " (", paths.begin()->string());
    auto next = std::next(paths.begin());
    for (int shown = 1; shown < 3 && next != paths.end(); ++shown) kinds += ", " + (next++)->string();
    kinds += next == paths.end() ? ")" : ", ...)";
  };
  add(special, "as a pipe, socket or device");
  add(clutter, "as a backup, a system file or another command's output");
  add(output, "as quern's own output");
  return detail::message("passed over ", size(), size() == 1 ? " entry" : " entries", " of the input", kinds);
}

namespace detail {

// clang-format off
/// What file managers, editors and job schedulers leave behind, as patterns in lower case.
inline constexpr std::array clutter_names{
    "thumbs.db", "ehthumbs*.db", "desktop.ini", "$recycle.bin", "system volume information", "*:zone.identifier",
    "__macosx", "icon\r", "@eadir", "lost+found", "__pycache__",
    "*~", "#*#", "~$*", "*.bak", "*.sw[op]", "*.tmp", "*.crdownload",
    "dataset_dict.json", "nohup.out", "slurm-[0-9]*.out"};
/// What a TrainingRun and the program write in a run's folder, and what they set aside there.
inline constexpr std::array run_output_names{
    "checkpoints", "config.toml", "metrics.jsonl", "report.html", "report-samples.jsonl", "tensorboard", "model", "adapter", "failed",
    "*.unused-[0-9]*"};
inline constexpr std::array prepare_output_names{
    "quern-data.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates",
    "shard-[0-9][0-9][0-9][0-9][0-9][0-9].[bin][idp][nxy]"};
// clang-format on

inline bool matches_any(const std::string& name, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; });
}

QUERN_INLINE std::vector<std::filesystem::path> saved_dataset_files(const std::filesystem::path& folder) {
  if (!path_exists(folder / "dataset_info.json") || !path_exists(folder / "state.json")) return {};
  const Json state = read_json(folder / "state.json");
  std::vector<std::filesystem::path> files;
  JsonField(state, folder / "state.json")["_data_files"].for_each([&](const JsonField& file) {
    const std::string name = file["filename"].text();
    if (!is_plain_name(name) || !path_exists(folder / name))
      file.refuse("names ", name, ", which is not in that folder");
    files.push_back(folder / name);
  });
  return files;
}

inline bool has_clutter_name(const std::filesystem::path& path) {
  // Beside a saved dataset's tables lie its descriptions, and copies that were made from it.
  const std::string name = path.filename();
  if (name == "state.json" || name == "dataset_info.json" || (name.starts_with("cache-") && name.ends_with(".arrow")))
    return !saved_dataset_files(path.parent_path()).empty();
  return matches_any(ascii_lower(path.filename().native()), clutter_names);
}

inline bool holds_checkpoint(const std::filesystem::path& run) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(run / "checkpoints", error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().native().starts_with("step-") && path_exists(entry->path() / "checkpoint.json"))
      return true;
  }
  return false;
}

QUERN_INLINE bool is_open_as(const struct stat& file, int descriptor) {
  struct stat opened{};
  return S_ISREG(file.st_mode) && ::fstat(descriptor, &opened) == 0 && opened.st_dev == file.st_dev &&
         opened.st_ino == file.st_ino;
}

QUERN_INLINE InputFilter::InputFilter(const Paths& paths, InputOptions options, bool reads_shards)
    : options_(std::move(options)),
      reads_shards_(reads_shards),
      // A list of nothing else, as from *.bak, asks for them.
      drops_named_clutter_(!options_.keep_clutter && !std::all_of(paths.begin(), paths.end(), has_clutter_name)) {}

QUERN_INLINE bool InputFilter::passes_over(const std::filesystem::path& entry) {
  const List list = list_for(entry);
  if (list != nullptr) (passed_over_.*list).insert(entry);
  return list != nullptr;
}

QUERN_INLINE std::vector<std::filesystem::path> InputFilter::matches(const std::filesystem::path& pattern) {
  std::vector<std::filesystem::path> all = expand_glob(pattern), kept;
  if (all.front() == pattern) {
    // A shell may have expanded a pattern.
    std::error_code absent;
    const bool is_own = is_own_output(pattern);
    const bool is_clutter =
        drops_named_clutter_ && has_clutter_name(pattern) && !std::filesystem::is_other(pattern, absent);
    if (!is_own && !is_clutter) return all;
    (is_own ? passed_over_.output : passed_over_.clutter).insert(pattern);
    return {};
  }
  const auto named_parts = std::distance(pattern.begin(), std::find_if(pattern.begin(), pattern.end(), has_wildcard));
  std::vector<std::pair<List, std::filesystem::path>> left_out;
  for (const std::filesystem::path& match : all) {
    std::filesystem::path above;
    List list = nullptr;
    Index depth = 0;
    for (auto part = match.begin(); part != match.end() && list == nullptr; ++part) {
      above /= *part;
      if (++depth > named_parts) list = list_for(above);
    }
    if (list == nullptr) kept.push_back(match);
    if (list != nullptr) left_out.emplace_back(list, above);
  }
  // A pattern such as *.bak or part-*.fifo, which matches nothing else, asks for them.
  const bool is_selective = pattern.filename().native().find_first_not_of('*') != std::string::npos;
  const auto is_own = [](const auto& entry) { return entry.first == &PassedOver::output; };
  if (kept.empty() && is_selective && std::ranges::none_of(left_out, is_own)) return all;
  for (const auto& [list, path] : left_out) (passed_over_.*list).insert(path);
  return kept;
}

QUERN_INLINE std::vector<std::filesystem::path> InputFilter::files(const std::filesystem::path& pattern) {
  if (pattern == "-") return {pattern};
  std::vector<std::filesystem::path> found;
  for (const std::filesystem::path& match : matches(pattern)) {
    if (options_.walk_folders && is_folder(match)) {
      for (auto& file : files_below(match, [&](const auto& entry) { return passes_over(entry); }))
        found.push_back(std::move(file));
    } else if (!takes_every_file() && is_run_folder(match)) {
      passed_over_.output.insert(match);
    } else {
      found.push_back(match);
    }
  }
  return found;
}

QUERN_INLINE bool InputFilter::is_run_folder(const std::filesystem::path& folder) const {
  // A run makes its lock before any other file, but other programs use that name too, and a copy may lack it.
  std::error_code absent;
  return holds_checkpoint(folder) ||
         (path_exists(folder / ".lock") &&
          (path_exists(folder / "metrics.jsonl") || std::filesystem::equivalent(folder, options_.output, absent)));
}

QUERN_INLINE std::filesystem::path InputFilter::owner_of(const std::filesystem::path& entry) const {
  const std::string name = entry.filename();
  std::filesystem::path folder = entry.has_parent_path() ? entry.parent_path() : ".";
  if (matches_any(name, run_output_names) && is_run_folder(folder)) return folder;
  if (!reads_shards_ && matches_any(name, prepare_output_names) && path_exists(folder / record_name)) return folder;
  return {};
}

QUERN_INLINE bool InputFilter::is_own_output(const std::filesystem::path& entry) const {
  if (options_.output.empty()) return false;
  const std::filesystem::path owner = owner_of(entry);
  std::error_code absent;
  return !owner.empty() && std::filesystem::equivalent(owner, options_.output, absent);
}

QUERN_INLINE InputFilter::List InputFilter::list_for(const std::filesystem::path& entry) const {
  const bool is_output = !takes_every_file() && !owner_of(entry).empty();
  if (is_output && (options_.output.empty() || is_own_output(entry))) return &PassedOver::output;
  if (struct stat status{}; ::stat(entry.c_str(), &status) == 0) {
    if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return &PassedOver::special;
    if (takes_every_file()) return nullptr;
    if (is_open_as(status, STDOUT_FILENO) || is_open_as(status, STDERR_FILENO)) return &PassedOver::output;
  }
  const bool is_clutter = is_output || has_clutter_name(entry);
  return is_clutter && !options_.keep_clutter ? &PassedOver::clutter : nullptr;
}

}  // namespace detail

QUERN_INLINE InputFiles find_input_files(const Paths& paths, const InputOptions& options) {
  detail::require(!paths.empty(), "there is no text file in an empty list");
  detail::InputFilter filter(paths, options);
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& pattern : paths) {
    for (auto& file : filter.files(pattern)) files.push_back(std::move(file));
  }
  detail::require(!files.empty(), "there is no text file in ", paths.begin()->native(), filter.why_none());
  return {std::move(files), filter.passed_over()};
}

}  // namespace quern
