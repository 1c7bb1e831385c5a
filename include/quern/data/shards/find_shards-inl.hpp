// The definitions for find_shards.hpp.
#pragma once

#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/data/formats/llmc.hpp"
#include "quern/data/formats/megatron.hpp"
#include "quern/data/formats/npy.hpp"
#include "quern/data/formats/raw.hpp"
#include "quern/data/shards/find_shards.hpp"

namespace quern {
namespace detail {

QUERN_INLINE std::filesystem::path shard_data_path(const std::filesystem::path& path) {
  if (!path_exists(path)) return path_exists(path.native() + ".idx") ? path.native() + ".bin" : path.native();
  return path.extension() == ".idx" ? with_extension(path, ".bin") : path;
}

/// Tokenizers, records, notes and scripts, which a pattern such as data/* also matches.
inline bool lies_beside_shards(const std::filesystem::path& path) {
  const std::filesystem::path extension = path.extension();
  return extension == ".json" || extension == ".jinja" || extension == ".pkl" || extension == ".md" ||
         extension == ".py";
}

QUERN_INLINE ShardFile describe_open_shard(const InputFile& file, std::optional<IdType> dtype) {
  const std::string head = file.peek(0, 2048);
  const std::string& name = file.path().native();
  require(!head.starts_with(megatron_magic), name, " is a Megatron index; name it NAME.idx, beside its NAME.bin");
  std::optional<ShardFile> shard = describe_npy(file, head);
  if (!shard) shard = describe_llmc(file, head);
  if (!shard && file.path().extension() == ".bin" && path_exists(with_extension(file.path(), ".idx"))) {
    shard = describe_megatron(file);
  }
  if (!shard) return describe_raw(file, head, dtype);
  if (dtype && dtype != shard->dtype) {
    fail(name, " says that its ids are ", shard->dtype, ", not ", *dtype, "; `dtype` is needed only for raw shards");
  }
  return *shard;
}

QUERN_INLINE InputFiles list_shards(const Paths& patterns, const InputOptions& options) {
  require(!patterns.empty(), "no shard was named");
  InputFilter filter(patterns, options, true);
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& pattern : patterns) {
    const std::size_t before = files.size();
    const std::vector<std::filesystem::path> matches = filter.matches(shard_data_path(pattern));
    for (const auto& match : matches) {
      if (is_folder(match)) {
        for (const char* names : {"*.bin", "*.npy"}) {
          for (auto& file : entries_matching(match, names)) {
            if (!filter.passes_over(file)) files.push_back(std::move(file));
          }
        }
      } else if (match == pattern || !lies_beside_shards(match)) {
        files.push_back(shard_data_path(match));
      }
    }
    // A shell's pattern also names clutter, and the output once that exists.
    std::error_code absent;
    const PassedOver& passed = filter.passed_over();
    if (passed.clutter.contains(pattern) || passed.output.contains(pattern) ||
        std::filesystem::equivalent(pattern, options.output, absent))
      continue;
    require(files.size() > before, "there is no shard (.bin or .npy) in ", pattern.string(), filter.why_none());
  }
  require(!files.empty(), "there is no shard (.bin or .npy) in ", patterns.begin()->string(), filter.why_none());
  for (auto& file : files) {
    // Removing ".." could change the file, if it follows a link.
    if (file.native().find("..") == std::string::npos) file = file.lexically_normal();
  }
  sort_by_name(files);
  return {std::move(files), filter.passed_over()};
}

}  // namespace detail

QUERN_INLINE ShardFile describe_shard(const std::filesystem::path& path, std::optional<IdType> dtype) {
  return detail::describe_open_shard(detail::InputFile::seekable(detail::shard_data_path(path)), dtype);
}

QUERN_INLINE std::vector<std::filesystem::path> find_shards(const Paths& patterns) {
  return detail::list_shards(patterns, {.keep_clutter = true}).files;
}

}  // namespace quern
