// The compressed files and tables that a reader can open. Those that need a library come from the optional headers in
// containers/, so that a program without them needs no library either.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/index.hpp"

namespace quern {
namespace detail {

class Decompressor {
 public:
  virtual ~Decompressor() = default;

  /// Takes what it can from the front of `input`, and returns how many bytes it wrote. Damage is an InputError.
  virtual std::size_t run(std::string_view& input, std::span<char> output) = 0;

  /// Whether the input may end here.
  virtual bool is_complete() const = 0;
};

/// Some writers of TSV quote nothing, so there a cell may merely start with a quote.
inline constexpr const char* doubtful_quotes =
    "a quoted cell spans lines that look like rows, and is taken as one cell";

/// The rows of a table, one after another. A fault of the file is thrown by next(), and one of a row by what reads it.
class RowSource {
 public:
  virtual ~RowSource() = default;

  virtual const std::vector<std::string>& columns() const = 0;

  /// Reads only this column from now on. Call it before next(), and then use text() instead of append_json().
  virtual void choose(std::size_t column) = 0;

  /// Goes to the next row; false at the end.
  virtual bool next() = 0;

  virtual std::string_view text() const = 0;

  /// The row as an object on one line.
  virtual void append_json(std::string& line) const = 0;

  /// Whether doubtful_quotes holds for the row.
  virtual bool is_doubtful() const { return false; }

  /// The row's place for messages, such as "line" and 3.
  virtual const char* unit() const = 0;
  virtual Index number() const = 0;

  /// About how many of the file's bytes have been read.
  virtual Index position() const = 0;
};

}  // namespace detail

/// `with_compression()` and `with_arrow()` fill it in. A file of a kind that is left null is refused by name.
struct Containers {
  using MakeDecompressor = std::unique_ptr<detail::Decompressor> (*)();
  using OpenTable = std::unique_ptr<detail::RowSource> (*)(const std::filesystem::path& path, const std::string& name);

  MakeDecompressor gzip = nullptr, zstd = nullptr;
  OpenTable parquet = nullptr, arrow = nullptr;
};

}  // namespace quern
