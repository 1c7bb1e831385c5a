// Saving a Decoder as a GGUF file, which llama.cpp runs.
#pragma once

#include <cctype>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "quern/models/decoder.hpp"
#include "quern/models/gguf/layout.hpp"
#include "quern/models/gguf/vocabulary.hpp"
#include "quern/models/quantize.hpp"

namespace quern {

/// How save_gguf stores a model. Vectors and learned positions are always f32.
struct GgufOptions {
  GgufType type = GgufType::f16;         ///< of the matrices
  std::optional<GgufType> embeddings{};  ///< and the output head; `type` by default
  bool calibrate = true;                 ///< for Q4_0, as in QuantizeOptions
  std::string name{};                    ///< what programs call the model; the file's name by default
  std::function<void(Index done, Index total)> on_progress{};  ///< counts the weights of the matrices
  std::vector<TokenId> stop_ids{};  ///< ids that end a text, beside those of the model and the tokenizer
};

namespace detail {

template <Backend B>
std::vector<std::byte> gguf_floats(const Tensor<B>& weights, GgufType type, const std::string& name) {
  const Op<B> op(weights.backend());
  const DType dtype = type == GgufType::f32 ? DType::f32 : type == GgufType::f16 ? DType::f16 : DType::bf16;
  const Tensor<B> rounded = op.cast(weights, dtype);
  require(std::isfinite(op.max(op.abs(rounded)).item()), name, " has a weight that is NaN, infinite or too large for ",
          dtype);
  return op.download_bytes(rounded);
}

template <Backend B>
std::vector<std::byte> gguf_matrix(const Op<B>& op, const WeightMatrix<B>& matrix, GgufType type,
                                   const Importance& importance) {
  if (type != GgufType::q8_0 && type != GgufType::q4_0) return gguf_floats(matrix.dense(), type, matrix.name());
  ModelQuantization how{{type == GgufType::q8_0 ? 8 : 4, 32, QuantizationScheme::symmetric, DType::f16}};
  if (const auto known = importance.find(matrix.name()); known != importance.end()) how.importance.insert(*known);
  const QuantizedMatrix<B> rounded = MatrixAccess<B>::quantized_as(matrix, how);
  return gguf_blocks(op.download_bytes(rounded.codes), op.download_bytes(rounded.scales), rounded.bits);
}

/// llama.cpp gives a model whose name has phi3 in it that model's special tokens, and fails to load it without them.
inline std::string gguf_default_name(const std::filesystem::path& path) {
  std::string lower = path.stem();
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const bool misleads = lower.find("phi3") != std::string::npos || lower.find("phi-3") != std::string::npos;
  return misleads ? "model" : path.stem().string();
}

/// llama.cpp's number for a file that is mostly of this type.
constexpr std::uint32_t gguf_file_type(GgufType type) {
  return type == GgufType::q8_0 ? 7 : type == GgufType::bf16 ? 32 : static_cast<std::uint32_t>(type);
}

}  // namespace detail

/// Saves what the model computes, so an attached adapter is merged in. The file appears whole or not at all. Without a
/// tokenizer, llama.cpp takes only ids. It has no sliding window, so the file's context is at most the window.
template <Backend B>
void save_gguf(const Decoder<B>& model, const std::filesystem::path& path, const std::optional<Tokenizer>& tokenizer,
               const GgufOptions& options = {}) {
  const DecoderConfig& config = model.config();
  const NoGradients no_gradients(model.backend());
  detail::GgufWriter file;
  detail::add_gguf_settings(config, file);
  file.set("general.name", options.name.empty() ? detail::gguf_default_name(path) : options.name);
  file.set("general.file_type", detail::gguf_file_type(options.type));
  file.set("general.quantization_version", std::uint32_t{2});
  file.set("tokenizer.ggml.model", std::string("no_vocab"));
  std::vector<TokenId> stop_ids = options.stop_ids;
  for (const TokenId id : model.stop_ids()) stop_ids.push_back(id);
  if (tokenizer) detail::add_gguf_tokenizer(*tokenizer, config.vocab, std::move(stop_ids), file);

  const bool has_4_bits = options.type == GgufType::q4_0 || options.embeddings == GgufType::q4_0;
  const auto importance = options.calibrate && has_4_bits ? detail::measure_importance(model) : detail::Importance();

  Index done = 0, total = 0;
  std::set<std::string> covered;
  const bool llama = detail::gguf_architecture(config) == "llama";
  const auto add = [&](const std::string& name, GgufType type, const Shape& shape,
                       std::function<std::vector<std::byte>()> stored) {
    if (!covered.insert(name).second) return;
    const bool rotary =
        llama && (name.find(".q_proj.") != std::string::npos || name.find(".k_proj.") != std::string::npos);
    const Index counted = shape.rank() == 2 ? shape.size() : 0;
    total += counted;
    file.add(detail::gguf_name(name, config.family), type, shape, [=, &config, &options, &done, &total] {
      std::vector<std::byte> bytes = stored();
      if (options.on_progress) options.on_progress(done += counted, total);
      return rotary ? detail::pair_rotary_rows(bytes, shape[0], config.head_size) : std::move(bytes);
    });
  };
  const char* positions = detail::traits_of(config.family).names.positions;
  for (const WeightMatrix<B>& matrix : model.matrices()) {
    GgufType type = matrix.role() == Role::hidden_matrix ? options.type : options.embeddings.value_or(options.type);
    if (positions != nullptr && matrix.name() == positions) type = GgufType::f32;
    add(matrix.name() + ".weight", type, matrix.shape(),
        [&, type] { return detail::gguf_matrix(Op<B>(model.backend()), matrix, type, importance); });
    if (const auto& update = matrix.update()) covered.insert({update->down.name(), update->up.name()});
  }
  for (const Parameter<B>& parameter : model.parameters()) {
    add(parameter.name(), GgufType::f32, parameter.shape(),
        [&] { return detail::gguf_floats(parameter.master(), GgufType::f32, parameter.name()); });
  }
  if (options.on_progress) options.on_progress(0, total);
  file.save(path);
}

}  // namespace quern
