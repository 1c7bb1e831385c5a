// Where the ids lie in a shard's file.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <ostream>
#include <string_view>

#include "quern/data/shards/id_type.hpp"

namespace quern {

/// `llmc` is the format of llm.c and modded-nanogpt. nanoGPT's is `raw`.
enum class ShardFormat : std::uint8_t { raw, llmc, npy, megatron };

/// A file of ids whose header has been checked. In every format, the ids are one array that runs to the file's end.
struct ShardFile {
  std::filesystem::path path{};  ///< of a Megatron pair, the .bin
  ShardFormat format = ShardFormat::raw;
  IdType dtype = IdType::uint16;
  Index offset = 0;  ///< the bytes before the first id
  Index tokens = 0;
  std::optional<Index> documents{};  ///< where the format records them

  /// The byte at which id number `position` starts.
  Index byte_of(Index position) const { return offset + position * detail::width_of(dtype); }
};

namespace detail {

inline constexpr std::array<std::string_view, 4> shard_format_names{"raw", "llmc", "npy", "megatron"};

/// Refuses a file that is not exactly as long as its header says.
inline void check_shard_size(const ShardFile& shard, Index bytes) {
  const Index room = bytes - shard.offset, width = width_of(shard.dtype);
  if (room >= 0 && room % width == 0 && room / width == shard.tokens) return;
  fail(shard.path.string(), room / width < shard.tokens ? " is truncated" : " is longer than it should be", ": its ",
       shard.format == ShardFormat::megatron ? "index" : "header", " promises ", shard.tokens, " ids of ", shard.dtype,
       ", but there are ", room, " bytes for them");
}

}  // namespace detail

constexpr std::string_view name_of(ShardFormat format) { return detail::shard_format_names[static_cast<int>(format)]; }

inline std::ostream& operator<<(std::ostream& stream, ShardFormat format) { return stream << name_of(format); }

/// The format with a name such as "llmc".
inline ShardFormat shard_format_named(std::string_view name) {
  for (std::size_t i = 0; i < detail::shard_format_names.size(); ++i) {
    if (detail::shard_format_names[i] == name) return static_cast<ShardFormat>(i);
  }
  detail::fail("there is no shard format called ", name, "; choose from raw, llmc, npy and megatron");
}

}  // namespace quern
