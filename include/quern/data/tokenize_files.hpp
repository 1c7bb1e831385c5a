// Text files as ids in memory, for corpora too small to be worth preparing.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "quern/data/input_files.hpp"
#include "quern/data/shards/memory_shards.hpp"
#include "quern/io/text_file.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {

/// One shard with the ids of the files that the paths, patterns and folders name, in that order. The tokenizer's
/// end-of-text id, if it has one, stands between files. It reads backups, system files and quern's output too; to
/// pass over them, give it the result of find_input_files.
inline MemoryShards tokenize_files(const Paths& paths, const Tokenizer& tokenizer, const TextOptions& options = {}) {
  const std::vector<std::filesystem::path> files = find_input_files(paths, {.keep_clutter = true}).files;
  std::vector<std::vector<TokenId>> shards(1);
  std::vector<TokenId>& ids = shards[0];
  for (const std::filesystem::path& file : files) {
    if (!ids.empty() && tokenizer.end_of_text()) ids.push_back(*tokenizer.end_of_text());
    const std::vector<TokenId> encoded = tokenizer.encode(read_text(file, options));
    ids.insert(ids.end(), encoded.begin(), encoded.end());
  }
  const std::string others = files.size() > 1 ? detail::message(" with the ", files.size() - 1, " files after it") : "";
  return {std::move(shards), {files[0].string() + others}};
}

}  // namespace quern
