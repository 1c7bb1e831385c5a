// A model's tensors in one safetensors file, or in several with an index.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <iomanip>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "quern/io/safetensors.hpp"
#include "quern/text/json_field.hpp"

namespace quern::detail {

inline constexpr const char* weights_file = "model.safetensors";
inline constexpr const char* weights_index = "model.safetensors.index.json";

inline bool is_weights_file(const std::string& name) {
  const bool is_shard = name.starts_with("model-") && name.ends_with(".safetensors") && name.find("-of-") == 11;
  return is_shard || name == weights_file || name == weights_index;
}

/// Stops counting a part of a mapped file as this process's memory. It is read again if it is touched.
inline void release_pages(std::span<const std::byte> bytes) {
  const std::size_t lead =
      reinterpret_cast<std::uintptr_t>(bytes.data()) % static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (!bytes.empty()) ::madvise(const_cast<std::byte*>(bytes.data() - lead), lead + bytes.size(), MADV_DONTNEED);
}

class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& folder) : path_(folder / weights_file) {
    if (path_exists(path_) || !path_exists(folder / weights_index)) {
      require(path_exists(path_) ||
                  !(path_exists(folder / "pytorch_model.bin") || path_exists(folder / "pytorch_model.bin.index.json")),
              folder.string(),
              " holds pickled weights, which only Python can read; load the model in transformers and save it again");
      open(path_);
      return;
    }
    path_ = folder / weights_index;
    const Json index = read_json(path_);
    const JsonField places = JsonField(index, path_.string())["weight_map"];
    std::set<std::string> opened;
    for (const auto& [name, value] : places.object().items()) {
      const std::string file = places[name].text();
      if (!is_plain_name(file)) places[name].refuse("must name a file beside the index");
      if (opened.insert(file).second) open(folder / file);
      if (!contains(name) || file_of(name).path().filename() != file)
        places[name].refuse("is ", file, ", which lacks that tensor");
    }
  }

  bool contains(const std::string& name) const { return places_.contains(name); }
  /// For a name that no file has, the error names the single file or the index.
  const SafetensorsReader& file_of(const std::string& name) const {
    require(contains(name), path_.string(), ": there is no tensor named ", name);
    return files_[places_.at(name)];
  }
  const std::vector<SafetensorsReader>& files() const { return files_; }

 private:
  void open(const std::filesystem::path& path) {
    for (const std::string& name : files_.emplace_back(path).names()) {
      if (places_.emplace(name, files_.size() - 1).second) continue;
      fail(path.string(), ": tensor ", name, " is also in ", file_of(name).path().string());
    }
  }

  std::filesystem::path path_;
  std::vector<SafetensorsReader> files_;
  std::map<std::string, std::size_t> places_;
};

/// Deals tensors out to files in the order that they are added.
class WeightFilesWriter {
 public:
  explicit WeightFilesWriter(Index shard_bytes) : shard_bytes_(shard_bytes) {}

  void add(const std::string& name, DType dtype, const Shape& shape, SafetensorsWriter::Fill fill) {
    const Index bytes = bytes_of(dtype, shape.size());
    if (shards_.empty() || (last_bytes_ > 0 && last_bytes_ + bytes > shard_bytes_)) {
      shards_.emplace_back();
      last_bytes_ = 0;
    }
    shards_.back().add(name, dtype, shape, std::move(fill));
    places_[name] = std::ssize(shards_) - 1;
    last_bytes_ += bytes;
    total_bytes_ += bytes;
  }

  /// Also removes the weights of an earlier model there, which loaders could take for these.
  void save(const std::filesystem::path& folder) const {
    std::set<std::string> written;
    for (Index shard = 0; shard < std::ssize(shards_); ++shard)
      shards_[shard].save(folder / *written.insert(name_of(shard)).first);
    if (shards_.size() > 1) {
      Json index{{"metadata", {{"total_size", total_bytes_}}}};
      for (const auto& [name, shard] : places_) index["weight_map"][name] = name_of(shard);
      write_file(folder / *written.insert(weights_index).first, print_json(index, 2) + "\n");
    }
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::string name = entry.path().filename().string();
      if (written.contains(name) || !is_weights_file(name)) continue;
      if (::unlink(entry.path().c_str()) != 0) fail_on_file("remove", entry.path());
    }
  }

 private:
  std::string name_of(Index shard) const {
    if (shards_.size() == 1) return weights_file;
    return message("model-", std::setfill('0'), std::setw(5), shard + 1, "-of-", std::setw(5), shards_.size(),
                   ".safetensors");
  }

  Index shard_bytes_, last_bytes_ = 0, total_bytes_ = 0;
  std::vector<SafetensorsWriter> shards_;
  std::map<std::string, Index> places_;
};

}  // namespace quern::detail
