// The printable characters with which a byte-level vocabulary spells its bytes, such as U+0120 for a space.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "quern/io/utf8.hpp"

namespace quern::detail {

/// Visible Latin-1 characters stand for themselves; the other bytes take the code points from 256 on, in order.
inline constexpr std::array<char32_t, 256> byte_alphabet = [] {
  std::array<char32_t, 256> alphabet{};
  for (char32_t byte = 0, spare = 256; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet[byte] = visible ? byte : spare++;
  }
  return alphabet;
}();

inline std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) utf8::append(spelling, byte_alphabet[static_cast<unsigned char>(byte)]);
  return spelling;
}

/// Nothing if the spelling has a character from outside the alphabet.
inline std::optional<std::string> spelled_bytes(std::string_view spelling) {
  static constexpr auto byte_of = [] {
    std::array<int, 512> inverse{};
    inverse.fill(-1);
    for (int byte = 0; byte < 256; ++byte) inverse[byte_alphabet[byte]] = byte;
    return inverse;
  }();
  std::string bytes;
  for (std::size_t at = 0; at < spelling.size();) {
    const auto [code, size] = utf8::character_at(spelling, at);
    if (code >= byte_of.size() || byte_of[code] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of[code]);
    at += size;
  }
  return bytes;
}

}  // namespace quern::detail
