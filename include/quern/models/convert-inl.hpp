// The definitions for convert.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/io/gguf.hpp"
#include "quern/models/convert.hpp"
#include "quern/models/hugging_face/model_files.hpp"

namespace quern::detail {

QUERN_INLINE bool writes_gguf(const ConvertOptions& options) {
  return options.format ? *options.format == ModelFormat::gguf : options.out.extension() == ".gguf";
}

QUERN_INLINE bool quantizes(const ConvertOptions& options) {
  return options.bits != 0 || find_block_layout(options.gguf_type.value_or(GgufType::f16)) != nullptr;
}

QUERN_INLINE void check_convert_options(const ConvertOptions& options) {
  const bool refined = options.embedding_bits != 0 || options.group != 0 || options.scheme;
  require(quantizes(options) || !refined, "a group, a scheme or bits for the embedding need `bits`");
  require(!options.gguf_type || options.bits == 0, "give either `bits` or a GGUF type");
  require(!options.gguf_type || writes_gguf(options), "only a GGUF file can hold that type; end `out` in .gguf");
  for (const int bits : {options.bits, options.embedding_bits}) {
    if (bits != 0) check_quantization("convert", bits, options.group == 0 ? 32 : options.group, DType::f16);
  }
  const DType dtype = options.dtype.value_or(DType::f32);
  require(is_float(dtype) && dtype != DType::f64, "a model is saved as f32, bf16 or f16, not ", dtype);
  if (!writes_gguf(options)) return;
  require((options.group == 0 || options.group == 32) && options.scheme != QuantizationScheme::affine,
          "GGUF's types have their own groups and schemes; leave out `group` and `scheme`");
}

QUERN_INLINE void check_destination(const ConvertOptions& options) {
  const std::filesystem::path& out = options.out;
  require(!out.empty(), "convert needs a path to write to");
  if (!path_exists(out)) return;
  std::error_code ignored;
  for (const std::filesystem::path& source : {options.model, options.adapter}) {
    for (auto above = std::filesystem::canonical(source, ignored); above.has_relative_path();
         above = above.parent_path()) {
      require(!std::filesystem::equivalent(above, out, ignored), out.string(), " holds the source ", source.string(),
              ", which convert never changes; choose another `out`");
    }
  }
  const bool empty = std::filesystem::is_empty(out, ignored);
  if (writes_gguf(options)) {
    require(!is_folder(out), out.string(), " is a folder, but GGUF is one file; try `out` ",
            (out / "model.gguf").string());
    require(empty || looks_like_gguf(out), out.string(), " exists and is not a GGUF file; choose another `out`");
    return;
  }
  const bool is_model = path_exists(out / "config.json") && !entries_matching(out, "*.safetensors").empty();
  require(is_folder(out) && (empty || is_model), out.string(),
          " exists and is not a model's folder; choose another `out`");
  if (const std::vector<std::filesystem::path> others = other_files_in(out); !others.empty()) {
    fail(others[0].string(), " is no part of the model in that folder, and would be lost with it; move it, or choose ",
         "another `out`");
  }
  require(empty || options.overwrite, out.string(), " already holds a model; replace it with `overwrite`");
}

QUERN_INLINE void replace_folder(const std::filesystem::path& path,
                                 const std::function<void(const std::filesystem::path&)>& fill) {
  std::error_code error;
  std::filesystem::path target = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  if (error) fail_on_file("write", path, error.value());
  if (!target.has_filename()) target = target.parent_path();
  const AtomicFolder staging(message(target.string(), ".new", partial_suffix));  // never committed under that name
  fill(staging.temporary());
  const auto uninterrupted = lock_partial_outputs();  // A signal between the next two steps would lose both folders.
  if (path_exists(target)) remove_folder(target);
  rename_durably(staging.temporary(), target);
}

QUERN_INLINE GgufOptions gguf_options_for(const ConvertOptions& options, const std::vector<TokenId>& stop_ids) {
  const DType dtype = options.dtype.value_or(DType::f16);
  const GgufType floats = dtype == DType::f16 ? GgufType::f16 : dtype == DType::bf16 ? GgufType::bf16 : GgufType::f32;
  const auto at = [&](int bits) { return bits == 8 ? GgufType::q8_0 : bits == 4 ? GgufType::q4_0 : floats; };
  return {.type = options.gguf_type.value_or(at(options.bits)),
          .embeddings = options.embedding_bits > 0 ? std::optional(at(options.embedding_bits)) : std::nullopt,
          .calibrate = options.calibrate,
          .on_progress = options.on_progress,
          .stop_ids = stop_ids};
}

QUERN_INLINE std::vector<TokenId> stop_ids_of_template(const Tokenizer& tokenizer) try {
  if (tokenizer.chat_template().empty()) return {};
  std::vector<TokenId> ids = ChatFormat::detect(tokenizer).stop_ids();
  std::erase_if(ids, [&](TokenId id) { return !tokenizer.contains(id); });
  return ids;
} catch (const InputError&) {
  return {};  // A format that quern does not know is still copied.
}

QUERN_INLINE std::optional<Tokenizer> tokenizer_to_write(const ConvertOptions& options, const ModelSource& source) {
  if (!options.adapter.empty() && path_exists(options.adapter / "tokenizer.json"))
    return Tokenizer::load(options.adapter);
  if (writes_gguf(options) && source.tokenizer_files.contains("tokenizer.json")) return Tokenizer::load(options.model);
  return std::nullopt;
}

QUERN_INLINE std::vector<TokenId> ids_to_compare(const ConvertOptions& options, const ModelSource& source) {
  const Index context =
      source.config.window > 0 ? std::min(source.config.window, source.config.context) : source.config.context;
  try {
    return comparison_ids(Tokenizer::load(options.model), source.config.vocab, context);
  } catch (const InputError&) {
    return comparison_ids(std::nullopt, source.config.vocab,
                          context);  // A tokenizer that quern cannot run is still copied.
  }
}

QUERN_INLINE std::vector<std::string> convert_warnings(const ConvertOptions& options, const ModelSource& source,
                                                       const std::optional<Tokenizer>& tokenizer) {
  std::vector<std::string> warnings;
  if (source.quantization && quantizes(options)) {
    warnings.emplace_back("the source is quantized already, so its weights are rounded twice");
  }
  for (const std::string& warning : left_out_warnings(source)) warnings.push_back(warning);
  if (!writes_gguf(options)) {
    if (const Index window = source.config.window; options.bits != 0 && window > 0 && window < source.config.context) {
      warnings.push_back(
          message("mlx-lm may ignore this model's sliding window, and then differs after ", window, " tokens"));
    }
    if (options.bits != 0 && source.config.architecture().head.cap != 0)
      warnings.emplace_back("mlx-lm may ignore the cap on this model's logits");
    return warnings;
  }
  for (std::string& warning : gguf_warnings(source.config, tokenizer)) warnings.push_back(std::move(warning));
  return warnings;
}

}  // namespace quern::detail
