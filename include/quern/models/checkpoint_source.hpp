// A checkpoint of a run that trains all the weights, as the source of a model.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "quern/models/checkpoint_names.hpp"
#include "quern/models/hugging_face/folder_source.hpp"

namespace quern::detail {

/// Its tensors are the model's parameters as they are. Those that do not train have a file of their own.
class CheckpointSource final : public WeightSource {
 public:
  static bool is_at(const std::filesystem::path& folder) {
    return path_exists(folder / checkpoint_weights_name) && path_exists(folder / checkpoint_record_name) &&
           path_exists(folder / "config.json");
  }

  explicit CheckpointSource(const std::filesystem::path& folder)
      : CheckpointSource(read_folder_settings(folder), false) {
    source_.fingerprint = fingerprint();
  }

  explicit CheckpointSource(const ModelSource& source) : CheckpointSource(source, true) {
    require_unchanged(source, fingerprint() == source.fingerprint);
  }

  const ModelSource& source() const override { return source_; }
  Form form_of(const TensorSpec& /*tensor*/) const override { return Form::floats; }

  void read(const TensorSpec& tensor, const std::function<void(const StoredWeights&)>& use) override {
    const SafetensorsReader& file = files_.back().contains(tensor.name) ? files_.back() : files_.front();
    const StoredTensor values = find_tensor(file, tensor.name, DType::f32, tensor.shape());
    require_finite(file, tensor.name);
    taken_.add(tensor.name, values.bytes);
    use({.values = values});
    release_pages(values.bytes);
  }

  std::string finish() override {
    for (const SafetensorsReader& file : files_) {
      file.require_unchanged();
      for (const std::string& name : file.names())
        require(taken_.contains(name), file.path().string(), ": tensor ", name,
                " has no place in the model that config.json describes");
    }
    return taken_.verified_checksum(source_);
  }

 private:
  CheckpointSource(ModelSource source, bool keeps_checksums) : source_(std::move(source)), taken_(keeps_checksums) {
    files_.emplace_back(source_.folder / checkpoint_weights_name);
    if (path_exists(source_.folder / checkpoint_frozen_name))
      files_.emplace_back(source_.folder / checkpoint_frozen_name);
  }

  std::string fingerprint() const { return fingerprint_of(source_.config, files_); }

  ModelSource source_;
  std::vector<SafetensorsReader> files_;
  TakenTensors taken_;
};

}  // namespace quern::detail
