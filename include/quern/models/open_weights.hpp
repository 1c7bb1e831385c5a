// Opens a folder or a GGUF file as a WeightSource.
#pragma once

#include <filesystem>
#include <memory>

#include "quern/models/weight_source.hpp"

namespace quern::detail {

std::unique_ptr<WeightSource> open_weights(const std::filesystem::path& path);

/// Opens only the weights, which must not have changed, and keeps the settings and tokenizer that were read before.
std::unique_ptr<WeightSource> open_weights(const ModelSource& source);

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/models/open_weights-inl.hpp"
#endif
