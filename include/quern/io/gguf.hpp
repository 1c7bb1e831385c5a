// Writing llama.cpp's GGUF files, and reading their headers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/dtype.hpp"
#include "quern/core/shape.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/json.hpp"
#include "quern/io/mapped_file.hpp"

namespace quern {

/// The types of tensor that quern writes, by GGUF's numbers. Q8_0 and Q4_0 have an f16 scale for every 32 weights.
enum class GgufType : std::uint8_t { f32 = 0, f16 = 1, q4_0 = 2, q8_0 = 8, bf16 = 30 };

namespace detail {

struct GgufTypeInfo {
  std::uint32_t number;
  std::string_view name;
  Index block, block_bytes;
};

inline constexpr std::array<GgufTypeInfo, 14> gguf_types{{{0, "F32", 1, 4},
                                                          {1, "F16", 1, 2},
                                                          {2, "Q4_0", 32, 18},
                                                          {3, "Q4_1", 32, 20},
                                                          {6, "Q5_0", 32, 22},
                                                          {7, "Q5_1", 32, 24},
                                                          {8, "Q8_0", 32, 34},
                                                          {10, "Q2_K", 256, 84},
                                                          {11, "Q3_K", 256, 110},
                                                          {12, "Q4_K", 256, 144},
                                                          {13, "Q5_K", 256, 176},
                                                          {14, "Q6_K", 256, 210},
                                                          {20, "IQ4_NL", 32, 18},
                                                          {30, "BF16", 1, 2}}};

/// One that is not in the table has no name and no size.
inline GgufTypeInfo gguf_type_info(std::uint32_t number) {
  const auto found =
      std::find_if(gguf_types.begin(), gguf_types.end(), [&](auto& type) { return type.number == number; });
  return found != gguf_types.end() ? *found : GgufTypeInfo{number, "", 1, 0};
}

inline constexpr std::string_view gguf_magic = "GGUF";
inline constexpr Index gguf_alignment = 32;

/// The types of metadata, in the order of their numbers.
enum class GgufValue : std::uint8_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

template <class T>
concept GgufScalar = OneOf<T, std::uint32_t, std::int32_t, float, bool, std::string>;

inline bool looks_like_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && InputFile::seekable(path).peek(0, 4) == gguf_magic;
}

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
  void add(const std::string& name, GgufType type, const Shape& shape, std::function<std::vector<std::byte>()> bytes) {
    const GgufTypeInfo info = gguf_type_info(static_cast<std::uint32_t>(type));
    require(name.size() < 64 && shape.rank() >= 1 && shape.rank() <= 4, "GGUF cannot hold a tensor ", shape, " named ",
            name);
    require(shape[-1] % info.block == 0, "tensor ", name, " is ", shape, ", but ", info.name,
            " needs rows that are a multiple of ", info.block);
    require(std::none_of(tensors_.begin(), tensors_.end(), [&](auto& other) { return other.name == name; }),
            "two tensors are named ", name);
    tensors_.push_back({name, info.number, shape, shape.size() / info.block * info.block_bytes, std::move(bytes)});
  }

  /// Creates or replaces the file, wholly or not at all.
  void save(const std::filesystem::path& path) const {
    AtomicFile file(path);
    const auto align = [&] { file.write(std::string(round_up(file.size(), gguf_alignment) - file.size(), '\0')); };
    file.write(header());
    align();
    for (const Declared& tensor : tensors_) {
      const std::vector<std::byte> bytes = tensor.bytes();
      require(std::ssize(bytes) == tensor.size, "tensor ", tensor.name, " takes ", tensor.size, " bytes, not ",
              bytes.size());
      file.write(bytes);
      align();
    }
    file.commit();
  }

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

  std::string header() const {
    std::string bytes = std::string(gguf_magic) + encoded(std::uint32_t{3}) + encoded(std::uint64_t{tensors_.size()}) +
                        encoded(std::uint64_t{metadata_.size()});
    for (const auto& [key, value] : metadata_) bytes.append(encoded(key)).append(value);
    for (Index offset = 0; const Declared& tensor : tensors_) {
      bytes.append(encoded(tensor.name)).append(encoded(static_cast<std::uint32_t>(tensor.shape.rank())));
      for (int axis = tensor.shape.rank(); axis-- > 0;) bytes += encoded(tensor.shape[axis]);
      bytes.append(encoded(tensor.type)).append(encoded(offset));
      offset += round_up(tensor.size, gguf_alignment);
    }
    return bytes;
  }

  std::map<std::string, std::string> metadata_;
  std::vector<Declared> tensors_;
};

