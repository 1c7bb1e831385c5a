// A model's tensors in one safetensors file, or in several with an index.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "quern/io/json_field.hpp"
#include "quern/io/safetensors.hpp"

namespace quern::detail {

inline constexpr const char* weights_index = "model.safetensors.index.json";

bool is_weights_file(const std::string& name);

/// Stops counting a part of a mapped file as this process's memory. It is read again if it is touched.
void release_pages(std::span<const std::byte> bytes);

class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& folder);

  bool contains(const std::string& name) const { return places_.contains(name); }
  /// For a name that no file has, the error names the single file or the index.
  const SafetensorsReader& file_of(const std::string& name) const;
  const std::vector<SafetensorsReader>& files() const { return files_; }

 private:
  void open(const std::filesystem::path& path);

  std::filesystem::path path_;
  std::vector<SafetensorsReader> files_;
  std::map<std::string, std::size_t> places_;
};

/// Deals tensors out to files in the order that they are added.
class WeightFilesWriter {
 public:
  explicit WeightFilesWriter(Index shard_bytes) : shard_bytes_(shard_bytes) {}

  void add(const std::string& name, DType dtype, const Shape& shape, SafetensorsWriter::Fill fill);

  /// Also removes the weights of an earlier model there, which loaders could take for these.
  void save(const std::filesystem::path& folder) const;

 private:
  std::string name_of(Index shard) const;

  Index shard_bytes_, last_bytes_ = 0, total_bytes_ = 0;
  std::vector<SafetensorsWriter> shards_;
  std::map<std::string, Index> places_;
};

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/models/hugging_face/weight_files-inl.hpp"
#endif
