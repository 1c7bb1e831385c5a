// Writing a shard in any of the formats.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <limits>
#include <span>
#include <vector>

#include "quern/data/shards/shard_file.hpp"
#include "quern/data/sources/sequence_source.hpp"
#include "quern/io/atomic_file.hpp"

namespace quern {

/// What a ShardWriter writes.
struct ShardWriterOptions {
  ShardFormat format = ShardFormat::llmc;
  IdType dtype = IdType::uint16;
};

/// The narrowest usual type that the format has for a vocabulary.
constexpr IdType id_type_for(Index vocab, ShardFormat format) {
  if (vocab <= 65'536) return IdType::uint16;
  return format == ShardFormat::megatron ? IdType::int32 : IdType::uint32;
}

/// Streams ids to a shard, which appears under its name only on commit(). A Megatron pair is named as for reading.
class ShardWriter {
 public:
  /// The most ids in an llm.c shard or a Megatron document.
  static constexpr Index max_count = std::numeric_limits<std::int32_t>::max();

  explicit ShardWriter(const std::filesystem::path& path, const ShardWriterOptions& options = {});

  const std::filesystem::path& path() const { return file_.path(); }
  Index tokens() const { return tokens_; }

  /// Appends ids. If the type cannot hold one of them, none is written.
  void write(std::span<const TokenId> ids);

  /// Ends a document, which only Megatron's format records.
  void end_document();

  /// Ends the last document, if it is open, and gives the shard its name.
  void commit();

 private:
  static std::filesystem::path checked_path(const std::filesystem::path& path, const ShardWriterOptions& options);
  std::vector<std::byte> header() const;

  template <std::integral Stored>
  void write_as(std::span<const TokenId> ids) {
    constexpr Index bound = Index{1} << std::min(std::numeric_limits<Stored>::digits, 31);
    if (const Index at = detail::first_id_outside(ids, bound); at < std::ssize(ids)) {
      detail::fail(path().native(), ", position ", tokens_ + at, ": id ", ids[at], " cannot be stored as ",
                   options_.dtype);
    }
    std::array<Stored, 4096> stored;
    for (std::size_t first = 0; first < ids.size(); first += stored.size()) {
      const std::size_t count = std::min(stored.size(), ids.size() - first);
      std::copy_n(ids.begin() + first, count, stored.begin());
      file_.write(std::as_bytes(std::span(stored).first(count)));
    }
  }

  ShardWriterOptions options_;
  AtomicFile file_;
  Index tokens_ = 0, document_start_ = 0;
  std::vector<std::int32_t> lengths_;
};

/// Writes a whole shard, as one document.
void write_shard(const std::filesystem::path& path, std::span<const TokenId> ids,
                 const ShardWriterOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/shards/shard_writer-inl.hpp"
#endif
