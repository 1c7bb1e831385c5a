// Recognising compressed files, archives and tables by their first bytes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "quern/core/error.hpp"

namespace quern::detail {

/// Those that a Containers may open.
enum class Container : std::uint8_t { none, gzip, zstd, parquet, arrow };

inline Container container_of(std::string_view head) {
  using std::string_view_literals::operator""sv;
  if (head.starts_with("\x1F\x8B\x08")) return Container::gzip;
  if (head.starts_with("\x28\xB5\x2F\xFD") || head.starts_with("\x50\x2A\x4D\x18")) return Container::zstd;
  if (head.starts_with("PAR1") &&
      (head.starts_with("PAR1\x15") || head.ends_with("PAR1") || head.find('\0') != std::string_view::npos))
    return Container::parquet;
  // A stream starts with a marker, the size of its schema, and a small offset.
  const bool is_stream = head.size() >= 12 && head.starts_with("\xFF\xFF\xFF\xFF") && head[4] % 8 == 0 &&
                         head[7] == 0 && head[8] != 0 && head.substr(9, 3) == "\0\0\0"sv;
  return is_stream || head.starts_with("ARROW1\0"sv) ? Container::arrow : Container::none;
}

/// For a file that is no container. One that is named as compressed may have been decompressed as it was downloaded.
inline void refuse_failed_download(std::string_view head, std::string_view name) {
  const bool is_named_table = name.ends_with(".parquet") || name.ends_with(".arrow") || name.ends_with(".feather");
  const bool is_named_compressed = name.ends_with(".gz") || name.ends_with(".zst") || name.ends_with(".zstd");
  if (head.starts_with("version https://git-lfs.")) return;  // It gets a message of its own.
  require(!is_named_table && !(is_named_compressed && (head.size() < 4 || head.starts_with('<'))), name,
          head.empty() ? " is empty" : " does not start as its name says",
          ", so its download or writing may have failed");
}

/// Refuses a compressed file, an archive or a table, saying what to do. `wanted` is what it was expected to hold.
inline void refuse_containers(std::string_view head, std::string_view name, std::string_view wanted) {
  const Container container = container_of(head);
  if (container == Container::gzip || container == Container::zstd) {
    const char* tool = container == Container::gzip ? "gzip" : "zstd";
    fail(name, " is compressed with ", tool, ", not ", wanted, "; ",
         wanted == "a token shard" ? "if it holds text, tokenize it with `prepare`, and else " : "",
         "decompress it with ", tool, " -d");
  }
  require(container == Container::none, name,
          container == Container::parquet ? " is a Parquet file" : " is an Arrow file", ", not ", wanted,
          wanted == "a token shard" ? "; tokenize it with `prepare`. That needs" : "; to read its rows, use",
          " `with_arrow`, and the file itself rather than a pipe or a compressed copy");
  struct Signature {
    std::size_t offset;
    std::string_view bytes, kind, advice;
  };
  using std::string_view_literals::operator""sv;
  static constexpr std::array<Signature, 8> signatures{{
      {0, "\xFD\x37zXZ\0"sv, "compressed with xz", "decompress it with xz -d"},
      {4, "1AY&SY"sv, "compressed with bzip2", "decompress it with bzip2 -d"},
      {0, "\x04\x22\x4D\x18"sv, "compressed with lz4", "decompress it with lz4 -d"},
      {0, "PK\x03\x04"sv, "a zip archive (as .npz, .pt, .docx and .xlsx files are)", "unpack or export it first"},
      {0, "7z\xBC\xAF\x27\x1C"sv, "a 7z archive", "unpack it first"},
      {257, "ustar\0"sv, "a tar archive", "unpack it first"},
      {257, "ustar  \0"sv, "a tar archive", "unpack it first"},
      {0, "version https://git-lfs."sv, "a Git LFS pointer", "get the real file with git lfs pull"},
  }};
  for (const auto& [offset, bytes, kind, advice] : signatures) {
    if (head.size() >= offset && head.substr(offset).starts_with(bytes)) {
      fail(name, " is ", kind, ", not ", wanted, "; ", advice);
    }
  }
  if (head.starts_with("%PDF-")) fail(name, " is a PDF file, not ", wanted, "; extract its text first");
}

}  // namespace quern::detail
