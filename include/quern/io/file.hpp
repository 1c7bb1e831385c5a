// Reading files through descriptors, with errors that name the file and the cause.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <concepts>
#include <cstring>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "quern/core/index.hpp"

namespace quern {
namespace detail {

static_assert(std::endian::native == std::endian::little, "every format that quern reads is little-endian");

/// macOS refuses a single read or write of 2 GB or more.
inline constexpr std::size_t largest_transfer = std::size_t{1} << 30;

/// Throws for a failed system call: an InputError if the path is at fault, else a SystemError.
[[noreturn]] void fail_on_file(std::string_view action, const std::filesystem::path& path, int code = errno);

/// The integer stored at an address of any alignment.
template <std::integral T>
T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// `action` and `path` are for the error.
void write_all(const Descriptor& descriptor, std::string_view bytes, std::string_view action,
               const std::filesystem::path& path);

/// Moves a descriptor out of the place of a closed standard stream, where it would receive whatever is printed.
int above_standard_streams(int number);

/// As open(2), but the descriptor is closed on exec, and is never that of a standard stream.
int open_file(const std::filesystem::path& path, int flags);

/// A file's identity, size and time of last write, by which a change is noticed.
struct FileStamp {
  FileStamp() = default;
  explicit FileStamp(const struct stat& status);

  bool is_same_file(const FileStamp& other) const { return device == other.device && inode == other.inode; }

  void require_same_size(const FileStamp& now, std::string_view name) const;
  void require_same_content(const FileStamp& now, std::string_view name) const;

  dev_t device = 0;
  ino_t inode = 0;
  Index size = 0;
  std::pair<Index, Index> written{};  ///< seconds and nanoseconds
};

/// A file or pipe that is open for reading.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path) : InputFile(path, open_for_reading(path)) {}

  /// Opens a file that will be read at offsets. A pipe is refused, without waiting for its writer.
  static InputFile seekable(const std::filesystem::path& path);
  static InputFile standard_input();
  /// Takes over a descriptor.
  static InputFile adopt(const std::filesystem::path& path, int number) { return {path, number}; }

  /// Takes "-" for standard input.
  static InputFile file_or_standard_input(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  /// The size when it was opened; 0 for a pipe.
  Index size() const { return size_; }
  /// What the file was when it was opened.
  const FileStamp& stamp() const { return stamp_; }

  FileStamp stamp_now() const;

  /// Fills the buffer with the next bytes. Returns their number, which falls short only at the end. A file may grow
  /// while it is read, but one that has been cut short or rewritten is an error.
  std::size_t read(std::span<char> buffer);

  /// Fills the buffer from `offset`. Any number of threads may do so at once.
  void read_at(Index offset, std::span<std::byte> buffer) const;

  /// Up to `count` bytes from `offset`.
  std::string peek(Index offset, Index count) const;

 private:
  InputFile(const std::filesystem::path& path, int number);
  static int open_for_reading(const std::filesystem::path& path);

  template <std::invocable<std::size_t, std::size_t> Call>
  std::size_t transfer(std::size_t wanted, const Call& call) const {
    std::size_t done = 0;
    while (done < wanted) {
      const ssize_t count = call(done, std::min(wanted - done, largest_transfer));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail_on_file("read", path_);
      done += std::max<ssize_t>(count, 0);
    }
    return done;
  }

  Descriptor descriptor_;
  std::filesystem::path path_;
  FileStamp stamp_;
  Index size_ = 0;
  bool regular_ = false;
};

/// Whether anything is at the path. Unlike the standard function, it never throws.
inline bool path_exists(const std::filesystem::path& path) { return ::access(path.c_str(), F_OK) == 0; }

/// Whether a name that one file gives for another stays in their folder.
bool is_plain_name(std::string_view name);

bool is_folder(const std::filesystem::path& path);

}  // namespace detail

/// Puts /dev/null in the place of each standard stream that is closed, so that what is printed goes nowhere instead of
/// into the next file that any library opens. Reading a closed standard input still fails. Call it first in main.
void reserve_standard_streams();

/// Every byte of a file or pipe, unchanged.
std::string read_file(const std::filesystem::path& path);

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/io/file-inl.hpp"
#endif
