// The definitions for dataset.hpp.
#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "quern/core/compiled.hpp"
#include "quern/data/shards/dataset.hpp"

namespace quern {
namespace detail {

QUERN_INLINE void check_recorded_shard(const std::filesystem::path& folder, const DataRecord& record,
                                       const DataRecord::Shard& shard) {
  const ShardFile found = describe_shard(folder / shard.file, record.dtype);
  require(found.format == record.format && found.tokens == shard.tokens, found.path.native(),
          " is truncated or has been changed: it was written as ", record.format, " with ", shard.tokens,
          " tokens, and is now ", found.format, " with ", found.tokens);
}

}  // namespace detail

QUERN_INLINE Dataset find_dataset(const Paths& patterns, std::optional<IdType> dtype) {
  return find_filtered_dataset(patterns, dtype, {.keep_clutter = true});
}

QUERN_INLINE Dataset find_filtered_dataset(const Paths& patterns, std::optional<IdType> dtype,
                                           const InputOptions& inputs) {
  std::vector<std::filesystem::path> named;
  for (const std::filesystem::path& pattern : patterns) {
    const auto record = detail::is_folder(pattern) ? detail::read_record(pattern) : std::nullopt;
    if (!record) named.push_back(pattern);
    if (!record) continue;
    detail::require(record->complete, pattern.native(), " is unfinished; run the same quern prepare again to continue");
    for (const auto& shard : record->shards) named.push_back(pattern / shard.file);
  }
  const InputFiles found = detail::list_shards(named, inputs);
  Dataset dataset{.shards = found.files, .dtype = dtype, .passed_over = found.passed_over};

  std::map<std::filesystem::path, std::vector<std::string>> names_by_folder;
  for (const auto& shard : dataset.shards) names_by_folder[shard.parent_path()].push_back(shard.filename());
  std::string tokenizer_digest;
  for (const auto& [parent, names] : names_by_folder) {
    const std::filesystem::path folder = parent.empty() ? "." : parent;
    const auto record = detail::read_record(folder);
    if (!record) continue;
    detail::require(record->complete, folder.native(), " is unfinished; run the same quern prepare again to continue");
    bool recorded = false;
    for (const auto& shard : record->shards) {
      if (!std::binary_search(names.begin(), names.end(), shard.file)) continue;
      detail::check_recorded_shard(folder, *record, shard);
      recorded = true;
    }
    if (!recorded) continue;
    if (dataset.tokenizer && tokenizer_digest != record->tokenizer_digest) {
      detail::fail(dataset.tokenizer->native(), " and ", folder.native(), " were prepared with different tokenizers");
    }
    detail::require(dtype.value_or(record->dtype) == record->dtype, folder.native(), " holds ", record->dtype,
                    " ids; leave out `dtype`");
    if (record->format == ShardFormat::raw) dataset.dtype = record->dtype;
    tokenizer_digest = record->tokenizer_digest;
    dataset.tokenizer = folder;
    dataset.vocab = record->vocab;
    dataset.end_of_text = record->end_of_text;
  }
  return dataset;
}

}  // namespace quern
