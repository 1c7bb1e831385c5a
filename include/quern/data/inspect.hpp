// Describing shards, models, adapters and GGUF files.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "quern/data/shards/dataset.hpp"
#include "quern/data/shards/pread_shards.hpp"
#include "quern/io/gguf.hpp"
#include "quern/io/safetensors.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// What inspect shows of shards, and in which form.
struct InspectOptions {
  std::optional<IdType> dtype{};  ///< of raw shards
  Index at = 0;                   ///< the first id to show, counted over all the shards
  Index count = 0;                ///< how many to show, or as many as there are
  bool json = false;
  /// If given, is called with a model's folder or GGUF file, as `read_model_source` can be. The report then has
  /// "runs", and if it throws an InputError, "why_not".
  void (*check_model)(const std::filesystem::path& model) = nullptr;
};

namespace detail {

std::string joined(const std::set<std::string_view>& names);

}  // namespace detail

/// Describes shards (a file, a glob or a folder), a safetensors or GGUF file, or a model's or adapter's folder. It
/// opens and checks every file. The result is a table, or one line of JSON.
std::string inspect(const std::filesystem::path& path, const InspectOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/inspect-inl.hpp"
#endif
