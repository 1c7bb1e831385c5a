// NumPy's .npy files: a magic string, a version, a Python dictionary that describes the array, then its elements.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/data/shards/shard_file.hpp"

namespace quern::detail {

/// NumPy's code for each IdType.
inline constexpr std::array<std::string_view, 8> npy_codes{"u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"};

/// Reads the dictionary, whose keys may come in any order.
class NpyHeader {
 public:
  NpyHeader(std::string_view text, std::string_view name) : rest_(text), name_(name) {
    expect(take("{"));
    while (!take("}")) {
      const std::string_view key = quoted();
      expect(take(":"));
      if (key == "descr") {
        require(!take("["), name_, " holds records, not integers");
        descr_ = quoted();
      } else if (key == "fortran_order") {
        fortran_order_ = take("True");
        expect(*fortran_order_ || take("False"));
      } else {
        expect(key == "shape" && take("("));
        for (shape_.emplace(); !take(")"); take(",")) shape_->push_back(extent());
      }
      take(",");
    }
    expect(descr_ && fortran_order_ && shape_);
  }

  IdType dtype() const {
    std::string_view code = *descr_;
    const bool big_endian = code.starts_with('>');
    if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
    const auto index = std::find(npy_codes.begin(), npy_codes.end(), code) - npy_codes.begin();
    require(index < std::ssize(npy_codes), name_, " holds elements of type '", *descr_, "', and ids must be integers");
    require(!big_endian, name_, " is big-endian; save it again after astype('<", code, "')");
    return static_cast<IdType>(index);
  }

  Index elements() const {
    const std::vector<Index>& shape = *shape_;
    require(shape.size() == 1 || shape.size() == 2, name_, " has ", shape.size(), " dimensions; ids need one or two");
    if (shape.size() == 1) return shape[0];
    require(!*fortran_order_ || std::min(shape[0], shape[1]) <= 1, name_,
            " is in Fortran order; save it again after numpy.ascontiguousarray");
    return checked_product(shape[0], shape[1], message("the array in ", name_).c_str());
  }

 private:
  void expect(bool condition) const {
    require(condition, name_, " has a damaged .npy header, near \"", rest_.substr(0, std::min(rest_.find('\n'), 20UL)),
            '"');
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  std::string_view quoted() {
    const bool single = take("'");
    expect(single || take("\""));
    const std::string_view text = rest_.substr(0, rest_.find(single ? '\'' : '"'));
    expect(text.size() < rest_.size());
    rest_.remove_prefix(text.size() + 1);
    return text;
  }

  Index extent() {
    Index value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    expect(error == std::errc() && value >= 0);
    rest_.remove_prefix(end - rest_.data());
    take("L");  // as Python 2 wrote long integers
    return value;
  }

  std::string_view rest_, name_;
  std::optional<std::string_view> descr_;
  std::optional<bool> fortran_order_;
  std::optional<std::vector<Index>> shape_;
};

/// Describes the file if `head`, its first bytes, has the magic string.
inline std::optional<ShardFile> describe_npy(const InputFile& file, std::string_view head) {
  if (!head.starts_with("\x93NUMPY")) return std::nullopt;
  const std::string& name = file.path().native();
  require(head.size() >= 12, name, " is truncated inside its .npy header");
  const int version = head[6] & 0xFF;
  require(version >= 1 && version <= 3, name, " has version ", version, " of the .npy format; 1 to 3 are known");
  const Index start = version == 1 ? 10 : 12;
  const Index length = version == 1 ? load_unaligned<std::uint16_t>(&head[8]) : load_unaligned<std::uint32_t>(&head[8]);
  require(start + length <= file.size(), name, " is truncated inside its .npy header");
  require(length <= 1 << 20, name, " has a damaged .npy header, of ", length, " bytes");
  const std::string text = file.peek(start, length);
  const NpyHeader header(text, name);
  ShardFile shard{file.path(), ShardFormat::npy, header.dtype(), start + length, header.elements()};
  check_shard_size(shard, file.size());
  return shard;
}

/// A version 1 header of 128 bytes, whatever the count.
inline std::string npy_header(IdType dtype, Index tokens) {
  std::string header =
      message(std::string_view("\x93NUMPY\1\0\x76\0", 10), "{'descr': '<", npy_codes[static_cast<int>(dtype)],
              "', 'fortran_order': False, 'shape': (", tokens, ",), }");
  header.resize(127, ' ');
  return header + '\n';
}

}  // namespace quern::detail
