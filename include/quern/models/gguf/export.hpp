// The part of saving a GGUF file that needs no backend.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quern/io/gguf_blocks.hpp"
#include "quern/models/model_source.hpp"
#include "quern/text/tokenizer.hpp"

namespace quern {

/// How save_gguf stores a model. Vectors and learned positions are always f32.
struct GgufOptions {
  /// Of the matrices. q4_k and q5_k give llama.cpp's Q4_K_M and Q5_K_M, in which the most sensitive ones are Q6_K.
  GgufType type = GgufType::f16;
  std::optional<GgufType> embeddings{};  ///< and the output head; by default as `type` has it
  bool calibrate = true;                 ///< below 8 bits, as in QuantizeOptions
  std::string name{};                    ///< what programs call the model; the file's name by default
  std::function<void(Index done, Index total)> on_progress{};  ///< counts the weights of the matrices
  std::vector<TokenId> stop_ids{};  ///< ids that end a text, beside those of the model and the tokenizer
};

namespace detail {

struct GgufExport {
  void save(const std::filesystem::path& path) const;

  DecoderConfig config;
  const ModelSource* source;
  const Tokenizer* tokenizer;
  const GgufOptions& options;
  int threads;
  /// A parameter's weights, in the float type that is asked for, and with the values that GGUF has for them.
  std::function<std::vector<std::byte>(const TensorSpec& tensor, DType dtype)> weights;
  /// By a matrix's name, how much an error counts in each of its columns. It is called at most once.
  std::function<std::map<std::string, std::vector<float>>()> measure_importance;
};

/// The ways in which llama.cpp will differ from the model.
std::vector<std::string> gguf_warnings(const DecoderConfig& config, const std::optional<Tokenizer>& tokenizer);

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/models/gguf/export-inl.hpp"
#endif
