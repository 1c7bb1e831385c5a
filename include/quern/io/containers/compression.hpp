// gzip and zstd, through zlib and libzstd. Link quern::compression.
#pragma once

#include <zlib.h>
#include <zstd.h>

#include <memory>
#include <new>
#include <span>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/io/containers.hpp"

namespace quern {
namespace detail {

class GzipDecompressor final : public Decompressor {
 public:
  GzipDecompressor() {
    constexpr int with_gzip_header = 16;
    if (inflateInit2(&stream_, MAX_WBITS + with_gzip_header) != Z_OK) throw std::bad_alloc();
  }
  GzipDecompressor(const GzipDecompressor&) = delete;
  GzipDecompressor& operator=(const GzipDecompressor&) = delete;
  ~GzipDecompressor() override { inflateEnd(&stream_); }

  std::size_t run(std::string_view& input, std::span<char> output) override {
    if (is_complete_ && input.empty()) return 0;
    if (is_complete_) inflateReset(&stream_);  // Files that were joined with cat are one file.
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
    stream_.avail_in = static_cast<uInt>(input.size());
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = static_cast<uInt>(output.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    require(status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR,
            "gzip: ", stream_.msg != nullptr ? stream_.msg : zError(status));
    is_complete_ = status == Z_STREAM_END;
    input.remove_prefix(input.size() - stream_.avail_in);
    return output.size() - stream_.avail_out;
  }

  bool is_complete() const override { return is_complete_; }

 private:
  z_stream stream_{};
  bool is_complete_ = false;
};

class ZstdDecompressor final : public Decompressor {
 public:
  ZstdDecompressor() {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);  // as large corpora use with --long=31
  }

  std::size_t run(std::string_view& input, std::span<char> output) override {
    if (is_complete_ && input.empty()) return 0;
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer to{output.data(), output.size(), 0};
    const std::size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    require(ZSTD_isError(status) == 0, "zstd: ", ZSTD_getErrorName(status));
    is_complete_ = status == 0;
    input.remove_prefix(from.pos);
    return to.pos;
  }

  bool is_complete() const override { return is_complete_; }

 private:
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
  bool is_complete_ = false;
};

}  // namespace detail

/// Adds gzip and zstd.
inline Containers with_compression(Containers containers = {}) {
  using Made = std::unique_ptr<detail::Decompressor>;
  containers.gzip = []() -> Made { return std::make_unique<detail::GzipDecompressor>(); };
  containers.zstd = []() -> Made { return std::make_unique<detail::ZstdDecompressor>(); };
  return containers;
}

}  // namespace quern
