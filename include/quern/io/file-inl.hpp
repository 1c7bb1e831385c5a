// The definitions for file.hpp.
#pragma once

#include <fcntl.h>

#include <system_error>

#include "quern/core/compiled.hpp"
#include "quern/io/file.hpp"
#include "quern/io/pipe_wait.hpp"

namespace quern {
namespace detail {

QUERN_INLINE void fail_on_file(std::string_view action, const std::filesystem::path& path, int code) {
  const std::string text = message("cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
  for (const int bad_path : {ENOENT, ENOTDIR, EISDIR, EACCES, EPERM, EROFS, ELOOP, ENAMETOOLONG, EEXIST}) {
    if (code == bad_path) fail(text);
  }
  fail<SystemError>(text);
}

QUERN_INLINE Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

QUERN_INLINE Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

QUERN_INLINE void write_all(const Descriptor& descriptor, std::string_view bytes, std::string_view action,
                            const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor.get(), bytes.data(), std::min(bytes.size(), largest_transfer));
    if (count < 0 && errno != EINTR) fail_on_file(action, path);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

QUERN_INLINE int above_standard_streams(int number) {
  if (number < 0 || number > STDERR_FILENO) return number;
  const Descriptor misplaced(number);
  return ::fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

QUERN_INLINE int open_file(const std::filesystem::path& path, int flags) {
  return above_standard_streams(::open(path.c_str(), flags | O_CLOEXEC, 0666));
}

QUERN_INLINE FileStamp::FileStamp(const struct stat& status)
    : device(status.st_dev), inode(status.st_ino), size(status.st_size) {
#ifdef __APPLE__
  written = {status.st_mtimespec.tv_sec, status.st_mtimespec.tv_nsec};
#else
  written = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
#endif
}

QUERN_INLINE void FileStamp::require_same_size(const FileStamp& now, std::string_view name) const {
  require(now.size == size, name, " has changed since it was opened: it had ", size, " bytes and has ", now.size);
}

QUERN_INLINE void FileStamp::require_same_content(const FileStamp& now, std::string_view name) const {
  require_same_size(now, name);
  require(now.written == written, name, " has changed since it was opened: it has been rewritten or touched");
}

QUERN_INLINE InputFile InputFile::seekable(const std::filesystem::path& path) {
  InputFile file(path, open_file(path, O_RDONLY | O_NONBLOCK));
  require(file.regular_, path.string(), " is a pipe or a device; save its content to a file first");
  return file;
}

QUERN_INLINE InputFile InputFile::standard_input() {
  return {"standard input", ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)};
}

QUERN_INLINE InputFile InputFile::file_or_standard_input(const std::filesystem::path& path) {
  return path == "-" ? standard_input() : InputFile(path);
}

QUERN_INLINE FileStamp InputFile::stamp_now() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail_on_file("read", path_);
  return FileStamp(status);
}

QUERN_INLINE std::size_t InputFile::read(std::span<char> buffer) {
  const std::size_t got = transfer(buffer.size(), [&](std::size_t done, std::size_t count) {
    if (!regular_) InterruptiblePipes::await(descriptor());
    return ::read(descriptor(), buffer.data() + done, count);
  });
  if (got < buffer.size() && size_ > 0) {
    if (const FileStamp now = stamp_now(); now.size <= size_) stamp_.require_same_content(now, path_.native());
  }
  return got;
}

QUERN_INLINE void InputFile::read_at(Index offset, std::span<std::byte> buffer) const {
  const std::size_t got = transfer(buffer.size(), [&](std::size_t done, std::size_t count) {
    return ::pread(descriptor(), buffer.data() + done, count, offset + static_cast<Index>(done));
  });
  if (got < buffer.size()) fail(path_.string(), " has become shorter since it was opened: no byte ", offset + got);
}

QUERN_INLINE std::string InputFile::peek(Index offset, Index count) const {
  std::string bytes(std::max<Index>(0, std::min(count, size_ - offset)), '\0');
  read_at(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

QUERN_INLINE InputFile::InputFile(const std::filesystem::path& path, int number) : descriptor_(number) {
  struct stat status{};
  if (number < 0 || ::fstat(number, &status) != 0) fail_on_file("open", path);
  if (S_ISDIR(status.st_mode)) fail(path.string(), " is a folder, not a file");
  path_ = path;
  regular_ = S_ISREG(status.st_mode);
  size_ = regular_ ? status.st_size : 0;
  stamp_ = FileStamp(status);
}

QUERN_INLINE int InputFile::open_for_reading(const std::filesystem::path& path) {
#ifdef __linux__
  // Opening a FIFO blocks until it has a writer. On Linux, select can wait for that instead.
  if (std::error_code ignored; InterruptiblePipes::cover(0) && std::filesystem::is_fifo(path, ignored)) {
    Descriptor fifo(open_file(path, O_RDONLY | O_NONBLOCK));
    if (fifo.get() >= 0 && InterruptiblePipes::cover(fifo.get()) && ::fcntl(fifo.get(), F_SETFL, 0) == 0) {
      InterruptiblePipes::await(fifo.get());
      return fifo.release();
    }
  }
#endif
  return open_file(path, O_RDONLY);
}

QUERN_INLINE bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of(std::string_view("/\0", 2)) == name.npos;
}

QUERN_INLINE bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

}  // namespace detail

QUERN_INLINE void reserve_standard_streams() {
  for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // open takes the lowest free descriptor, which is this one.
    if (::fcntl(number, F_GETFD) < 0 && ::open("/dev/null", O_WRONLY) < 0) detail::fail_on_file("open", "/dev/null");
  }
}

QUERN_INLINE std::string read_file(const std::filesystem::path& path) {
  detail::InputFile file(path);
  std::string bytes;
  std::size_t filled = 0;
  while (filled == bytes.size()) {
    bytes.resize(std::max<std::size_t>(2 * filled, file.size() + 4096));
    filled += file.read(std::span(bytes).subspan(filled));
  }
  bytes.resize(filled);
  return bytes;
}

}  // namespace quern
