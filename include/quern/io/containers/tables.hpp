// Which files are tables, and opening them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>

#include "quern/io/containers/csv.hpp"
#include "quern/io/signature.hpp"

namespace quern::detail {

/// In lower case, and from before that of a compression: ".jsonl" for a.jsonl.gz.
inline std::string content_extension(const std::filesystem::path& path) {
  std::string extension = path.extension().native();
  for (char& letter : extension) letter = static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter | 0x20 : letter);
  return extension == ".gz" || extension == ".zst" || extension == ".zstd" ? content_extension(path.stem()) : extension;
}

inline bool is_named_csv(const std::filesystem::path& path) {
  return content_extension(path) == ".csv" || content_extension(path) == ".tsv";
}

/// A pipe is none, since looking would take its first bytes.
inline Container container_at(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) ? container_of(InputFile(path).peek(0, 512)) : Container::none;
}

/// Null unless the file is Parquet or Arrow, and `options` can open that.
inline std::unique_ptr<RowSource> open_binary_table(const std::filesystem::path& path, const TextOptions& options) {
  const Container kind = container_at(path);
  const Containers::OpenTable open = kind == Container::parquet ? options.containers.parquet
                                     : kind == Container::arrow ? options.containers.arrow
                                                                : nullptr;
  return open != nullptr ? open(path, options.name) : nullptr;
}

inline std::unique_ptr<RowSource> open_csv(const std::filesystem::path& path, const TextOptions& options,
                                           bool has_tabs) {
  return std::make_unique<CsvRows>(TextReader(path, options), has_tabs ? '\t' : ',');
}

/// The first few, in quotes.
inline std::string quoted_names(const std::vector<std::string>& names) {
  std::string list;
  for (auto name = names.begin(); name != names.end() && list.size() < 100; ++name)
    list += message(list.empty() ? "" : ", ", '"', name->substr(0, 40), '"');
  return list.empty() ? "none" : list;
}

}  // namespace quern::detail
