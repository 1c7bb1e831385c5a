// From a model's folder or GGUF file to another: merged, quantized or in another type.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "quern/io/atomic_folder.hpp"
#include "quern/io/glob.hpp"
#include "quern/models/gguf.hpp"
#include "quern/models/hugging_face.hpp"
#include "quern/models/model_change.hpp"
#include "quern/models/quantize.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// A Hugging Face folder, in MLX's layout if it is quantized; or one file for llama.cpp.
enum class ModelFormat : std::uint8_t { safetensors, gguf };

/// What convert reads and writes.
struct ConvertOptions {
  std::filesystem::path model{};
  std::filesystem::path out{};
  std::optional<ModelFormat> format{};         ///< by default GGUF if `out` ends in .gguf
  std::filesystem::path adapter{};             ///< is merged in; its tokenizer, if it has one, replaces the model's
  int bits = 0;                                ///< 8 or 4; 0 does not quantize
  int embedding_bits = 0;                      ///< of the embedding and the output head; `bits` by default
  Index group = 0;                             ///< by default 64, or 32 where that does not divide; GGUF has only 32
  std::optional<QuantizationScheme> scheme{};  ///< by default affine at 4 bits; GGUF has only symmetric
  std::optional<DType> dtype{};  ///< of the floats: by default the source's, or f16 in GGUF. Alone, it dequantizes
  bool calibrate = true;         ///< as in QuantizeOptions
  bool overwrite = false;        ///< replaces a model's folder at `out`; a GGUF file is always replaced
  std::function<void(Index done, Index total)> on_progress{};
  std::optional<GgufType> gguf_type{};  ///< in place of `bits`; q4_k gives Q4_K_M
  bool measure_change = true;           ///< after quantizing, runs the source and the result on a short text
};

/// What convert wrote.
struct ConvertResult {
  Index bytes = 0;
  double bits_per_weight = 0;
  std::vector<std::string> warnings{};
  std::optional<ModelChange> change{};  ///< if it quantized and measured
};

namespace detail {

bool writes_gguf(const ConvertOptions& options);
bool quantizes(const ConvertOptions& options);
void check_convert_options(const ConvertOptions& options);

/// Nothing may be lost but an earlier result, and never a source.
void check_destination(const ConvertOptions& options);

/// What was there goes only once the new folder is whole. A link stands for its target.
void replace_folder(const std::filesystem::path& path, const std::function<void(const std::filesystem::path&)>& fill);

GgufOptions gguf_options_for(const ConvertOptions& options, const std::vector<TokenId>& stop_ids);

/// An adapter learns to end its replies as its chat template does, but its base may stop only at the end of a text.
std::vector<TokenId> stop_ids_of_template(const Tokenizer& tokenizer);

/// None if the source's files are copied as they are.
std::optional<Tokenizer> tokenizer_to_write(const ConvertOptions& options, const ModelSource& source);

std::vector<TokenId> ids_to_compare(const ConvertOptions& options, const ModelSource& source);

std::vector<std::string> convert_warnings(const ConvertOptions& options, const ModelSource& source,
                                          const std::optional<Tokenizer>& tokenizer);

template <Backend B>
Decoder<B> load_for_convert(const ConvertOptions& options, DType precision, B& backend) {
  return load_with_adapter(options.model, options.adapter,
                           {.precision = precision, .frozen = true, .int8_activations = false}, backend);
}

/// Returns the bytes of the weights.
template <Backend B>
Index write_converted(const Decoder<B>& model, const ConvertOptions& options,
                      const std::optional<Tokenizer>& tokenizer) {
  const auto stop_ids =
      !options.adapter.empty() && tokenizer ? stop_ids_of_template(*tokenizer) : std::vector<TokenId>();
  if (writes_gguf(options)) {
    save_gguf(model, options.out, tokenizer, gguf_options_for(options, stop_ids));
    return InputFile(options.out).size();
  }
  SaveOptions how{.dtype = options.dtype,
                  .dequantize = options.dtype && options.bits == 0,
                  .stop_ids = stop_ids,
                  .on_progress = options.on_progress};
  if (options.bits != 0) {
    const QuantizeOptions wanted{options.bits, options.embedding_bits, options.group, options.scheme,
                                 options.calibrate};
    how.quantization = choose_quantization(model, wanted, options.dtype.value_or(model.source()->dtype));
  }
  replace_folder(options.out, [&](const auto& folder) { save_pretrained(model, folder, tokenizer, how); });
  Index bytes = 0;
  for (const auto& file : entries_matching(options.out, "*.safetensors")) bytes += InputFile(file).size();
  return bytes;
}

/// The two models take turns in memory.
template <Backend B>
ModelChange measure_change(const ConvertOptions& options, const ModelSource& source, std::span<const TokenId> ids,
                           B& backend) {
  const auto logits_of = [&](const Decoder<B>& model) {
    return Op<B>(backend).cast(model.logits(ids), DType::f32).to_vector();
  };
  // Activations in 16 bits would add about as much as weights in 8, so they are used only where f32 takes gigabytes.
  const DType precision = source.config.weights() <= 1e9 ? DType::f32 : exact_precision(source);
  const std::vector<float> original = logits_of(load_for_convert(options, precision, backend));
  const Decoder<B> result = load_pretrained(options.out, {.frozen = true}, backend);
  return compare_logits(original, logits_of(result), result.vocab());
}

}  // namespace detail

/// The result appears under its name whole or not at all, and the source is never changed. It takes the memory of the
/// source's weights, and of the quantized ones.
template <Backend B>
ConvertResult convert(const ConvertOptions& options, B& backend = default_backend<B>()) {
  detail::check_convert_options(options);
  const ModelSource source = read_model_source(options.model);
  detail::check_destination(options);
  const std::optional<Tokenizer> tokenizer = detail::tokenizer_to_write(options, source);
  ConvertResult result{.warnings = detail::convert_warnings(options, source, tokenizer)};
  result.bytes = detail::write_converted(detail::load_for_convert(options, detail::exact_precision(source), backend),
                                         options, tokenizer);
  result.bits_per_weight = 8 * static_cast<double>(result.bytes) / source.config.weights();
  if (options.measure_change && detail::quantizes(options))
    result.change = detail::measure_change(options, source, detail::ids_to_compare(options, source), backend);
  return result;
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/models/convert-inl.hpp"
#endif
