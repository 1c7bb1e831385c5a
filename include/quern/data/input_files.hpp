// Telling the data in a folder, or among a pattern's matches, from what else lies there.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "quern/data/prepare/record.hpp"
#include "quern/io/glob.hpp"

namespace quern {

/// What a search for input files leaves out.
struct InputOptions {
  /// The folder that the caller writes to. What quern writes there is never input, even if it is named. If this is
  /// empty, the output of every run and of every prepare counts as the caller's, but may be named.
  std::filesystem::path output{};
  /// Takes backups, system files and the output of other commands, for a run that began with them. If `output` is
  /// empty too, only pipes, sockets and devices are passed over.
  bool keep_clutter = false;
  bool walk_folders = true;  ///< If false, a folder is listed as it is, and a run's is passed over.
};

/// The entries of folders, and matches of patterns, that were not taken as input. A folder counts as one.
struct PassedOver {
  std::set<std::filesystem::path> special{};  ///< pipes, sockets and devices
  std::set<std::filesystem::path> clutter{};  ///< backups, system files, and the output of other commands
  std::set<std::filesystem::path> output{};   ///< the caller's own

  Index size() const { return std::ssize(special) + std::ssize(clutter) + std::ssize(output); }

  /// One line, with the count and the first few names of each kind.
  std::string summary() const;
};

/// What find_input_files found.
struct InputFiles {
  std::vector<std::filesystem::path> files{};
  PassedOver passed_over{};
};

namespace detail {

/// Whether the descriptor is open on this regular file.
bool is_open_as(const struct stat& file, int descriptor);

/// The tables in a folder that the `datasets` library saved; none for any other folder. A missing one is an error.
std::vector<std::filesystem::path> saved_dataset_files(const std::filesystem::path& folder);

/// Decides which paths are input, and keeps a list of the rest.
class InputFilter {
 public:
  /// `paths` are all that the caller was given. With `reads_shards`, what prepare wrote is input.
  InputFilter(const Paths& paths, InputOptions options, bool reads_shards = false);

  const PassedOver& passed_over() const { return passed_over_; }

  /// For an entry that was found in a folder.
  bool passes_over(const std::filesystem::path& entry);

  /// The files and folders that a path or pattern stands for.
  std::vector<std::filesystem::path> matches(const std::filesystem::path& pattern);

  /// The files that a path, pattern or folder stands for.
  std::vector<std::filesystem::path> files(const std::filesystem::path& pattern);

  /// The end of a message that there is no input.
  std::string why_none() const { return passed_over_.size() > 0 ? "; " + passed_over_.summary() : ""; }

 private:
  using List = std::set<std::filesystem::path> PassedOver::*;

  bool takes_every_file() const { return options_.keep_clutter && options_.output.empty(); }
  bool is_run_folder(const std::filesystem::path& folder) const;

  /// The folder of a run or of prepared data that the entry belongs to, or an empty path.
  std::filesystem::path owner_of(const std::filesystem::path& entry) const;

  bool is_own_output(const std::filesystem::path& entry) const;

  /// Null for input. That includes a broken link, so that opening it reports the missing data.
  List list_for(const std::filesystem::path& entry) const;

  InputOptions options_;
  bool reads_shards_, drops_named_clutter_;
  PassedOver passed_over_;
};

}  // namespace detail

/// The files that paths, patterns and folders name, in that order. Of what a pattern matches or a folder holds, it
/// passes over pipes, sockets, devices, backups, system files and quern's output. A file that is named is taken, and
/// so is "-", except a backup or system file that is named beside other paths, as by a shell's pattern. Finding none is
/// an error.
InputFiles find_input_files(const Paths& paths, const InputOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/input_files-inl.hpp"
#endif
