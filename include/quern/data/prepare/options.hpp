// What prepare takes and gives.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "quern/data/input_files.hpp"
#include "quern/data/prepare/record.hpp"
#include "quern/io/containers.hpp"
#include "quern/io/glob.hpp"
#include "quern/text/bpe_trainer.hpp"

namespace quern {

/// A text file is one document, and the others have one in each row. `automatic` goes by name and first line. Parquet
/// and Arrow files are always known by their first bytes.
enum class InputFormat : std::uint8_t { automatic, text, jsonl, csv, tsv };

/// How prepare reads a corpus and writes its shards.
struct PrepareOptions {
  Paths inputs{};  ///< files, folders, globs, or "-" for standard input; taken in this order
  std::filesystem::path out{};

  std::optional<Tokenizer> tokenizer{};                   ///< give this, or `vocab`
  Index vocab = 0;                                        ///< the size of a tokenizer to train on the corpus
  Index sample_bytes = BpeTrainerOptions().sample_bytes;  ///< how much of the corpus it is trained on
  std::uint64_t seed = 0;                                 ///< picks that sample
  std::string end_of_text{};  ///< the token that ends a document; by default the tokenizer's, which is added if missing

  InputFormat input_format = InputFormat::automatic;
  std::string field = "text";  ///< the key or column that holds a row's text
  bool skip_bad_rows = false;
  bool keep_bytes = false;  ///< as in TextOptions

  ShardFormat format = ShardFormat::llmc;
  Index shard_tokens = 100'000'000;  ///< a Megatron shard goes on to the end of its last document
  bool overwrite = false;            ///< starts afresh, removing what an earlier prepare wrote in `out`

  int threads = 0;                      ///< 0 for every core; the shards do not depend on it
  std::ostream* log = nullptr;          ///< for progress and warnings
  std::function<bool()> should_stop{};  ///< asked now and then, on the caller's thread

  Containers containers{};
  /// Whether it is an error if no input has rows, or a CSV file lacks `field`. Otherwise that file is plain text.
  bool needs_field = false;
};

/// What the folder holds after prepare.
struct PrepareResult {
  bool complete = false;  ///< false if it was asked to stop; the same call then continues
  std::vector<std::filesystem::path> shards{};
  Index reused_shards = 0;  ///< how many of them an earlier call wrote
  IdType dtype = IdType::uint16;
  Index vocab = 0;
  CorpusCounts counts{};
  PassedOver passed_over{};
};

}  // namespace quern
