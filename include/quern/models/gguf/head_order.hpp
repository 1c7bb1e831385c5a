// The order in which GGUF has the heads of a gated delta layer; see GgufHeadOrder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "quern/models/architecture.hpp"

namespace quern::detail {

/// For each row or column in the file, the Parameter's.
inline std::vector<std::int32_t> places_in_parameter(const GgufHeadOrder& order) {
  std::vector<std::int32_t> places(order.first + order.key_heads * order.sharing * order.size);
  for (Index at = 0; at < std::ssize(places); ++at) {
    const Index stored = (at - order.first) / order.size;
    const Index head = stored % order.key_heads * order.sharing + stored / order.key_heads;
    places[at] = static_cast<std::int32_t>(at < order.first ? at : at + (head - stored) * order.size);
  }
  return places;
}

/// Puts `rows` rows, or their columns, in GGUF's order or, if `back`, in the Parameter's.
inline std::vector<std::byte> reorder_heads(std::span<const std::byte> bytes, Index rows, const GgufHeadOrder& order,
                                            bool back = false) {
  const std::vector<std::int32_t> places = places_in_parameter(order);
  const Index list_bytes = std::ssize(bytes) / (order.in_columns ? rows : 1), unit = list_bytes / std::ssize(places);
  std::vector<std::byte> reordered(bytes.size());
  for (Index list = 0; list < std::ssize(bytes); list += list_bytes) {
    for (Index at = 0; at < std::ssize(places); ++at)
      std::memcpy(&reordered[list + (back ? places[at] : at) * unit], &bytes[list + (back ? at : places[at]) * unit],
                  unit);
  }
  return reordered;
}

}  // namespace quern::detail
