// Megatron-LM's pairs: the ids in a .bin, and in an .idx their type and how they form sequences and documents.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "quern/data/shards/shard_file.hpp"
#include "quern/io/atomic_file.hpp"

namespace quern::detail {

inline constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};
inline constexpr Index megatron_header_size = 34;

/// The index's code for each IdType; 0 where it has none.
inline constexpr std::array<std::uint8_t, 8> megatron_codes{1, 2, 8, 3, 0, 4, 0, 5};

inline std::filesystem::path with_extension(std::filesystem::path path, const char* extension) {
  return path.replace_extension(extension);
}

/// One of the index's arrays, read in order a block at a time, since it may hold billions of entries.
template <std::integral T>
class IndexColumn {
 public:
  IndexColumn(const InputFile& file, Index offset, Index count) : file_(file), offset_(offset), unread_(count) {}

  T next() {
    if (used_ == block_.size()) {
      block_.resize(std::min<Index>(unread_, 1 << 14));
      file_.read_at(offset_, std::as_writable_bytes(std::span(block_)));
      offset_ += std::ssize(block_) * Index{sizeof(T)};
      unread_ -= std::ssize(block_);
      used_ = 0;
    }
    return block_[used_++];
  }

 private:
  const InputFile& file_;
  Index offset_, unread_;
  std::vector<T> block_;
  std::size_t used_ = 0;
};

/// Checks that the sequences lie end to end and the documents in order. Returns the number of tokens.
inline Index check_megatron_arrays(const InputFile& index, Index sequences, Index starts, Index width) {
  const std::string& name = index.path().native();
  IndexColumn<std::int32_t> lengths(index, megatron_header_size, sequences);
  IndexColumn<std::int64_t> offsets(index, megatron_header_size + 4 * sequences, sequences);
  Index tokens = 0;
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    const Index length = lengths.next(), offset = offsets.next();
    require(length >= 0 && offset == tokens * width && tokens < Index{1} << 59, name, " is inconsistent: sequence ",
            sequence, " has length ", length, " and starts at byte ", offset, ", where ", tokens * width, " was due");
    tokens += length;
  }
  IndexColumn<std::int64_t> firsts(index, megatron_header_size + 12 * sequences, starts);
  for (Index document = 0, previous = 0; document < starts; ++document) {
    const Index first = firsts.next();
    require(first >= previous && first <= sequences, name, " is inconsistent: document ", document,
            " starts at sequence ", first, ", outside ", previous, " to ", sequences);
    previous = first;
  }
  return tokens;
}

/// Describes a .bin by the .idx beside it.
inline ShardFile describe_megatron(const InputFile& data) {
  const InputFile index = InputFile::seekable(with_extension(data.path(), ".idx"));
  const std::string& name = index.path().native();
  const std::string head = index.peek(0, megatron_header_size);
  require(head.starts_with(megatron_magic) || megatron_magic.starts_with(head), name,
          " is not a Megatron index; move it away to read ", data.path().native(), " alone");
  require(head.size() == megatron_header_size, name, " is truncated inside its header");
  const auto version = load_unaligned<std::uint64_t>(&head[9]);
  require(version == 1, name, " has version ", version, " of the Megatron index; only 1 is known");
  const int code = head[17] & 0xFF;
  const auto type = std::find(megatron_codes.begin(), megatron_codes.end(), code) - megatron_codes.begin();
  require(code != 0 && type < std::ssize(megatron_codes), name, " has the type code ", code, ", not an integer's");

  const auto sequences = load_unaligned<Index>(&head[18]), starts = load_unaligned<Index>(&head[26]);
  const bool plausible = std::min(sequences, starts) >= 0 && std::max(sequences, starts) <= index.size();
  const Index spare = plausible ? index.size() - megatron_header_size - 12 * sequences - 8 * starts : -1;
  // A multimodal index ends with a byte for each sequence.
  require(spare == 0 || (plausible && spare == sequences), name, spare < 0 ? " is truncated" : " is inconsistent",
          ": its ", index.size(), " bytes do not fit ", sequences, " sequences and ", starts, " document starts");

  ShardFile shard{data.path(), ShardFormat::megatron, static_cast<IdType>(type)};
  shard.tokens = check_megatron_arrays(index, sequences, starts, width_of(shard.dtype));
  shard.documents = std::max<Index>(starts - 1, 0);
  check_shard_size(shard, data.size());
  return shard;
}

/// Writes the index of documents that are one sequence each.
inline void write_megatron_index(AtomicFile& index, IdType dtype, std::span<const std::int32_t> lengths) {
  const auto put = [&](std::integral auto value) { index.write(std::as_bytes(std::span(&value, 1))); };
  index.write(megatron_magic);
  put(std::uint64_t{1});
  put(megatron_codes[static_cast<int>(dtype)]);
  put(std::uint64_t{lengths.size()});
  put(std::uint64_t{lengths.size() + 1});
  index.write(std::as_bytes(lengths));
  Index offset = 0;
  for (const Index length : lengths) put(std::exchange(offset, offset + length * width_of(dtype)));
  for (Index document = 0; document <= std::ssize(lengths); ++document) put(document);
}

}  // namespace quern::detail
