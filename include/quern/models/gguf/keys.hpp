// The metadata under an architecture's name in a GGUF file, such as llama.block_count.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "quern/io/gguf.hpp"
#include "quern/models/families/info.hpp"
#include "quern/models/hugging_face/settings.hpp"

namespace quern::detail {

/// The double with the fewest digits that rounds to this f32, which is what its config.json had.
inline double as_written(float value) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  return std::isfinite(value) ? Json::parse(std::string_view(digits.data(), end)).get<double>() : value;
}

class GgufKeyReader {
 public:
  explicit GgufKeyReader(const GgufFile& file)
      : file_(file), root_(file.metadata, file.name()), architecture_(root_["general.architecture"].text()) {}

  const GgufFile& file() const { return file_; }
  const std::string& architecture() const { return architecture_; }
  bool has_tensor(const std::string& name) const { return file_.find(name) != nullptr; }

  JsonField operator[](std::string_view key) const { return root_[dotted(architecture_, key)]; }

  /// A list with an entry for each layer will do, if they are all the same.
  Index size(std::string_view key) const {
    const JsonField field = (*this)[key];
    if (!field.json().is_array()) return required_size(field);
    const Index first = required_size(field.element(0));
    if (std::ranges::count(field.list(), Json(first)) != std::ssize(field.list())) refuse_setting(field);
    return first;
  }

  /// One layer's entry of a list, or the number for them all.
  Index count_at(std::string_view key, Index layer) const {
    const JsonField field = (*this)[key];
    if (field.json().is_array() && layer >= std::ssize(field.list())) field.refuse("has no entry for layer ", layer);
    return (field.json().is_array() ? field.element(layer) : field).number();
  }

  /// The first entry of a list that is not 0, or the number for them all.
  Index first_size(std::string_view key, Index layers) const {
    for (Index layer = 0; layer < layers; ++layer) {
      if (count_at(key, layer) != 0) return count_at(key, layer);
    }
    return 0;
  }

  Index count_or(std::string_view key, Index absent) const {
    return (*this)[key].is_null() ? absent : (*this)[key].number();
  }

  double real_or(std::string_view key, double absent) const {
    return (*this)[key].is_null() ? absent : as_written(static_cast<float>(required_real((*this)[key])));
  }

 private:
  const GgufFile& file_;
  JsonField root_;
  std::string architecture_;
};

struct GgufKeyWriter {
  void set_size(std::string_view key, Index size) const {
    file.set(dotted(dialect.architecture, key), static_cast<std::uint32_t>(size));
  }
  void set_real(std::string_view key, double value) const {
    file.set(dotted(dialect.architecture, key), static_cast<float>(value));
  }
  void set_text(std::string_view key, const std::string& text) const {
    file.set(dotted(dialect.architecture, key), text);
  }
  template <GgufScalar T>
  void set_list(std::string_view key, const std::vector<T>& values) const {
    file.set(dotted(dialect.architecture, key), values);
  }
  void refuse(bool used, const char* what) const {
    require(!used, "llama.cpp cannot run a ", family.name, " model with ", what);
  }

  GgufWriter& file;
  const FamilyInfo& family;
  GgufDialect dialect;
};

/// Whether llama.cpp has no keys for the model's RoPE scaling, and must be given a divisor for each frequency.
inline bool needs_rope_factors(const DecoderConfig& config, const GgufDialect& dialect) {
  if (!config.rope_scaling) return false;
  const RopeScaling& scaling = *config.rope_scaling;
  if (scaling.kind != RopeScalingKind::yarn)
    return scaling.kind == RopeScalingKind::llama3 || scaling.kind == RopeScalingKind::longrope;
  return !scaling.rounds_blend || (!dialect.has_yarn_turns && (scaling.low_turns != 1 || scaling.high_turns != 32));
}

}  // namespace quern::detail
