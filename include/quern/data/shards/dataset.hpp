// Finding shards together with what prepare recorded about them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "quern/data/prepare/record.hpp"
#include "quern/data/shards/find_shards.hpp"

namespace quern {

/// Shards, and what is known of them. For those that prepare did not write, only the paths and the given type are.
struct Dataset {
  std::vector<std::filesystem::path> shards{};
  std::optional<IdType> dtype{};                     ///< for TokenSourceOptions
  std::optional<std::filesystem::path> tokenizer{};  ///< for Tokenizer::load
  Index vocab = 0;                                   ///< 0 if unknown
  std::optional<TokenId> end_of_text{};
  PassedOver passed_over{};
};

namespace detail {

/// Refuses a shard that is missing or is not the one that was recorded. A raw one has no other way to show it.
void check_recorded_shard(const std::filesystem::path& folder, const DataRecord& record,
                          const DataRecord::Shard& shard);

}  // namespace detail

/// Finds shards as find_shards does, and reads the record beside them. A prepared folder stands for the shards in its
/// record. It refuses unfinished or damaged data, and shards of different tokenizers.
Dataset find_dataset(const Paths& patterns, std::optional<IdType> dtype = {});

/// The same, where `inputs` says what to pass over.
Dataset find_filtered_dataset(const Paths& patterns, std::optional<IdType> dtype, const InputOptions& inputs);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/shards/dataset-inl.hpp"
#endif
