// Element types. A type is a run-time value, so that one binary opens any file.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <type_traits>

#include "quern/core/half.hpp"
#include "quern/core/index.hpp"

namespace quern {

/// i4 is packed two to a byte in row-major order, the even element in the low nibble. A boolean is a byte, 0 or 1.
/// Only the Reference backend computes in f64.
enum class DType : std::uint8_t { f32, bf16, f16, f64, i32, i16, i8, i4, u32, u16, u8, boolean };

namespace detail {

struct DTypeInfo {
  std::string_view name;
  int bits;
};

inline constexpr std::array<DTypeInfo, 12> dtype_table{{{"f32", 32},
                                                        {"bf16", 16},
                                                        {"f16", 16},
                                                        {"f64", 64},
                                                        {"i32", 32},
                                                        {"i16", 16},
                                                        {"i8", 8},
                                                        {"i4", 4},
                                                        {"u32", 32},
                                                        {"u16", 16},
                                                        {"u8", 8},
                                                        {"bool", 8}}};

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

}  // namespace detail

constexpr std::string_view name_of(DType dtype) { return detail::dtype_table[static_cast<int>(dtype)].name; }
constexpr int bits_of(DType dtype) { return detail::dtype_table[static_cast<int>(dtype)].bits; }

/// The bytes that `count` elements take.
constexpr Index bytes_of(DType dtype, Index count) {
  return dtype == DType::i4 ? detail::ceil_div(count, 2) : count * (bits_of(dtype) / 8);
}

constexpr bool is_float(DType dtype) { return dtype <= DType::f64; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::i32 && dtype <= DType::i4; }
constexpr bool is_unsigned_integer(DType dtype) { return dtype >= DType::u32 && dtype <= DType::u8; }
constexpr bool is_integer(DType dtype) { return is_signed_integer(dtype) || is_unsigned_integer(dtype); }

/// The type in which sums of this type are kept.
constexpr DType accumulator_of(DType dtype) {
  if (is_float(dtype)) return dtype == DType::f64 ? DType::f64 : DType::f32;
  return dtype == DType::u32 ? DType::u32 : DType::i32;
}

inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

/// A C++ type that holds one element of a tensor.
template <class T>
concept Element = detail::OneOf<std::remove_const_t<T>, float, BFloat16, Float16, double, std::int32_t, std::int16_t,
                                std::int8_t, std::uint32_t, std::uint16_t, std::uint8_t, bool>;

/// An integer in which other libraries hold ids. A tensor holds it as i32.
template <class T>
concept WideId = std::signed_integral<T> && sizeof(T) == 8;

/// A C++ type that a tensor's elements can be copied from and to.
template <class T>
concept HostElement = Element<T> || WideId<T>;

template <Element T>
inline constexpr DType dtype_of = [] {
  using Plain = std::remove_const_t<T>;
  if (std::same_as<Plain, float>) return DType::f32;
  if (std::same_as<Plain, BFloat16>) return DType::bf16;
  if (std::same_as<Plain, Float16>) return DType::f16;
  if (std::same_as<Plain, double>) return DType::f64;
  if (std::same_as<Plain, std::int32_t>) return DType::i32;
  if (std::same_as<Plain, std::int16_t>) return DType::i16;
  if (std::same_as<Plain, std::int8_t>) return DType::i8;
  if (std::same_as<Plain, std::uint32_t>) return DType::u32;
  if (std::same_as<Plain, std::uint16_t>) return DType::u16;
  if (std::same_as<Plain, std::uint8_t>) return DType::u8;
  return DType::boolean;
}();

}  // namespace quern
