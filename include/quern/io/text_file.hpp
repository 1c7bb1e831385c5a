// Reading text as people save it: with a byte order mark, as UTF-16, with Windows line ends.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "quern/io/containers.hpp"
#include "quern/io/encoding.hpp"
#include "quern/io/file.hpp"

namespace quern {

/// How a text file is read.
struct TextOptions {
  /// Hand over the bytes as they are: nothing is dropped, decoded or checked to be UTF-8.
  bool keep_bytes = false;
  /// Whether invalid UTF-8 is an error. A caller that judges each line itself turns it off.
  bool check_utf8 = true;
  /// What errors call the file, if not by its path.
  std::string name{};
  /// The compressions that are undone first.
  Containers containers{};
};

/// Streams a file, or standard input for "-", as UTF-8. It drops a byte order mark, decodes UTF-16 that has one and
/// turns CRLF into LF. Anything that is not text is refused with its cause and line.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& path, TextOptions options = {});

  /// The path, or "standard input".
  const std::string& name() const { return options_.name.empty() ? file_.path().native() : options_.name; }
  /// The file's size in bytes; 0 for a pipe.
  Index size() const { return file_.size(); }
  /// How many of the file's bytes have been read.
  Index position() const { return position_; }

  /// Whether the text can also be read straight from the file, at any offset.
  bool is_plain_file() const {
    return size() > 0 && !decompressor_ && encoding_ == Encoding::utf8 && file_.path() != "standard input";
  }

  /// Appends the next piece, of some tens of kilobytes. Returns false, having appended nothing, at the end.
  bool read(std::string& text);

  /// Turns the check for UTF-8 on late, for a caller that had to see the start first. `text` is all it has read.
  void check_utf8(std::string& text);

 private:
  using Encoding = detail::TextEncoding;
  static constexpr std::size_t piece_size = std::size_t{1} << 16;

  void refill();
  std::size_t read_bytes(std::span<char> buffer);
  std::size_t decompress(std::span<char> buffer);
  void read_marks();

  /// Appends as much as is valid, and returns how many raw bytes that was.
  std::size_t decode(std::string& text) const;

  [[noreturn]] void fail_on_encoding(Index line, char byte) const;
  static void drop_returns(std::string& text, std::size_t start);

  detail::InputFile file_;
  TextOptions options_;
  Encoding encoding_ = Encoding::utf8;
  std::unique_ptr<detail::Decompressor> decompressor_;
  std::string compressed_;  // read, and from compressed_done_ on not yet decompressed
  std::size_t compressed_done_ = 0;
  std::string raw_;  // read, and not yet decoded
  Index position_ = 0, lines_ = 0;
  bool ended_ = false;
  bool held_return_ = false;  // the last piece ended in CR, and LF may follow
};

/// The whole text of a file, as TextReader gives it.
std::string read_text(const std::filesystem::path& path, const TextOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/io/text_file-inl.hpp"
#endif
