// Shards that are mapped into memory.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quern/data/shards/pread_shards.hpp"
#include "quern/io/mapped_file.hpp"

namespace quern {
namespace detail {

/// A claim on some of the process's mappings. Linux allows 65,530 by default, and at that limit even malloc fails, so
/// shards take at most half.
class MappingShare {
 public:
  static constexpr Index limit = 32'768;

  explicit MappingShare(Index wanted);
  MappingShare(const MappingShare&) = delete;
  MappingShare& operator=(const MappingShare&) = delete;
  ~MappingShare() { claimed -= size_; }

  Index size() const { return size_; }

 private:
  static inline std::atomic<Index> claimed = 0;
  Index size_ = 0;
};

}  // namespace detail

/// A Shards policy for files of any known format. Mappings hold no descriptor, and their pages belong to the system's
/// cache. Files that cannot be mapped, as when there are very many, are read as PreadShards does. Under a
/// MappingGuard, reading a shard that has been cut short or rewritten throws an InputError.
class MappedShards {
 public:
  explicit MappedShards(const Paths& paths, std::optional<IdType> dtype = {});

  const std::vector<ShardFile>& files() const { return unmapped_.files(); }
  Index count() const { return unmapped_.count(); }
  Index tokens(Index shard) const { return unmapped_.tokens(shard); }
  std::string name(Index shard) const { return unmapped_.name(shard); }

  void read(Index shard, Index first, std::span<TokenId> ids) const;

 private:
  PreadShards unmapped_;
  std::shared_ptr<detail::MappingShare> share_;
  std::vector<MappedFile> mappings_;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/shards/mapped_shards-inl.hpp"
#endif
