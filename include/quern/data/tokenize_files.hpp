// Text files as ids in memory, for corpora too small to be worth preparing.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "quern/data/memory_shards.hpp"
#include "quern/io/glob.hpp"
#include "quern/io/text_file.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {
namespace detail {

inline std::vector<std::filesystem::path> text_files(const Paths& paths) {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& pattern : paths) {
    for (const std::filesystem::path& match : expand_glob(pattern)) {
      const auto inside = is_folder(match) ? files_below(match) : std::vector{match};
      files.insert(files.end(), inside.begin(), inside.end());
    }
  }
  require(!files.empty(), "there is no text file in ", paths.empty() ? "an empty list" : paths.begin()->native());
  return files;
}

}  // namespace detail

/// One shard with the ids of the files that the paths, patterns and folders name, in that order. The tokenizer's
/// end-of-text id, if it has one, stands between files.
inline MemoryShards tokenize_files(const Paths& paths, const Tokenizer& tokenizer, const TextOptions& options = {}) {
  const std::vector<std::filesystem::path> files = detail::text_files(paths);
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
