// The definitions for text_file.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/io/signature.hpp"
#include "quern/io/text_file.hpp"

namespace quern {

QUERN_INLINE TextReader::TextReader(const std::filesystem::path& path, TextOptions options)
    : file_(detail::InputFile::file_or_standard_input(path)), options_(std::move(options)) {
  refill();
  const detail::Container container = detail::container_of(raw_);
  const Containers::MakeDecompressor make = container == detail::Container::gzip   ? options_.containers.gzip
                                            : container == detail::Container::zstd ? options_.containers.zstd
                                                                                   : nullptr;
  if (make != nullptr) {
    decompressor_ = make();
    compressed_ = std::exchange(raw_, {});
    ended_ = false;
    refill();
  }
  if (container == detail::Container::none) detail::refuse_failed_download(raw_, name());
  detail::refuse_containers(raw_, name(), "text");
  if (!options_.keep_bytes) read_marks();
}

QUERN_INLINE bool TextReader::read(std::string& text) {
  if (raw_.size() < piece_size) refill();
  if (raw_.empty()) return false;
  const std::size_t start = text.size();
  if (options_.keep_bytes) {
    text += raw_;
    raw_.clear();
    return true;
  }
  if (std::exchange(held_return_, false)) text += '\r';
  raw_.erase(0, decode(text));
  lines_ += std::count(text.begin() + start, text.end(), '\n');
  // Up to three bytes may be a character that the next piece completes.
  if (raw_.size() > (ended_ ? 0 : 3)) fail_on_encoding(lines_ + 1, raw_[0]);
  held_return_ = !ended_ && text.size() > start && text.back() == '\r';
  if (held_return_) text.pop_back();
  drop_returns(text, start);
  if (held_return_) refill();
  if (held_return_ && raw_.empty()) text += '\r';
  return true;
}

QUERN_INLINE void TextReader::check_utf8(std::string& text) {
  if (options_.keep_bytes || std::exchange(options_.check_utf8, true) || encoding_ != Encoding::utf8) return;
  const std::size_t valid = detail::well_formed_prefix(text);
  if (text.size() - valid > (ended_ || held_return_ ? 0 : 3)) {
    fail_on_encoding(1 + std::count(text.begin(), text.begin() + valid, '\n'), text[valid]);
  }
  // What may be the start of a character is read again.
  lines_ -= std::count(text.begin() + valid, text.end(), '\n');
  raw_.insert(0, text, valid);
  text.resize(valid);
}

QUERN_INLINE void TextReader::refill() {
  if (ended_) return;
  const std::size_t kept = raw_.size();
  raw_.resize(kept + piece_size);
  const std::span<char> room = std::span(raw_).subspan(kept);
  const std::size_t count = decompressor_ ? decompress(room) : read_bytes(room);
  raw_.resize(kept + count);
  ended_ = count < piece_size;
}

QUERN_INLINE std::size_t TextReader::read_bytes(std::span<char> buffer) {
  const std::size_t count = file_.read(buffer);
  position_ += static_cast<Index>(count);
  return count;
}

QUERN_INLINE std::size_t TextReader::decompress(std::span<char> buffer) {
  std::size_t done = 0;
  while (done < buffer.size()) {
    if (compressed_done_ == compressed_.size()) {
      compressed_.resize(piece_size);
      compressed_.resize(read_bytes(compressed_));
      compressed_done_ = 0;
    }
    std::string_view input = std::string_view(compressed_).substr(compressed_done_);
    std::size_t count = 0;
    try {
      count = decompressor_->run(input, buffer.subspan(done));
    } catch (const InputError& error) {
      detail::fail(name(), " is damaged before byte ", position_, " (", error.what(), ")");
    }
    compressed_done_ = compressed_.size() - input.size();
    done += count;
    if (count > 0 || !compressed_.empty()) continue;
    detail::require(decompressor_->is_complete(), name(), " is cut short: it ends at byte ", position_,
                    ", inside its compressed data");
    break;
  }
  return done;
}

QUERN_INLINE void TextReader::read_marks() {
  encoding_ = detail::marked_encoding(raw_);
  if (encoding_ == Encoding::utf32) detail::fail(name(), ", line 1: the text is UTF-32; save it as UTF-8");
  raw_.erase(0, detail::leading_marks_size(raw_, encoding_));
  if (encoding_ != Encoding::utf8) return;
  // Unmarked UTF-16 is mostly valid UTF-8 too, and only its zero bytes give it away.
  if (const std::size_t zero = raw_.find('\0'); zero < 4096) {
    detail::fail(name(), ", line ", 1 + std::count(raw_.begin(), raw_.begin() + zero, '\n'),
                 ": a zero byte, so this is a binary file or UTF-16 without a byte order mark; save it as UTF-8, or "
                 "take it as it is with `keep_bytes`");
  }
}

QUERN_INLINE std::size_t TextReader::decode(std::string& text) const {
  if (encoding_ != Encoding::utf8) return detail::transcode_utf16(raw_, encoding_, name(), text);
  const std::size_t valid = options_.check_utf8 ? detail::well_formed_prefix(raw_) : raw_.size();
  text.append(raw_, 0, valid);
  return valid;
}

QUERN_INLINE void TextReader::fail_on_encoding(Index line, char byte) const {
  if (encoding_ != Encoding::utf8) detail::fail(name(), ", line ", line, ": invalid UTF-16 (half of a character)");
  detail::fail(name(), ", line ", line, ": invalid UTF-8 (byte 0x", std::hex, std::uppercase, byte & 0xFF,
               "); convert the file to UTF-8, for instance with iconv, or take it as it is with `keep_bytes`");
}

QUERN_INLINE void TextReader::drop_returns(std::string& text, std::size_t start) {
  std::size_t kept = text.find('\r', start);
  if (kept == std::string::npos) return;
  for (std::size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
}

QUERN_INLINE std::string read_text(const std::filesystem::path& path, const TextOptions& options) {
  TextReader reader(path, options);
  std::string text;
  text.reserve(reader.size());
  while (reader.read(text)) {
  }
  return text;
}

}  // namespace quern
