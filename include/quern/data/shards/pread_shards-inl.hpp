// The definitions for pread_shards.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/data/shards/pread_shards.hpp"
#include "quern/io/mapping.hpp"

namespace quern {

QUERN_INLINE PreadShards::PreadShards(const Paths& paths, std::optional<IdType> dtype) {
  for (const auto& path : find_shards(paths)) {
    const detail::InputFile input = detail::InputFile::seekable(detail::shard_data_path(path));
    files_.push_back(detail::describe_open_shard(input, dtype));
    stamps_.push_back(input.stamp());
  }
}

QUERN_INLINE void PreadShards::read(Index shard, Index first, std::span<TokenId> ids) const {
  const ShardFile& file = files_[shard];
  const std::shared_ptr<const detail::InputFile> input = open(shard);
  std::array<std::byte, 1 << 15> stored;  // uninitialised, since clearing it would cost more than a read
  const Index width = detail::width_of(file.dtype);
  while (!ids.empty()) {
    const Index count = std::min<Index>(std::ssize(ids), std::ssize(stored) / width);
    input->read_at(file.byte_of(first), std::span(stored).first(count * width));
    if (detail::live_mapping_guards > 0) stamps_[shard].require_same_content(input->stamp_now(), file.path.native());
    detail::load_ids(file.dtype, stored.data(), ids.first(count), file.path.native(), first);
    ids = ids.subspan(count);
    first += count;
  }
}

QUERN_INLINE std::shared_ptr<const detail::InputFile> PreadShards::open(Index shard) const {
  auto& [holder, held] = open_files_->slots[shard % std::ssize(open_files_->slots)];
  if (const std::scoped_lock lock(open_files_->mutex); held && holder == shard) return held;
  auto input = std::make_shared<const detail::InputFile>(reopen(shard));
  const std::scoped_lock lock(open_files_->mutex);
  holder = shard;
  return held = input;
}

QUERN_INLINE detail::InputFile PreadShards::reopen(Index shard) const {
  const ShardFile& file = files_[shard];
  detail::InputFile input = detail::InputFile::seekable(working_folder_ / file.path);
  stamps_[shard].require_same_size(input.stamp(), file.path.native());
  if (detail::live_mapping_guards > 0) stamps_[shard].require_same_content(input.stamp(), file.path.native());
  return input;
}

}  // namespace quern
