// Turning a corpus of text and JSONL into shards.
#pragma once

#include "quern/data/prepare/options.hpp"
#include "quern/data/shards/dataset.hpp"
#include "quern/data/shards/shard_writer.hpp"
#include "quern/io/progress.hpp"

namespace quern {
namespace detail {

void check_options(const PrepareOptions& options);

}  // namespace detail

/// Tokenizes a corpus into shards in `options.out`, ending each document with end-of-text, and records the tokenizer
/// beside them for find_dataset. After an interruption of any kind, the same call continues from the last recorded
/// shard.
PrepareResult prepare(const PrepareOptions& options);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/prepare-inl.hpp"
#endif
