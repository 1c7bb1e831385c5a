// The definitions for open_weights.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/models/checkpoint_source.hpp"
#include "quern/models/gguf/file_source.hpp"
#include "quern/models/hugging_face/folder_source.hpp"
#include "quern/models/open_weights.hpp"

namespace quern::detail {

QUERN_INLINE std::unique_ptr<WeightSource> open_weights(const std::filesystem::path& path) {
  if (is_gguf(path)) return std::make_unique<GgufSource>(path);
  if (CheckpointSource::is_at(path)) return std::make_unique<CheckpointSource>(path);
  return std::make_unique<FolderSource>(path);
}

QUERN_INLINE std::unique_ptr<WeightSource> open_weights(const ModelSource& source) {
  if (source.is_gguf) return std::make_unique<GgufSource>(source);
  if (CheckpointSource::is_at(source.folder)) return std::make_unique<CheckpointSource>(source);
  return std::make_unique<FolderSource>(source);
}

}  // namespace quern::detail
