// A file in the temporary folder that has no name, so that nothing is left of it however the process ends.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/io/file.hpp"

namespace quern::detail {

class ScratchFile {
 public:
  ScratchFile() {
    const char* folder = std::getenv("TMPDIR");
    path_ = std::string(folder != nullptr && *folder != '\0' ? folder : "/tmp") + "/quern-XXXXXX";
    descriptor_ = Descriptor(above_standard_streams(::mkostemp(path_.data(), O_CLOEXEC)));
    if (descriptor_.get() < 0) fail_on_file("create, in the folder that TMPDIR chooses,", path_);
    ::unlink(path_.c_str());
  }

  Index size() const { return size_; }

  void write(std::string_view bytes) {
    size_ += std::ssize(bytes);
    if (buffer_.append(bytes).size() >= 1 << 18) flush();
  }

  InputFile finish() && {
    flush();
    return InputFile::adopt(path_, descriptor_.release());
  }

 private:
  void flush() {
    write_all(descriptor_, buffer_, "write, in the folder that TMPDIR chooses,", path_);
    buffer_.clear();
  }

  std::string path_, buffer_;
  Descriptor descriptor_;
  Index size_ = 0;
};

}  // namespace quern::detail
