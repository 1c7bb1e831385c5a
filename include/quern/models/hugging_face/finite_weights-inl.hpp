// The definitions for finite_weights.hpp.
#pragma once

#include <cstdint>
#include <cstring>

#include "quern/core/compiled.hpp"
#include "quern/models/hugging_face/finite_weights.hpp"

namespace quern::detail {

/// The exponent bits of each float in a 64-bit word.
constexpr std::uint64_t exponent_mask(DType dtype) {
  if (dtype == DType::bf16) return 0x7F807F807F807F80;
  if (dtype == DType::f16) return 0x7C007C007C007C00;
  return dtype == DType::f32 ? 0x7F8000007F800000 : 0x7FF0000000000000;
}

QUERN_INLINE bool are_finite(std::span<const std::byte> floats, DType dtype) {
  const std::uint64_t exponents = exponent_mask(dtype);
  const std::uint64_t ones = exponents & ~(exponents << 1), signs = (exponents << 1) & ~exponents;
  const std::size_t whole = floats.size() / 8 * 8;
  std::uint64_t last = 0;
  if (whole < floats.size()) std::memcpy(&last, floats.data() + whole, floats.size() - whole);
  std::uint64_t carries = (last & exponents) + ones;
  for (std::size_t at = 0; at < whole; at += 8)
    carries |= (load_unaligned<std::uint64_t>(floats.data() + at) & exponents) + ones;
  return (carries & signs) == 0;
}

QUERN_INLINE void require_finite(const StoredTensor& tensor, const std::string& file, const std::string& name) {
  if (!is_float(tensor.dtype) || are_finite(tensor.bytes, tensor.dtype)) return;
  const Index width = bytes_of(tensor.dtype, 1), size = tensor.shape.size();
  Index count = 0, first = 0;
  for (Index at = 0; at < size; ++at) {
    if (!are_finite(tensor.bytes.subspan(at * width, width), tensor.dtype) && count++ == 0) first = at;
  }
  fail(file, ": tensor ", name, " is not finite: it is NaN or infinite in ", count, " of its ", size,
       " values, first at index ", first, "; the file is damaged, or comes from a run that diverged");
}

}  // namespace quern::detail
