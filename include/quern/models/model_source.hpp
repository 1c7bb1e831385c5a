// What is known of a Hugging Face folder, or a GGUF file, without its weights.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/io/mapped_file.hpp"
#include "quern/models/decoder_config.hpp"
#include "quern/tensor/ops/options.hpp"

namespace quern {

/// Where a model came from. The model keeps it, so that saving loses nothing that quern does not use.
struct ModelSource {
  std::filesystem::path folder{};  ///< or the GGUF file
  DecoderConfig config{};
  DType dtype = DType::f32;  ///< of the stored floats
  std::optional<QuantizationFormat>
      quantization{};               ///< config.json's bits and group, or about the mean bits of a GGUF file
  std::vector<TokenId> stop_ids{};  ///< from generation_config.json, or else config.json
  std::string fingerprint{};        ///< of the settings, and each tensor's start and end
  std::string config_json{}, generation_config_json{};
  std::map<std::string, MappedFile> tokenizer_files{};  ///< by name; copies, so the folder may change
  std::string checksum{};                               ///< of every weight; only load_from_source sets it
  bool is_gguf = false;           ///< Its settings and tokenizer are then what a folder of the same model would have.
  bool is_text_half = false;      ///< of a model that also sees images. Only this half is loaded, and saved.
  bool has_draft_layers = false;  ///< for predicting several tokens at once. They are left out, as in transformers.
};

namespace detail {

inline void refuse_source_as_target(const ModelSource* source, const std::filesystem::path& target) {
  std::error_code missing;
  require(source == nullptr || !std::filesystem::equivalent(source->folder, target, missing), target.string(),
          " is where the model was loaded from, which quern never changes; save it elsewhere");
}

/// Refuses a run whose folder, or whose results, would change the model that it starts from.
inline void refuse_output_in_source(const std::filesystem::path& source, const std::filesystem::path& out) {
  std::error_code missing;
  const auto is_source = [&](const auto& folder) { return std::filesystem::equivalent(folder, source, missing); };
  bool overlaps = is_source(out / "model");
  for (auto above = std::filesystem::weakly_canonical(std::filesystem::absolute(out, missing), missing);
       above.has_relative_path(); above = above.parent_path()) {
    overlaps = overlaps || is_source(above);
  }
  require(out.empty() || !overlaps, "a run in ", out.string(), " would write into ", source.string(),
          ", the model that it starts from; choose another folder");
}

/// The smallest precision at which loading rounds nothing. A GGUF file has its vectors in f32.
inline DType exact_precision(const ModelSource& source) { return source.is_gguf ? DType::f32 : source.dtype; }

/// Whether a tensor belongs to the part of a model that sees or hears.
inline bool is_for_other_senses(const std::string& name) {
  const std::array parts{"vision_tower.", "multi_modal_projector.", "visual.",
                         "audio_tower.",  "embed_vision.",          "embed_audio."};
  return std::ranges::any_of(parts, [&](const char* part) { return name.find(part) != std::string::npos; });
}

/// What a model that is made from this source will lack.
inline std::vector<std::string> left_out_warnings(const ModelSource& source) {
  std::vector<std::string> warnings;
  if (source.is_text_half)
    warnings.emplace_back("the model also sees images, but quern keeps only its text half, so the result is text only");
  if (source.has_draft_layers)
    warnings.emplace_back("the model has layers for multi-token prediction, which the result will not have");
  return warnings;
}

}  // namespace detail
}  // namespace quern
