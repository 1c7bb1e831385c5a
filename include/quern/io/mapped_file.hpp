// A file mapped into memory for reading.
#pragma once

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "quern/io/file.hpp"
#include "quern/io/mapping.hpp"

namespace quern {

/// A read-only view of a whole file, which holds no descriptor. Copies share the mapping, and the last one ends it.
/// The file may be deleted or replaced meanwhile, but if it is cut short or rewritten, only read() is safe.
class MappedFile {
 public:
  MappedFile() = default;
  explicit MappedFile(const std::filesystem::path& path) : MappedFile(detail::InputFile::seekable(path)) {}
  explicit MappedFile(const detail::InputFile& file, detail::Growth growth = detail::Growth::refused);

  /// The file's bytes in memory, which no later change to the file affects.
  static MappedFile copy_of(const detail::InputFile& file);
  /// Bytes that no file has.
  static MappedFile holding(std::string bytes);

  const std::byte* data() const { return data_.get(); }
  Index size() const { return data_ ? size_ : 0; }
  std::span<const std::byte> bytes() const { return {data(), static_cast<std::size_t>(size())}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data()), bytes().size()}; }

  /// Throws an InputError if the file has been cut short or written to since it was opened.
  void require_unchanged() const;

  /// Calls `reader`, which uses the bytes, between two such checks. If the file is cut short during the call itself,
  /// the process needs a MappingGuard to survive.
  template <std::invocable Reader>
  void read(const Reader& reader) const {
    if (!mapping_) return reader();
    detail::CheckedReads::read(mapping_, reader);
  }

 private:
  std::shared_ptr<const detail::Mapping> mapping_;
  std::shared_ptr<const std::byte> data_;
  Index size_ = 0;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/io/mapped_file-inl.hpp"
#endif
