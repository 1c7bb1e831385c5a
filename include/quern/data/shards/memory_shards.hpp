// Shards that are arrays in memory.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "quern/data/batch.hpp"

namespace quern {

/// A Shards policy over ids in memory. It owns the vectors it is given, and borrows spans, which must outlive it.
class MemoryShards {
 public:
  MemoryShards(std::vector<TokenId> ids) : owned_(std::make_shared<Vectors>(1)) {
    shards_.emplace_back(owned_->front() = std::move(ids));
  }
  /// `names` are what errors call the shards, such as the files that they were tokenized from.
  MemoryShards(std::vector<std::vector<TokenId>> shards, std::vector<std::string> names = {})
      : owned_(std::make_shared<Vectors>(std::move(shards))),
        shards_(owned_->begin(), owned_->end()),
        names_(std::move(names)) {}
  MemoryShards(std::span<const TokenId> ids) : shards_{ids} {}
  MemoryShards(std::span<TokenId> ids) : shards_{ids} {}
  MemoryShards(std::vector<std::span<const TokenId>> shards) : shards_(std::move(shards)) {}

  Index count() const { return std::ssize(shards_); }
  Index tokens(Index shard) const { return std::ssize(shards_[shard]); }
  std::string name(Index shard) const {
    return shard < std::ssize(names_) ? names_[shard] : detail::message("shard ", shard, " in memory");
  }
  void read(Index shard, Index first, std::span<TokenId> ids) const {
    std::copy_n(shards_[shard].begin() + first, ids.size(), ids.begin());
  }

 private:
  using Vectors = std::vector<std::vector<TokenId>>;

  std::shared_ptr<Vectors> owned_;
  std::vector<std::span<const TokenId>> shards_;
  std::vector<std::string> names_;
};

}  // namespace quern
