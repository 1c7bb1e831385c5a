// Writing llama.cpp's GGUF files, and reading them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/dtype.hpp"
#include "quern/core/shape.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/gguf_blocks.hpp"
#include "quern/io/json.hpp"
#include "quern/io/mapped_file.hpp"

namespace quern {

namespace detail {

/// The types of metadata, in the order of their numbers.
enum class GgufValue : std::uint8_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

template <class T>
concept GgufScalar = OneOf<T, std::uint32_t, std::int32_t, float, bool, std::string>;

bool looks_like_gguf(const std::filesystem::path& path);

/// By its content or, so that a damaged one is refused as such, by its name.
bool is_gguf(const std::filesystem::path& path);

/// Collects metadata and the shapes of tensors, and asks for their bytes one tensor at a time while it saves.
class GgufWriter {
 public:
  template <GgufScalar T>
  void set(const std::string& key, const T& value) {
    metadata_[key] = encoded(number_of<T>()) + encoded(value);
  }

  template <GgufScalar T>
  void set(const std::string& key, const std::vector<T>& values) {
    std::string bytes = encoded(static_cast<std::uint32_t>(GgufValue::array)) + encoded(number_of<T>()) +
                        encoded(std::uint64_t{values.size()});
    for (const T& value : values) bytes += encoded(value);
    metadata_[key] = std::move(bytes);
  }

  /// The shape is row-major, as everywhere in quern; the file lists it backwards.
  void add(const std::string& name, GgufType type, const Shape& shape, std::function<std::vector<std::byte>()> bytes);

  /// Creates or replaces the file, wholly or not at all.
  void save(const std::filesystem::path& path) const;

 private:
  struct Declared {
    std::string name;
    std::uint32_t type;
    Shape shape;
    Index size;
    std::function<std::vector<std::byte>()> bytes;
  };

  template <GgufScalar T>
  static std::uint32_t number_of() {
    using enum GgufValue;
    if (std::same_as<T, std::string>) return static_cast<std::uint32_t>(string);
    if (std::same_as<T, bool>) return static_cast<std::uint32_t>(boolean);
    return static_cast<std::uint32_t>(std::same_as<T, float> ? f32 : std::same_as<T, std::int32_t> ? i32 : u32);
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  static std::string encoded(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
  static std::string encoded(const std::string& text) { return encoded(std::uint64_t{text.size()}) + text; }

  std::string header() const;

  std::map<std::string, std::string> metadata_;
  std::vector<Declared> tensors_;
};

/// A mapped GGUF file, whose header is checked against its size.
class GgufFile {
 public:
  struct Tensor {
    std::string name, type_name;
    std::optional<GgufType> type;  ///< none if quern cannot read it
    std::vector<Index> shape;
    Index offset, elements, bytes;
  };

  explicit GgufFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  /// Null if there is none.
  const Tensor* find(const std::string& tensor) const;
  std::span<const std::byte> bytes_of(const Tensor& tensor) const;
  void require_unchanged() const { file_.require_unchanged(); }

  Json metadata = Json::object();
  std::vector<Tensor> tensors;

 private:
  static constexpr std::uint64_t most_entries = 1'000'000, most_values = 10'000'000;

  std::string_view take(std::uint64_t size);

  template <std::integral T>
  T number() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }

  std::string text() { return std::string(take(number<std::uint64_t>())); }

  Json value(std::uint32_t type, int depth);
  void read_tensor();

  std::string name_;
  MappedFile file_;
  std::string_view rest_;
  std::uint64_t values_ = 0;
  Index data_start_ = 0;
  std::map<std::string, std::size_t> places_;
};

}  // namespace detail
}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/io/gguf-inl.hpp"
#endif
