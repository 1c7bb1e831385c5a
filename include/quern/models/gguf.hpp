// Saving a Decoder as a GGUF file, which llama.cpp runs.
#pragma once

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <optional>

#include "quern/models/decoder.hpp"
#include "quern/models/gguf/export.hpp"
#include "quern/models/quantize.hpp"

namespace quern {

/// Saves what the model computes, so an attached adapter is merged in. The file appears whole or not at all. Without a
/// tokenizer, llama.cpp takes only ids. Where it has no sliding window, the file's context is at most the window.
template <Backend B>
void save_gguf(const Decoder<B>& model, const std::filesystem::path& path, const std::optional<Tokenizer>& tokenizer,
               const GgufOptions& options = {}) {
  detail::refuse_source_as_target(model.source(), path);
  const NoGradients no_gradients(model.backend());
  const Op<B> op(model.backend());
  const auto weights = [&](const TensorSpec& tensor, DType dtype) {
    Tensor<B> exact = detail::dense_weights(model, tensor);
    if (tensor.is_gain_minus_one) exact = op.cast(exact, DType::f32) + 1;
    if (tensor.is_log_of_negative) exact = op.negate(op.exp(exact));
    const Tensor<B> rounded = op.cast(exact, dtype);
    detail::require(std::isfinite(op.max(op.abs(rounded)).item()), tensor.name,
                    " has a weight that is NaN, infinite or too large for ", dtype);
    return op.download_bytes(rounded);
  };
  int threads = 0;
  if constexpr (requires { model.backend().threads(); }) threads = model.backend().threads();
  detail::GgufExport{model.config(),
                     model.source(),
                     tokenizer ? &*tokenizer : nullptr,
                     options,
                     threads,
                     weights,
                     [&] { return detail::measure_importance(model); }}
      .save(path);
}

}  // namespace quern
