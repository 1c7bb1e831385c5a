// Reading and writing one element of any type, and walking over shapes.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "quern/backend/host/memory_pool.hpp"

namespace quern::detail::reference {

/// An array of zeros, outside any pool.
inline Array host_array(DType dtype, const Shape& shape) {
  struct OwnedBuffer : HostBuffer {
    explicit OwnedBuffer(Index bytes) : HostBuffer(nullptr), words(bytes / 8 + 1) {
      data = reinterpret_cast<std::byte*>(words.data());
    }
    std::vector<double> words;
  };
  return {std::make_shared<OwnedBuffer>(bytes_of(dtype, shape.size())), dtype, shape};
}

inline std::uint64_t load_bits(const Array& array, Index at) {
  const auto* bytes = host_data<std::uint8_t>(array);
  if (array.dtype == DType::i4) return (bytes[at / 2] >> (at % 2 * 4)) & 0xFU;
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes + bytes_of(array.dtype, at), bytes_of(array.dtype, 1));
  return bits;
}

/// Keeps the low bits, which is how integers wrap.
inline void store_bits(const Array& array, Index at, std::uint64_t bits) {
  auto* bytes = host_data<std::uint8_t>(array);
  if (array.dtype == DType::i4) {
    const int shift = at % 2 == 0 ? 0 : 4;
    bytes[at / 2] = static_cast<std::uint8_t>((bytes[at / 2] & (0xF0U >> shift)) | (bits & 0xFU) << shift);
  } else {
    std::memcpy(bytes + bytes_of(array.dtype, at), &bits, bytes_of(array.dtype, 1));
  }
}

inline Index sign_extended(std::uint64_t bits, int width) {
  return static_cast<Index>(bits << (64 - width)) >> (64 - width);
}

inline Index load_integer(const Array& array, Index at) {
  const std::uint64_t bits = load_bits(array, at);
  return is_signed_integer(array.dtype) ? sign_extended(bits, bits_of(array.dtype)) : static_cast<Index>(bits);
}

/// A double holds every value of every type exactly.
inline double load(const Array& array, Index at) {
  switch (array.dtype) {
    case DType::f64: return host_data<double>(array)[at];
    case DType::f32: return host_data<float>(array)[at];
    case DType::bf16: return static_cast<float>(host_data<BFloat16>(array)[at]);
    case DType::f16: return static_cast<float>(host_data<Float16>(array)[at]);
    default: return static_cast<double>(load_integer(array, at));
  }
}

/// A value for an integer type must be whole, and wraps.
inline void store(const Array& array, Index at, double value) {
  switch (array.dtype) {
    case DType::f64: host_data<double>(array)[at] = value; break;
    case DType::f32: host_data<float>(array)[at] = static_cast<float>(value); break;
    case DType::bf16: host_data<BFloat16>(array)[at] = BFloat16(static_cast<float>(value)); break;
    case DType::f16: host_data<Float16>(array)[at] = Float16(static_cast<float>(value)); break;
    case DType::boolean: store_bits(array, at, value != 0 ? 1 : 0); break;
    default: store_bits(array, at, static_cast<std::uint64_t>(static_cast<Index>(value)));
  }
}

/// `count` elements from `first`, or zeros for an operand that was left out.
inline std::vector<double> load_run(const Array& array, Index first, Index count) {
  std::vector<double> values(count);
  for (Index i = 0; array && i < count; ++i) values[i] = load(array, first + i);
  return values;
}

inline std::vector<double> load_all(const Array& array) { return load_run(array, 0, array.size()); }

/// Does nothing for an output that was left out.
inline void store_all(const Array& array, const std::vector<double>& values) {
  for (Index i = 0; array && i < array.size(); ++i) store(array, i, values[i]);
}

inline double dot(const double* a, const double* b, Index count) {
  double sum = 0;
  for (Index i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

/// An element's index along each axis.
struct Coordinates {
  Coordinates(const Shape& shape, Index at) : rank(shape.rank()) {
    for (int axis = rank - 1; axis >= 0; --axis) {
      along[axis] = at % shape[axis];
      at /= shape[axis];
    }
  }

  /// The element's place in an array that broadcasts to it.
  Index in(const Array& array) const {
    Index at = 0;
    const int skipped = rank - array.shape.rank();
    for (int axis = 0; axis < array.shape.rank(); ++axis) {
      at = at * array.shape[axis] + (array.shape[axis] == 1 ? 0 : along[axis + skipped]);
    }
    return at;
  }

  Coordinates with(int axis, Index index) const {
    Coordinates moved = *this;
    moved.along[axis] = index;
    return moved;
  }

  std::array<Index, Shape::max_rank> along{};
  int rank;
};

template <std::invocable<Index, const Coordinates&> Visit>
void for_each_element(const Array& array, const Visit& visit) {
  const Index size = array.size();
  for (Index at = 0; at < size; ++at) visit(at, Coordinates(array.shape, at));
}

}  // namespace quern::detail::reference
