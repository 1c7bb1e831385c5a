// The definitions for checkpoint_record.hpp.
#pragma once

#include <array>

#include "quern/core/compiled.hpp"
#include "quern/io/atomic_folder.hpp"
#include "quern/train/checkpoint_record.hpp"

namespace quern {
namespace detail {

QUERN_INLINE std::vector<std::string> list_changes(const Settings& before, const Settings& now) {
  Settings all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> changes;
  for (const auto& entry : all) {
    const auto value_in = [&](const Settings& settings) {
      return settings.contains(entry.first) ? settings.at(entry.first) : "not set";
    };
    if (value_in(before) == value_in(now)) continue;
    changes.push_back(detail::message(entry.first, " was ", value_in(before), ", and is now ", value_in(now)));
  }
  return changes;
}

inline constexpr Index checkpoint_version = 1;

inline constexpr std::array checkpoint_tensor_files{checkpoint_weights_name, checkpoint_optimizer_name};

QUERN_INLINE std::string checksum_of_record(Json record) {
  record.erase("xxh64");
  return Checksum().add(print_json(record)).text();
}

QUERN_INLINE void write_checkpoint_record(const std::filesystem::path& folder, const CheckpointRecord& record) {
  Json json{{"quern_checkpoint_version", checkpoint_version},
            {"step", record.step},
            {"samples", record.samples},
            {"milestone", record.milestone},
            {"fixed", record.settings.fixed},
            {"adjustable", record.settings.adjustable}};
  if (record.random_draws > 0) json["random_draws"] = record.random_draws;
  for (const std::filesystem::path& file : list_folder(folder)) {
    if (is_folder(file)) continue;
    json["files"][file.filename().string()] = {{"bytes", InputFile(file).size()},
                                               {"xxh64", checksum_of_file(file).text()}};
  }
  json["xxh64"] = checksum_of_record(json);
  write_file(folder / checkpoint_record_name, print_json(json, 2) + "\n");
}

QUERN_INLINE CheckpointFolder::CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {
  require(is_folder(path_), path_.string(), " is not a folder; a checkpoint is one, with a ", checkpoint_record_name);
  const MappedFile file(existing(checkpoint_record_name));  // A file that cannot be read may be whole.
  try {
    check_json_size(file.size(), checkpoint_record_name);
    json_ = parse_json(file.text(), checkpoint_record_name);
  } catch (const InputError& error) {
    damaged(error.what());
  }
  if (!json_.contains("xxh64") || json_["xxh64"] != checksum_of_record(json_)) {
    damaged(checkpoint_record_name, " does not match its checksum");
  }
  const Json& version = json_["quern_checkpoint_version"];
  require(version == checkpoint_version, path_.string(), " has format version ", print_json(version),
          ", but this quern reads version ", checkpoint_version);
  read_fields();
}

QUERN_INLINE const Json& CheckpointFolder::json() const { return json_; }

QUERN_INLINE Index CheckpointFolder::verify() const {
  Index total = 0;
  for (const auto& [name, expected] : files_) {
    const Index bytes = InputFile::seekable(existing(name)).size();
    if (bytes != expected.bytes) damaged(name, " has ", bytes, " bytes, not ", expected.bytes);
    if (checksum_of_file(path_ / name).text() != expected.checksum) damaged(name, " does not match its checksum");
    total += bytes;
  }
  return total;
}

QUERN_INLINE std::filesystem::path CheckpointFolder::existing(const std::string& name) const {
  if (!path_exists(path_ / name) && errno == ENOENT) damaged("it has no ", name);
  return path_ / name;
}

QUERN_INLINE void CheckpointFolder::read_fields() try {
  record_ = {stored_count(json_, "step"),
             stored_count(json_, "samples"),
             json_.at("milestone").get<bool>(),
             {json_.at("fixed").get<Settings>(), json_.at("adjustable").get<Settings>()},
             json_.contains("random_draws") ? stored_count(json_, "random_draws") : 0};
  for (const char* name : checkpoint_tensor_files) require(json_.at("files").contains(name), "it does not list ", name);
  for (const auto& [name, file] : json_.at("files").items()) {
    require(is_plain_name(name), "it lists a file outside the checkpoint");
    files_[name] = {stored_count(file, "bytes"), file.at("xxh64").get<std::string>()};
  }
} catch (const Json::exception& error) {
  damaged(checkpoint_record_name, ": ", cause_of(error));
} catch (const InputError& error) {
  damaged(checkpoint_record_name, ": ", error.what());
}

QUERN_INLINE void require_same_settings(const std::filesystem::path& checkpoint, const Settings& before,
                                        const Settings& now) {
  std::string changes;
  for (const std::string& change : list_changes(before, now)) changes += (changes.empty() ? "" : "; ") + change;
  require(changes.empty(), "cannot resume from ", checkpoint.string(), ": ", changes);
}

}  // namespace detail

QUERN_INLINE bool is_checkpoint(const std::filesystem::path& path) {
  return detail::path_exists(path / detail::checkpoint_record_name);
}

QUERN_INLINE CheckpointRecord verify_checkpoint(const std::filesystem::path& path) {
  const detail::CheckpointFolder checkpoint(path);
  checkpoint.verify();
  return checkpoint.record();
}

QUERN_INLINE std::string describe_checkpoint(const std::filesystem::path& path, bool json) {
  const detail::CheckpointFolder checkpoint(path);
  const Index bytes = checkpoint.verify();
  if (json) {
    detail::Json description = checkpoint.json();
    description["format"] = "checkpoint";
    return detail::print_json(description) + "\n";
  }
  const auto& [step, samples, milestone, settings, random_draws] = checkpoint.record();
  std::string text =
      detail::message(path.string(), ": a ", milestone ? "milestone " : "", "checkpoint after step ", step, " and ",
                      samples, " sequences; ", detail::format_quantity(bytes, "B"), ", which match their checksums\n");
  for (const auto& [name, value] : settings.fixed) text += detail::message("  ", name, ": ", value, '\n');
  for (const auto& [name, value] : settings.adjustable)
    text += detail::message("  ", name, ": ", value, " (may change)\n");
  return text;
}

}  // namespace quern
