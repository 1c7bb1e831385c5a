// The definitions for mapped_shards.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/data/shards/mapped_shards.hpp"

namespace quern {
namespace detail {

QUERN_INLINE MappingShare::MappingShare(Index wanted) {
  Index before = claimed;
  do {
    size_ = std::min(wanted, limit - before);
  } while (!claimed.compare_exchange_weak(before, before + size_));
}

}  // namespace detail

QUERN_INLINE MappedShards::MappedShards(const Paths& paths, std::optional<IdType> dtype)
    : unmapped_(paths, dtype), share_(std::make_shared<detail::MappingShare>(count())), mappings_(count()) {
  for (Index shard = 0; shard < share_->size(); ++shard) {
    const detail::InputFile file = unmapped_.reopen(shard);
    try {
      mappings_[shard] = MappedFile(file);
    } catch (const SystemError&) {
      continue;  // no address space is left, or the file system cannot map
    }
  }
}

QUERN_INLINE void MappedShards::read(Index shard, Index first, std::span<TokenId> ids) const {
  const std::byte* start = mappings_[shard].data();
  if (start == nullptr) return unmapped_.read(shard, first, ids);
  const ShardFile& file = files()[shard];
  const auto load = [&] { detail::load_ids(file.dtype, start + file.byte_of(first), ids, file.path.native(), first); };
  if (detail::live_mapping_guards == 0) return load();
  mappings_[shard].read(load);
}

}  // namespace quern
