// The integer types in which files store token ids.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <limits>
#include <ostream>
#include <span>
#include <string_view>
#include <utility>

#include "quern/data/batch.hpp"
#include "quern/io/file.hpp"

namespace quern {

/// How a file stores one id. The names are NumPy's.
enum class IdType : std::uint8_t { uint8, int8, uint16, int16, uint32, int32, uint64, int64 };

namespace detail {

inline constexpr std::array<std::string_view, 8> id_type_names{"uint8",  "int8",  "uint16", "int16",
                                                               "uint32", "int32", "uint64", "int64"};

constexpr Index width_of(IdType type) { return Index{1} << (static_cast<int>(type) / 2); }

/// Calls `visitor` with a zero of the C++ type.
template <std::invocable<std::uint8_t> Visitor>
auto visit_id_type(IdType type, const Visitor& visitor) {
  if (type == IdType::uint16) return visitor(std::uint16_t{});
  if (type == IdType::uint32) return visitor(std::uint32_t{});
  if (type == IdType::int32) return visitor(std::int32_t{});
  if (type == IdType::int64) return visitor(std::int64_t{});
  if (type == IdType::uint64) return visitor(std::uint64_t{});
  if (type == IdType::int16) return visitor(std::int16_t{});
  if (type == IdType::int8) return visitor(std::int8_t{});
  return visitor(std::uint8_t{});
}

/// Converts stored ids, at any alignment. `name` and `first` say where they lie, for an id that TokenId cannot hold.
inline void load_ids(IdType type, const std::byte* stored, std::span<TokenId> ids, std::string_view name, Index first) {
  visit_id_type(type, [=]<std::integral Stored>(Stored) {
    const auto at = [=](std::size_t i) { return load_unaligned<Stored>(stored + i * sizeof(Stored)); };
    for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<TokenId>(+at(i));
    if constexpr (!std::in_range<TokenId>(std::numeric_limits<Stored>::max())) {
      Stored all_bits = 0;
      for (std::size_t i = 0; i < ids.size(); ++i) all_bits |= at(i);
      for (std::size_t i = 0; all_bits >> 31 != 0 && i < ids.size(); ++i) {
        require(std::in_range<TokenId>(at(i)), name, ", position ", first + static_cast<Index>(i), ": id ", at(i),
                " is beyond any vocabulary; are the ids really ", id_type_names[static_cast<int>(type)], " (`dtype`)?");
      }
    }
  });
}

}  // namespace detail

constexpr std::string_view name_of(IdType type) { return detail::id_type_names[static_cast<int>(type)]; }

inline std::ostream& operator<<(std::ostream& stream, IdType type) { return stream << name_of(type); }

/// The type with a name such as "uint16".
inline IdType id_type_named(std::string_view name) {
  for (std::size_t i = 0; i < detail::id_type_names.size(); ++i) {
    if (detail::id_type_names[i] == name) return static_cast<IdType>(i);
  }
  detail::fail("there is no id type called ", name, "; the usual ones are uint16 and uint32");
}

}  // namespace quern
