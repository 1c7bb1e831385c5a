// Where a stored model's settings and weights come from: a Hugging Face folder, or a GGUF file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "quern/io/safetensors.hpp"
#include "quern/models/model_source.hpp"

namespace quern::detail {

/// One tensor's bytes, in the order of its Parameter's rows.
struct StoredWeights {
  StoredTensor values{};             ///< floats; or u8 codes or blocks, [rows, bytes of a row]
  bool transposed = false;           ///< for floats
  double offset = 0;                 ///< to be added to floats
  StoredTensor scales{}, offsets{};  ///< for groups, as in QuantizedMatrix. Symmetric ones may have no offsets.
  QuantizationFormat groups{};
  GgufType blocks = GgufType::f32;
  std::vector<std::int32_t> columns{};  ///< for blocks whose columns are in another order: the Parameter's for each
};

class WeightSource {
 public:
  enum class Form : std::uint8_t { floats, groups, blocks };

  virtual ~WeightSource() = default;

  virtual const ModelSource& source() const = 0;
  virtual Form form_of(const TensorSpec& tensor) const = 0;

  /// Checks the tensor against its spec and for values that are not finite. Its bytes last while `use` runs.
  virtual void read(const TensorSpec& tensor, const std::function<void(const StoredWeights&)>& use) = 0;

  /// Refuses tensors that were not read, since the model is then not the one that was saved. Gives the checksum of all
  /// that were, if the source was opened from a ModelSource, whose own checksum it must match.
  virtual std::string finish() = 0;
};

}  // namespace quern::detail
