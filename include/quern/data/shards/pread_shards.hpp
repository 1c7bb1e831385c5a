// Shards that are read with system calls instead of being mapped.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/data/shards/find_shards.hpp"

namespace quern {

/// A Shards policy for files of any known format, read with pread. A lost server, or a shard that has been cut short,
/// gives an exception and never a signal. Under a MappingGuard, so does a rewrite. It keeps at most 64 files open.
class PreadShards {
 public:
  explicit PreadShards(const Paths& paths, std::optional<IdType> dtype = {});

  const std::vector<ShardFile>& files() const { return files_; }
  Index count() const { return std::ssize(files_); }
  Index tokens(Index shard) const { return files_[shard].tokens; }
  std::string name(Index shard) const { return files_[shard].path; }

  void read(Index shard, Index first, std::span<TokenId> ids) const;

 private:
  friend class MappedShards;

  struct OpenFiles {
    std::mutex mutex;
    std::array<std::pair<Index, std::shared_ptr<const detail::InputFile>>, 64> slots;
  };

  std::shared_ptr<const detail::InputFile> open(Index shard) const;
  detail::InputFile reopen(Index shard) const;

  std::vector<ShardFile> files_;
  std::vector<detail::FileStamp> stamps_;
  std::filesystem::path working_folder_ = std::filesystem::current_path();  // the program may leave it
  std::shared_ptr<OpenFiles> open_files_ = std::make_shared<OpenFiles>();
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/shards/pread_shards-inl.hpp"
#endif
