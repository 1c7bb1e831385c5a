// The record that prepare keeps beside its shards: what they hold, and how far it has come.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/shards/shard_file.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/json.hpp"

namespace quern {

/// What a corpus held.
struct CorpusCounts {
  Index documents = 0;
  Index tokens = 0;           ///< with the end-of-text tokens
  Index empty_documents = 0;  ///< left out
  Index skipped_rows = 0;     ///< bad JSONL rows that were left out
  Index dropped_bytes = 0;    ///< bytes that the tokenizer has no token for

  CorpusCounts& operator+=(const CorpusCounts& other);
};

namespace detail {

inline constexpr std::string_view record_name = "quern-data.json";

struct DataRecord {
  static constexpr Index version = 1;

  struct Shard {
    std::string file;
    Index tokens;
  };

  /// The shards hold the input's first `pieces` pieces, of which the last only up to `piece_tokens` ids if it is not
  /// complete. `input_digest` and `counts` cover all of them.
  bool complete = false;
  Index pieces = 0, piece_tokens = 0;
  std::string input_digest{};
  CorpusCounts counts{};
  std::vector<Shard> shards{};

  ShardFormat format = ShardFormat::llmc;
  IdType dtype = IdType::uint16;
  Index vocab = 0;
  TokenId end_of_text = 0;
  std::string tokenizer_digest{};
  Json settings = Json::object();  ///< the options that decide the shards, by their flags
};

void write_record(const std::filesystem::path& folder, const DataRecord& record);

/// The folder's record, if it has one.
std::optional<DataRecord> read_record(const std::filesystem::path& folder);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/prepare/record-inl.hpp"
#endif
