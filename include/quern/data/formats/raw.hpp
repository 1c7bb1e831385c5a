// Raw shards, which have no header, and the look-alikes that must not be read as one.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "quern/data/shards/shard_file.hpp"
#include "quern/io/encoding.hpp"
#include "quern/io/signature.hpp"

namespace quern::detail {

/// Whether bytes read as uint16 are really wider ids, whose upper halves make every second one 0 or tiny.
inline bool looks_like_wide_ids(std::string_view sample) {
  constexpr int tiny = 15;  // the upper half of any id below a million
  const Index pairs = std::ssize(sample) / 4;
  int largest_lower = 0, largest_upper = 0;
  Index nonzero_lower = 0;
  for (Index pair = 0; pair < pairs; ++pair) {
    const int lower = load_unaligned<std::uint16_t>(&sample[4 * pair]);
    largest_lower = std::max(largest_lower, lower);
    largest_upper = std::max<int>(largest_upper, load_unaligned<std::uint16_t>(&sample[4 * pair + 2]));
    nonzero_lower += lower != 0 ? 1 : 0;
  }
  // A file that is all but empty shows no pattern.
  if (pairs < 2 || nonzero_lower < std::min<Index>(ceil_div(pairs, 2), 8)) return false;
  return largest_upper == 0 || (largest_upper <= tiny && largest_lower > tiny);
}

/// The likely type of such ids. NumPy's own default is int64.
inline IdType likely_wide_type(std::string_view sample, Index file_size) {
  bool is_int64 = file_size % 8 == 0;
  for (std::size_t at = 0; at + 8 <= sample.size(); at += 8) {
    is_int64 = is_int64 && load_unaligned<std::uint32_t>(&sample[at + 4]) == 0;
  }
  return is_int64 ? IdType::int64 : IdType::uint32;
}

/// Whether the first bytes of a file are text. Ids soon hold a control character or break the rules of UTF-8.
inline bool looks_like_text(std::string_view head) {
  const bool enough = head.size() >= 256 || (head.size() >= 8 && head.back() == '\n');
  const auto control = [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t'; };
  return enough && well_formed_prefix(head) + 3 >= head.size() && std::none_of(head.begin(), head.end(), control);
}

inline bool looks_like_safetensors(std::string_view head) {
  return head.size() >= 10 && head.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6);
}

/// Describes a file in no other format. Without a type from the user, it must look like uint16 ids.
inline ShardFile describe_raw(const InputFile& file, std::string_view head, std::optional<IdType> dtype) {
  const std::string& name = file.path().native();
  refuse_containers(head, name, "a token shard");
  require(!looks_like_safetensors(head) && !head.starts_with(std::string_view("GGUF\3\0\0\0", 8)), name,
          " holds a model's weights, not token ids");
  require(file.path().extension() != ".npy", name, " is not a .npy file: it lacks the magic string");
  const bool has_rows = head.starts_with("{\"") || file.path().extension() == ".csv" ||
                        file.path().extension() == ".tsv" || file.path().extension() == ".jsonl";
  require(dtype || !has_rows || !looks_like_text(head), name,
          " holds rows of text, not token ids; tokenize documents with `prepare`, or train on conversations with "
          "`ConversationDataset`");
  require(dtype || !looks_like_text(head), name,
          " is text, not token ids; tokenize it with `prepare`, or give it with `tokenize_files`");

  ShardFile shard{file.path(), ShardFormat::raw, dtype.value_or(IdType::uint16)};
  const Index width = width_of(shard.dtype);
  require(file.size() % width == 0, name, " has ", file.size(), " bytes, which is not a whole number of ", shard.dtype,
          " ids of ", width, " bytes each; it is truncated, or of another type (`dtype`)");
  shard.tokens = file.size() / width;
  if (!dtype) {
    std::string sample(head.substr(0, head.size() / 4 * 4));
    if (file.size() > std::ssize(head)) {
      for (const Index offset : {file.size() / 2, file.size() - 1024}) sample += file.peek(offset / 8 * 8, 1024);
    }
    const IdType wide = likely_wide_type(sample, file.size());
    require(!looks_like_wide_ids(sample), name, " seems to hold ", wide,
            " ids: read as uint16, every second id is 0 or ", "tiny; say which with `dtype` ", wide,
            " or `dtype` uint16");
  }
  return shard;
}

}  // namespace quern::detail
