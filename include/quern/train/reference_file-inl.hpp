// The definitions for reference_file.hpp.
#pragma once

#include <cstring>
#include <span>
#include <string_view>

#include "quern/core/compiled.hpp"
#include "quern/io/checksum.hpp"
#include "quern/io/safetensors.hpp"
#include "quern/train/reference_file.hpp"

namespace quern::detail {

inline constexpr const char* reference_version_key = "quern_reference_version";

inline std::string checksum_of_scores(std::span<const std::byte> bytes) {
  return Checksum().add({reinterpret_cast<const char*>(bytes.data()), bytes.size()}).text();
}

QUERN_INLINE void read_reference_file(const std::filesystem::path& path, const std::vector<KeptScores>& wanted) {
  const SafetensorsReader file(path);
  const auto entry = [&](const std::string& key) {
    return file.metadata().contains(key) ? file.metadata().at(key) : "";
  };
  require(entry(reference_version_key) == "1", path.string(), " does not have format version 1");
  for (const auto& [name, identity, scores] : wanted) {
    if (entry(name + ".identity") != identity) continue;
    const StoredTensor stored = file.tensor(name);
    require(stored.dtype == DType::f32 && stored.shape.rank() == 2 && stored.shape[1] == scores->width &&
                entry(name + ".xxh64") == checksum_of_scores(stored.bytes),
            path.string(), " is damaged: ", name, " does not match its checksum");
    scores->values.resize(stored.shape.size());
    if (!stored.bytes.empty()) std::memcpy(scores->values.data(), stored.bytes.data(), stored.bytes.size());
  }
}

QUERN_INLINE void write_reference_file(const std::filesystem::path& path, const std::vector<KeptScores>& kept) {
  SafetensorsWriter file;
  file.set_metadata(reference_version_key, "1");
  for (const auto& [name, identity, scores] : kept) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(scores->values));
    file.set_metadata(name + ".identity", identity);
    file.set_metadata(name + ".xxh64", checksum_of_scores(bytes));
    file.add(name, DType::f32, {std::ssize(scores->values) / scores->width, scores->width}, bytes);
  }
  file.save(path);
}

}  // namespace quern::detail
