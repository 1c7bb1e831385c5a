// Telling whether a stored model is still the one that a run began with. Checkpoints hold these values, so they must
// never change for a given model.
#pragma once

#include <algorithm>
#include <ios>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/prepare/digest.hpp"
#include "quern/io/checksum.hpp"
#include "quern/models/hugging_face/weight_files.hpp"
#include "quern/models/model_source.hpp"

namespace quern::detail {

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// The settings that the first release did not have. Each adds nothing while it has its default.
inline void add_later_settings(const DecoderConfig& config, Digest& digest) {
  const auto add = [&](const auto&... parts) { digest.add(message(std::hexfloat, parts...)); };
  const auto add_scaling = [&](const std::optional<RopeScaling>& scaling) {
    if (!scaling) return;
    add(static_cast<int>(scaling->kind), ' ', scaling->factor, ' ', scaling->low_turns, ' ', scaling->high_turns, ' ',
        scaling->original_context, ' ', scaling->magnitude, ' ', scaling->rounds_blend);
    for (const auto* divisors : {&scaling->short_divisors, &scaling->long_divisors}) {
      for (const float divisor : *divisors) add(divisor);
    }
  };
  if (config.rope_scaling && config.rope_scaling->kind != RopeScalingKind::llama3) add_scaling(config.rope_scaling);
  if (config.activation) add("activation ", static_cast<int>(*config.activation));
  if (config.rotary_size != 0) add("rotary size ", config.rotary_size);
  if (config.window_rope_theta != 0) add("window theta ", config.window_rope_theta);
  add_scaling(config.window_rope_scaling);
  for (const Index layer : config.unrotated_layers) add("unrotated ", layer);
  for (const auto& [key, value] : config.settings) add(key, ' ', value);
  if (config.experts.count > 0) add("experts ", config.experts.per_token, ' ', config.experts.normalizes);
}

/// Of the settings that the tensors' shapes do not show, and of each tensor's start and end. The bytes must be mapped.
inline std::string fingerprint_of(const DecoderConfig& config,
                                  const std::map<std::string, std::span<const std::byte>>& tensors) {
  Digest digest;
  const RopeScaling scaling = config.rope_scaling.value_or(RopeScaling{.factor = 1});
  digest.add(message(config.heads, ' ', config.rope_theta, ' ', config.norm_eps, ' ', scaling.factor, ' ',
                     scaling.low_turns, ' ', scaling.high_turns, ' ', scaling.original_context));
  for (Index layer = 0; layer < config.layers; ++layer) digest.add(config.window_of(layer));
  add_later_settings(config, digest);
  for (const auto& [name, mapped] : tensors) {
    const std::string_view bytes = as_text(mapped);
    const std::size_t part = std::min<std::size_t>(bytes.size(), 1024);
    digest.add(bytes.size());
    for (const auto text : {std::string_view(name), bytes.substr(0, part), bytes.substr(bytes.size() - part)})
      digest.add(text);
    release_pages(mapped);
  }
  return digest.text();
}

inline std::string fingerprint_of(const DecoderConfig& config, const std::vector<SafetensorsReader>& files) {
  std::map<std::string, std::span<const std::byte>> tensors;  // by name, so that the split into files does not count
  for (const SafetensorsReader& file : files) {
    for (const auto& [name, entry] : file.entries()) tensors.emplace(name, entry.bytes);
  }
  return fingerprint_of(config, tensors);
}

inline void require_unchanged(const ModelSource& source, bool is_same) {
  require(is_same, "the weights in ", source.folder.string(), " have changed since they were first read");
}

/// The tensors that have been read, by their stored names.
class TakenTensors {
 public:
  explicit TakenTensors(bool keeps_checksums) : keeps_checksums_(keeps_checksums) {}

  void add(const std::string& name, std::span<const std::byte> bytes) {
    checksums_[name] = keeps_checksums_ ? Checksum().add(as_text(bytes)).text() : "";
  }
  bool contains(const std::string& name) const { return checksums_.contains(name); }

  /// It must be the source's, if that has one. Empty if none are kept.
  std::string verified_checksum(const ModelSource& source) const {
    if (!keeps_checksums_) return {};
    Checksum all;
    for (const auto& [name, checksum] : checksums_) all.add(name).add(checksum);
    require_unchanged(source, source.checksum.empty() || source.checksum == all.text());
    return all.text();
  }

 private:
  bool keeps_checksums_;
  std::map<std::string, std::string> checksums_;
};

}  // namespace quern::detail
