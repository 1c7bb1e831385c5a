// What a checkpoint says of itself, and checking that it is whole. docs/resuming.md describes the format.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "quern/io/atomic_file.hpp"
#include "quern/io/checksum.hpp"
#include "quern/io/json.hpp"
#include "quern/io/mapped_file.hpp"
#include "quern/io/progress.hpp"
#include "quern/models/checkpoint_names.hpp"

namespace quern {

/// A file of a checkpoint is missing, or is not as it was written.
class DamagedCheckpointError : public InputError {
 public:
  using InputError::InputError;
};

/// Values by the names that a message should call them.
using Settings = std::map<std::string, std::string>;

/// What a run was started with.
struct CheckpointSettings {
  Settings fixed{};       ///< A resumed run must have the same.
  Settings adjustable{};  ///< These may change, and a change is reported.
  /// A TrainingRun stores these with `fixed`, but also resumes from a checkpoint that lacks them.
  Settings fixed_if_recorded{};
};

/// All of a checkpoint but its tensors.
struct CheckpointRecord {
  Index step = 0;          ///< the steps taken, which is the schedule's position
  Index samples = 0;       ///< the sampler's position
  bool milestone = false;  ///< It is never removed.
  CheckpointSettings settings{};
  Index random_draws = 0;  ///< the backend's position in its random stream
};

namespace detail {

/// Each difference in words, such as "the seed was 0, and is now 1".
std::vector<std::string> list_changes(const Settings& before, const Settings& now);

/// The record has no fractions, so its compact form, with the keys in order, is the same from every JSON library.
std::string checksum_of_record(Json record);

/// The other files must be in the folder already.
void write_checkpoint_record(const std::filesystem::path& folder, const CheckpointRecord& record);

/// A checkpoint whose record is intact. Its tensors have not been looked at.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::filesystem::path path);
  const CheckpointRecord& record() const { return record_; }
  const Json& json() const;

  /// Reads all the tensors' files, and returns their bytes.
  Index verify() const;

 private:
  struct Expected {
    Index bytes;
    std::string checksum;
  };

  template <Printable... Parts>
  [[noreturn]] void damaged(const Parts&... parts) const {
    fail<DamagedCheckpointError>(path_.string(), " is damaged: ", parts...);
  }

  std::filesystem::path existing(const std::string& name) const;
  void read_fields();

  std::filesystem::path path_;
  Json json_;
  CheckpointRecord record_;
  std::map<std::string, Expected> files_;
};

/// Refuses a checkpoint of another run, naming every difference.
void require_same_settings(const std::filesystem::path& checkpoint, const Settings& before, const Settings& now);

}  // namespace detail

/// Whether a folder has a checkpoint's record, whole or not.
bool is_checkpoint(const std::filesystem::path& path);

/// Reads every byte of a checkpoint, and throws DamagedCheckpointError unless all are as they were written.
CheckpointRecord verify_checkpoint(const std::filesystem::path& path);

/// Verifies a checkpoint, and describes it in lines of text or as one line of JSON.
std::string describe_checkpoint(const std::filesystem::path& path, bool json = false);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/train/checkpoint_record-inl.hpp"
#endif