/// What a GGUF file says of itself, checked against its size. A list of over 16 values is told by its length.
class GgufHeader {
 public:
  struct Tensor {
    std::string name, type;
    std::vector<Index> shape;
    Index offset, elements, bytes;
  };

  explicit GgufHeader(const std::filesystem::path& path) : name_(path.string()), file_(path), rest_(file_.text()) {
    if (!rest_.starts_with(gguf_magic)) {
      refuse_containers(rest_, name_, "a GGUF file");
      fail(name_, " is not a GGUF file");
    }
    take(gguf_magic.size());
    const auto version = number<std::uint32_t>();
    require(version == 2 || version == 3, name_, " is GGUF version ", version,
            ", but quern reads little-endian 2 and 3");
    const auto tensor_count = number<std::uint64_t>(), key_count = number<std::uint64_t>();
    require(tensor_count <= most_entries && key_count <= most_entries, name_, " claims ", tensor_count, " tensors and ",
            key_count, " keys; the limit is ", +most_entries, " of each");
    for (std::uint64_t index = 0; index < key_count; ++index) {
      const std::string key = text();
      metadata[key] = value(number<std::uint32_t>(), 0);
    }
    for (std::uint64_t index = 0; index < tensor_count; ++index) read_tensor();
    const Json alignment = metadata.value("general.alignment", Json(+gguf_alignment));
    require(alignment.is_number_integer() && alignment > 0 && alignment <= 1 << 20, name_,
            " has an impossible alignment");
    const Index data = file_.size() - round_up(file_.size() - std::ssize(rest_), alignment.get<Index>());
    for (const Tensor& tensor : tensors) {
      require(tensor.offset >= 0 && tensor.offset <= data - tensor.bytes, name_, " is truncated: tensor ", tensor.name,
              " ends after the ", std::max<Index>(data, 0), " bytes of data");
    }
  }

  Json metadata = Json::object();
  std::vector<Tensor> tensors;

 private:
  static constexpr std::uint64_t most_entries = 1'000'000;

  std::string_view take(std::uint64_t size) {
    const Index at = file_.size() - std::ssize(rest_);
    require(size <= rest_.size(), name_, " is truncated or damaged at byte ", at, " of its header");
    require(at + static_cast<Index>(size) <= max_json_bytes, name_, " has a header of over ", max_json_bytes >> 20,
            " MiB");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <std::integral T>
  T number() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }

  std::string text() { return std::string(take(number<std::uint64_t>())); }

  Json value(std::uint32_t type, int depth) {
    require(type <= static_cast<std::uint32_t>(GgufValue::f64), name_, " has metadata of an unknown type");
    require(depth < 4, name_, " has lists nested more than 3 deep");
    switch (static_cast<GgufValue>(type)) {
      case GgufValue::u8: return number<std::uint8_t>();
      case GgufValue::i8: return number<std::int8_t>();
      case GgufValue::u16: return number<std::uint16_t>();
      case GgufValue::i16: return number<std::int16_t>();
      case GgufValue::u32: return number<std::uint32_t>();
      case GgufValue::i32: return number<std::int32_t>();
      case GgufValue::u64: return number<std::uint64_t>();
      case GgufValue::i64: return number<std::int64_t>();
      case GgufValue::f32: return std::bit_cast<float>(number<std::uint32_t>());
      case GgufValue::f64: return std::bit_cast<double>(number<std::uint64_t>());
      case GgufValue::boolean: return number<std::uint8_t>() != 0;
      case GgufValue::string: return text();
      case GgufValue::array: break;
    }
    const auto element = number<std::uint32_t>();
    const auto count = number<std::uint64_t>();
    Json list = Json::array();
    for (std::uint64_t index = 0; index < count; ++index) {
      Json item = value(element, depth + 1);
      if (count <= 16) list.push_back(std::move(item));
    }
    return count <= 16 ? list : Json(message("(", count, " values)"));
  }

  void read_tensor() {
    const std::string name = text();
    const auto rank = number<std::uint32_t>();
    require(rank <= 4, name_, ": tensor ", name, " has ", rank, " axes");
    std::vector<Index> shape(rank);
    Index elements = 1;
    for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) {
      *extent = number<Index>();
      require(*extent >= 0 && !__builtin_mul_overflow(elements, *extent, &elements) && elements < Index{1} << 44, name_,
              ": tensor ", name, " is too large");
    }
    const GgufTypeInfo type = gguf_type_info(number<std::uint32_t>());
    tensors.push_back({name, type.name.empty() ? message("type ", type.number) : std::string(type.name), shape,
                       number<Index>(), elements, elements / type.block * type.block_bytes});
  }

  std::string name_;
  MappedFile file_;
  std::string_view rest_;
};

}  // namespace detail
}  // namespace quern
