// One file of the Hugging Face cache while it is downloaded. It is named by its hash, and gets that name only if it has
// it.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "quern/io/atomic_file.hpp"
#include "quern/io/child_process.hpp"
#include "quern/io/scratch_file.hpp"

namespace quern::detail {

/// A hub gives the SHA-256 of a large file, and Git's SHA-1 of a small one.
inline bool has_hash(const std::filesystem::path& path, const std::string& hash) {
  InputFile file(path);
  const bool is_large = hash.size() == 64;
  if (!is_large) {
    ScratchFile object;
    object.write(message("blob ", file.size(), '\0'));
    for (Index at = 0; at < file.size(); at += 1 << 20) object.write(file.peek(at, 1 << 20));
    file = std::move(object).finish();
    ::lseek(file.descriptor(), 0, SEEK_SET);
  }
#ifdef __APPLE__
  ChildProcess program({"shasum", "-a", is_large ? "256" : "1"}, file.descriptor());
#else
  ChildProcess program({is_large ? "sha256sum" : "sha1sum"}, file.descriptor());
#endif
  std::string printed;
  while (program.read(printed)) {
  }
  if (const auto result = program.finish(); !result.has_succeeded)
    fail<SystemError>("cannot check ", path.string(), ": ", result.errors);
  return printed.starts_with(hash);
}

/// What has arrived stays under the name that Hugging Face's client uses, for either to go on from.
class PartialBlob {
 public:
  explicit PartialBlob(const std::filesystem::path& path) : path_(path), partial_(path.string() + ".incomplete") {
    create_folders(path.parent_path());
    descriptor_ = Descriptor(open_file(partial_, O_WRONLY | O_CREAT | O_APPEND));
    if (descriptor_.get() < 0) fail_on_file("write to", partial_);
    if (::flock(descriptor_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      fail("another pull is writing to ", partial_.string());
    size_ = ::lseek(descriptor_.get(), 0, SEEK_END);
  }

  Index size() const { return size_; }

  void append(std::string_view bytes) {
    write_all(descriptor_, bytes, "write to", partial_);
    size_ += std::ssize(bytes);
  }

  void clear() {
    if (::ftruncate(descriptor_.get(), 0) != 0) fail_on_file("write to", partial_);
    size_ = 0;
  }

  /// Returns false, and starts again, if the bytes are not those that the name promises.
  bool commit() {
    if (!has_hash(partial_, path_.filename())) {
      clear();
      return false;
    }
    if (::fsync(descriptor_.get()) != 0 || ::rename(partial_.c_str(), path_.c_str()) != 0)
      fail_on_file("write to", path_);
    return true;
  }

 private:
  std::filesystem::path path_, partial_;
  Descriptor descriptor_;
  Index size_ = 0;
};

}  // namespace quern::detail
