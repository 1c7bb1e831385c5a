// Finding shards, and telling their format from their content.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "quern/data/input_files.hpp"

namespace quern {
namespace detail {

/// The file that holds the ids. A Megatron pair may be named by either file or by their common prefix.
std::filesystem::path shard_data_path(const std::filesystem::path& path);

ShardFile describe_open_shard(const InputFile& file, std::optional<IdType> dtype);
InputFiles list_shards(const Paths& patterns, const InputOptions& options);

}  // namespace detail

/// Recognises a shard and checks that it is whole. `dtype` is the type of a raw shard's ids, uint16 by default.
ShardFile describe_shard(const std::filesystem::path& path, std::optional<IdType> dtype = {});

/// The files of ids that paths and patterns name, each once and ordered by name. A folder stands for its .bin and .npy
/// files. What usually lies beside shards (.json, .jinja, .pkl, .md, .py) is left out of a pattern's matches, and
/// so are pipes, sockets, devices and the output of runs.
std::vector<std::filesystem::path> find_shards(const Paths& patterns);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/shards/find_shards-inl.hpp"
#endif
