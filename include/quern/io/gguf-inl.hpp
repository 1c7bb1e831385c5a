// The definitions for gguf.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "quern/core/compiled.hpp"
#include "quern/io/gguf.hpp"
#include "quern/io/signature.hpp"

namespace quern::detail {

struct GgufTypeInfo {
  std::uint32_t number;
  std::string_view name;
  Index block, block_bytes;
  bool is_readable = false;
};

/// The types without a BlockLayout. quern reads the first three, and only names the rest.
// clang-format off
inline constexpr std::array<GgufTypeInfo, 22> other_gguf_types{{
    {0, "F32", 1, 4}, {1, "F16", 1, 2}, {30, "BF16", 1, 2}, {9, "Q8_1", 32, 36}, {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66}, {17, "IQ2_XS", 256, 74}, {18, "IQ3_XXS", 256, 98}, {19, "IQ1_S", 256, 50},
    {21, "IQ3_S", 256, 110}, {22, "IQ2_S", 256, 82}, {24, "I8", 1, 1}, {25, "I16", 1, 2}, {26, "I32", 1, 4},
    {27, "I64", 1, 8}, {28, "F64", 1, 8}, {29, "IQ1_M", 256, 56}, {34, "TQ1_0", 256, 54}, {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17}, {40, "NVFP4", 64, 36}, {41, "Q1_0", 128, 18}}};
// clang-format on

/// One that is not known has no name and no size.
inline GgufTypeInfo gguf_type_info(std::uint32_t number) {
  for (const BlockLayout& layout : block_layouts) {
    if (static_cast<std::uint32_t>(layout.type) == number)
      return {number, layout.name, layout.size, layout.bytes, true};
  }
  const auto found = std::ranges::find(other_gguf_types, number, &GgufTypeInfo::number);
  if (found == other_gguf_types.end()) return {number, "", 1, 0};
  return {number, found->name, found->block, found->block_bytes, found < other_gguf_types.begin() + 3};
}

inline constexpr std::string_view gguf_magic = "GGUF";
inline constexpr Index gguf_alignment = 32;

QUERN_INLINE bool looks_like_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && InputFile::seekable(path).peek(0, 4) == gguf_magic;
}

QUERN_INLINE bool is_gguf(const std::filesystem::path& path) {
  return looks_like_gguf(path) || (path.extension() == ".gguf" && !is_folder(path));
}

QUERN_INLINE void GgufWriter::add(const std::string& name, GgufType type, const Shape& shape,
                                  std::function<std::vector<std::byte>()> bytes) {
  const GgufTypeInfo info = gguf_type_info(static_cast<std::uint32_t>(type));
  require(name.size() < 64 && shape.rank() >= 1 && shape.rank() <= 4, "GGUF cannot hold a tensor ", shape, " named ",
          name);
  require(shape[-1] % info.block == 0, "tensor ", name, " is ", shape, ", but ", info.name,
          " needs rows that are a multiple of ", info.block);
  require(std::none_of(tensors_.begin(), tensors_.end(), [&](auto& other) { return other.name == name; }),
          "two tensors are named ", name);
  tensors_.push_back({name, info.number, shape, shape.size() / info.block * info.block_bytes, std::move(bytes)});
}

QUERN_INLINE void GgufWriter::save(const std::filesystem::path& path) const {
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

QUERN_INLINE std::string GgufWriter::header() const {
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

QUERN_INLINE GgufFile::GgufFile(const std::filesystem::path& path)
    : name_(path.string()), file_(path), rest_(file_.text()) {
  if (!rest_.starts_with(gguf_magic)) {
    refuse_containers(rest_, name_, "a GGUF file");
    fail(name_, " is not a GGUF file");
  }
  take(gguf_magic.size());
  const auto version = number<std::uint32_t>();
  require(version == 2 || version == 3, name_, " is GGUF version ", version, ", but quern reads little-endian 2 and 3");
  const auto tensor_count = number<std::uint64_t>(), key_count = number<std::uint64_t>();
  require(tensor_count <= most_entries && key_count <= most_entries, name_, " claims ", tensor_count, " tensors and ",
          key_count, " keys; the limit is ", +most_entries, " of each");
  for (std::uint64_t index = 0; index < key_count; ++index) {
    const std::string key = text();
    require(!metadata.contains(key), name_, " has the key ", key.substr(0, 200), " twice");
    metadata[key] = value(number<std::uint32_t>(), 0);
  }
  for (std::uint64_t index = 0; index < tensor_count; ++index) read_tensor();
  const Json alignment = metadata.value("general.alignment", Json(+gguf_alignment));
  require(alignment.is_number_integer() && alignment > 0 && alignment <= 1 << 20, name_,
          " has an impossible alignment");
  data_start_ = round_up(file_.size() - std::ssize(rest_), alignment.get<Index>());
  const Index data = file_.size() - data_start_;
  for (const Tensor& tensor : tensors) {
    require(tensor.offset >= 0 && tensor.offset <= data - tensor.bytes, name_, " is truncated: tensor ", tensor.name,
            " ends after the ", std::max<Index>(data, 0), " bytes of data");
  }
  // Tensors that shared bytes would let a small file fill any memory.
  std::vector<const Tensor*> in_order;
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes > 0) in_order.push_back(&tensor);
  }
  std::ranges::sort(in_order, {}, &Tensor::offset);
  for (std::size_t i = 1; i < in_order.size(); ++i) {
    require(in_order[i - 1]->offset + in_order[i - 1]->bytes <= in_order[i]->offset, name_, ": the tensors ",
            in_order[i - 1]->name, " and ", in_order[i]->name, " overlap");
  }
}

QUERN_INLINE const GgufFile::Tensor* GgufFile::find(const std::string& tensor) const {
  const auto place = places_.find(tensor);
  return place == places_.end() ? nullptr : &tensors[place->second];
}

QUERN_INLINE std::span<const std::byte> GgufFile::bytes_of(const Tensor& tensor) const {
  return file_.bytes().subspan(data_start_ + tensor.offset, tensor.bytes);
}

QUERN_INLINE std::string_view GgufFile::take(std::uint64_t size) {
  const Index at = file_.size() - std::ssize(rest_);
  require(size <= rest_.size(), name_, " is truncated or damaged at byte ", at, " of its header");
  require(at + static_cast<Index>(size) <= max_json_bytes, name_, " has a header of over ", max_json_bytes >> 20,
          " MiB");
  return std::exchange(rest_, rest_.substr(size)).substr(0, size);
}

QUERN_INLINE Json GgufFile::value(std::uint32_t type, int depth) {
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
  require(count <= rest_.size(), name_, " is truncated or damaged: a list claims ", count, " values");
  require((values_ += count) <= most_values, name_, " has more than ", +most_values, " values in its lists");
  Json list = Json::array();
  for (std::uint64_t index = 0; index < count; ++index) list.push_back(value(element, depth + 1));
  return list;
}

QUERN_INLINE void GgufFile::read_tensor() {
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
  require(type.block == 1 || (rank > 0 && shape.back() % type.block == 0), name_, ": the rows of tensor ", name,
          " are not whole blocks of ", type.name);
  require(places_.emplace(name, tensors.size()).second, name_, " has two tensors named ", name);
  tensors.push_back({name, type.name.empty() ? message("type ", type.number) : std::string(type.name),
                     type.is_readable ? std::optional(static_cast<GgufType>(type.number)) : std::nullopt, shape,
                     number<Index>(), elements, elements / type.block * type.block_bytes});
}

}  // namespace quern::detail
