// The shards of llm.c and modded-nanogpt: 256 int32 (magic, version, count, zeros), then the ids.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "quern/data/shards/shard_file.hpp"

namespace quern::detail {

using LlmcHeader = std::array<std::int32_t, 256>;

struct LlmcKind {
  std::int32_t magic, version;
  IdType dtype;
};

inline constexpr std::array<LlmcKind, 2> llmc_kinds{{{20240520, 1, IdType::uint16}, {20240801, 7, IdType::uint32}}};

/// Describes the file if `head`, its first bytes, has one of the magic numbers.
inline std::optional<ShardFile> describe_llmc(const InputFile& file, std::string_view head) {
  if (head.size() < 4) return std::nullopt;
  const std::string& name = file.path().native();
  const auto field = [&](std::size_t index) { return load_unaligned<std::int32_t>(head.data() + 4 * index); };
  for (const auto& [magic, version, dtype] : llmc_kinds) {
    if (field(0) != magic) continue;
    require(head.size() >= sizeof(LlmcHeader), name, " is truncated: an llm.c header takes ", sizeof(LlmcHeader),
            " bytes, and the file has ", file.size());
    require(field(1) == version, name, " has version ", field(1), " of the llm.c header, but magic ", magic,
            " goes with version ", version);
    require(field(2) >= 0, name, " has an llm.c header with the impossible count ", field(2));
    ShardFile shard{file.path(), ShardFormat::llmc, dtype, sizeof(LlmcHeader), field(2)};
    check_shard_size(shard, file.size());
    return shard;
  }
  // llm.c's models, tokenizers and evaluation sets have headers of this kind too, each with a date for its magic.
  require(
      field(0) / 10000 != 2024 || head.substr(std::min<std::size_t>(head.size(), 256), 768) != std::string(768, '\0'),
      name, " has an llm.c header with the magic ", field(0), ", which is not that of a token shard");
  return std::nullopt;
}

inline LlmcHeader llmc_header(IdType dtype, Index tokens) {
  const LlmcKind& kind = llmc_kinds[dtype == IdType::uint16 ? 0 : 1];
  return {kind.magic, kind.version, static_cast<std::int32_t>(tokens)};
}

}  // namespace quern::detail
