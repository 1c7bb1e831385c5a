// Refusing stored weights that are NaN or infinite.
#pragma once

#include <span>
#include <string>

#include "quern/io/safetensors.hpp"

namespace quern::detail {

/// It checks a word at a time, to keep up with memory. An exponent of all ones, plus one, carries into the sign bit.
bool are_finite(std::span<const std::byte> floats, DType dtype);

/// One such weight makes every loss and logit NaN, which would then look like a fault of the training or sampling.
void require_finite(const StoredTensor& tensor, const std::string& file, const std::string& name);

inline void require_finite(const SafetensorsReader& file, const std::string& name) {
  require_finite(file.tensor(name), file.path().string(), name);
}

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/models/hugging_face/finite_weights-inl.hpp"
#endif
