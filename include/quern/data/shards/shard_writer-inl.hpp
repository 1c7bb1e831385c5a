// The definitions for shard_writer.hpp.
#pragma once

#include "quern/core/compiled.hpp"
#include "quern/data/formats/llmc.hpp"
#include "quern/data/formats/megatron.hpp"
#include "quern/data/formats/npy.hpp"
#include "quern/data/shards/shard_writer.hpp"

namespace quern {

QUERN_INLINE ShardWriter::ShardWriter(const std::filesystem::path& path, const ShardWriterOptions& options)
    : options_(options), file_(checked_path(path, options)) {
  file_.write(header());
}

QUERN_INLINE void ShardWriter::write(std::span<const TokenId> ids) {
  const Index counted = options_.format == ShardFormat::llmc       ? tokens_
                        : options_.format == ShardFormat::megatron ? tokens_ - document_start_
                                                                   : 0;
  detail::require(counted + std::ssize(ids) <= max_count, path().native(), ": an llm.c shard or a Megatron document ",
                  "holds at most ", +max_count, " ids; start another");
  detail::visit_id_type(options_.dtype, [&]<std::integral Stored>(Stored) { write_as<Stored>(ids); });
  tokens_ += std::ssize(ids);
}

QUERN_INLINE void ShardWriter::end_document() {
  if (options_.format != ShardFormat::megatron) return;
  lengths_.push_back(static_cast<std::int32_t>(tokens_ - std::exchange(document_start_, tokens_)));
}

QUERN_INLINE void ShardWriter::commit() {
  file_.overwrite(0, header());
  if (options_.format == ShardFormat::megatron) {
    if (tokens_ > document_start_) end_document();
    // The index comes first: without it, the ids would pass for a raw shard.
    AtomicFile index(detail::with_extension(path(), ".idx"));
    detail::write_megatron_index(index, options_.dtype, lengths_);
    index.commit();
  }
  file_.commit();
}

QUERN_INLINE std::filesystem::path ShardWriter::checked_path(const std::filesystem::path& path,
                                                             const ShardWriterOptions& options) {
  const auto [format, dtype] = options;
  const bool storable = format == ShardFormat::megatron
                            ? detail::megatron_codes[static_cast<int>(dtype)] != 0
                            : format != ShardFormat::llmc || dtype == IdType::uint16 || dtype == IdType::uint32;
  detail::require(storable, "the ", format, " format cannot store ", dtype, " ids; use uint16 or ",
                  id_type_for(max_count, format));
  const bool paired = path.extension() == ".bin" || path.extension() == ".idx";
  if (format == ShardFormat::megatron)
    return paired ? detail::with_extension(path, ".bin").native() : path.native() + ".bin";
  detail::require(format != ShardFormat::raw || !paired || !detail::path_exists(detail::with_extension(path, ".idx")),
                  "a raw shard at ", path.native(), " would be read by the .idx beside it; remove that first");
  return path;
}

QUERN_INLINE std::vector<std::byte> ShardWriter::header() const {
  const auto copy = [](const auto& array) {
    const auto bytes = std::as_bytes(std::span(array));
    return std::vector(bytes.begin(), bytes.end());
  };
  if (options_.format == ShardFormat::llmc) return copy(detail::llmc_header(options_.dtype, tokens_));
  if (options_.format == ShardFormat::npy) return copy(detail::npy_header(options_.dtype, tokens_));
  return {};
}

QUERN_INLINE void write_shard(const std::filesystem::path& path, std::span<const TokenId> ids,
                              const ShardWriterOptions& options) {
  ShardWriter writer(path, options);
  writer.write(ids);
  writer.commit();
}

}  // namespace quern
