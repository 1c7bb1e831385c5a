// The rows of JSONL files and tables as ids in memory, for corpora too small to be worth preparing.
#pragma once

#include <string>

#include "quern/data/shards/memory_shards.hpp"
#include "quern/io/containers.hpp"
#include "quern/io/glob.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {

/// As tokenize_files, but each row of JSONL or of a table is a document, whose text is under `field`. It is an error if
/// no file has rows.
MemoryShards tokenize_rows(const Paths& paths, const Tokenizer& tokenizer, const std::string& field = "text",
                           const Containers& containers = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/tokenize_rows-inl.hpp"
#endif
