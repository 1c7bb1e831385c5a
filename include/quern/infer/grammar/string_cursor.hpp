// Reads the inside of a string a byte at a time: UTF-8, escapes, the rule's automaton and its limits on length.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "quern/infer/grammar/frame.hpp"

namespace quern::detail::grammar {

/// Only a free string may use needless escapes. In any other a character has one spelling, so equal keys have equal
/// bytes, and a model cannot spell its way round a pattern.
class StringCursor {
 public:
  StringCursor(const StringRule& rule, Frame& frame) : rule_(rule), frame_(frame) {}

  bool can_close() const {
    return frame_.phase == Phase::between_characters && frame_.count >= rule_.least && state().accepts;
  }

  /// Moves the frame past a byte other than the closing quote. False if the byte is not allowed.
  bool read(unsigned char byte) {
    switch (frame_.phase) {
      case Phase::between_characters: return read_first(byte);
      case Phase::in_character: return utf8::is_continuation(byte) && read_continuation(byte);
      case Phase::in_counted: return utf8::is_continuation(byte) && skip(frame_.left - 1);
      case Phase::after_backslash: return read_escape(static_cast<char>(byte));
      case Phase::in_control_code: return read_control_digit(hex_digits.find(static_cast<char>(byte)));
      case Phase::in_any_code: return read_leading_digit(digit_of(byte));
      default: return read_tail(byte);
    }
  }

 private:
  // What remains of an escape once its first digits are known, up to a full stop: x is any digit, and L one that makes
  // a low surrogate.
  static constexpr std::string_view tails = "xxx.xx\\udLxx.";
  static constexpr std::uint32_t three_digits = 0, two_digits = 1, rest_of_pair = 4;

  static std::size_t digit_of(unsigned char byte) {
    return hex_digits.find(static_cast<char>(byte >= 'A' && byte <= 'F' ? byte | 0x20 : byte));
  }

  const Dfa::State& state() const { return rule_.dfa.states[frame_.at]; }

  bool enter(Phase phase, std::uint32_t pending = 0, int left = 0) {
    frame_.phase = phase;
    frame_.pending = pending;
    frame_.left = static_cast<std::uint8_t>(left);
    return true;
  }

  bool skip(int bytes) { return enter(bytes > 0 ? Phase::in_counted : Phase::between_characters, 0, bytes); }

  bool allows_any(char32_t first, char32_t last) const {
    for (auto edge = state().edge_from(first); edge != state().edges.end() && edge->first <= last; ++edge) {
      if (rule_.can_finish(edge->to, frame_.count + 1)) return true;
    }
    return false;
  }

  bool take(char32_t code) {
    frame_.at = state().after(code);
    if (frame_.at == none || !rule_.can_finish(frame_.at, frame_.count + 1)) return false;
    if (rule_.most != none || frame_.count < rule_.least) ++frame_.count;
    return skip(0);
  }

  bool read_first(unsigned char byte) {
    if (byte == '\\')
      return (allows_any(0, 0x1F) || allows_any('"', '"') || allows_any('\\', '\\')) && enter(Phase::after_backslash);
    if (byte < 0x80) return byte >= 0x20 && byte != '"' && take(byte);
    const int left = static_cast<int>(utf8::announced_size(byte)) - 1;
    return left > 0 && narrow((byte & (0x3FU >> left)) << 6 * left, left,
                              left == 1   ? 0x80
                              : left == 2 ? 0x800
                                          : 0x10000);
  }

  bool read_continuation(unsigned char byte) {
    const int left = frame_.left - 1;
    const char32_t bits = frame_.pending | (byte & 0x3FU) << 6 * left;
    // Only after the leading bytes E0 and F0, which have no bits, can a spelling still be overlong.
    return narrow(bits, left, frame_.pending != 0 ? 0 : left == 1 ? 0x800 : 0x10000);
  }

  /// The character has these high bits, `left` more bytes, and a code of at least `lowest`.
  bool narrow(char32_t bits, int left, char32_t lowest) {
    const char32_t last = bits + (1U << 6 * left) - 1;
    if (last < lowest || !allows_any(std::max(bits, lowest), last)) return false;
    // If the rest cannot matter, forgetting the bits saves thousands of states.
    const auto edge = state().edge_from(bits);
    if (bits >= lowest && edge->first <= bits && edge->last >= last) return take(bits) && skip(left);
    return enter(Phase::in_character, bits, left);
  }

  bool read_escape(char letter) {
    if (const std::size_t at = escape_letters.find(letter); at != std::string_view::npos)
      return take(escaped_codes[at]);
    if (letter == '/') return rule_.is_free && take('/');
    if (letter != 'u') return false;
    return rule_.is_free ? take(' ') && enter(Phase::in_any_code) : narrow_control_code(0, 4);
  }

  bool read_control_digit(std::size_t digit) {
    return digit < 16 && narrow_control_code(frame_.pending * 16 + static_cast<std::uint32_t>(digit), frame_.left - 1);
  }

  bool narrow_control_code(std::uint32_t digits, int left) {
    for (char32_t code = 0; code < 0x20; ++code) {
      const bool has_letter = escaped_codes.find(static_cast<char>(code)) != std::string_view::npos;
      if (code >> 4 * left == digits && !has_letter && allows_any(code, code))
        return left == 0 ? take(code) : enter(Phase::in_control_code, digits, left);
    }
    return false;
  }

  bool read_leading_digit(std::size_t digit) {
    if (digit >= 16) return false;
    if (frame_.pending == 0)
      return digit == 0xD ? enter(Phase::in_any_code, 0xD) : enter(Phase::in_code_tail, three_digits);
    return digit < 0xC && enter(Phase::in_code_tail, digit < 8 ? two_digits : rest_of_pair);
  }

  bool read_tail(unsigned char byte) {
    const unsigned char wanted = utf8::byte_at(tails, frame_.pending);
    const std::size_t digit = digit_of(byte);
    const bool fits = wanted == 'x'   ? digit < 16
                      : wanted == 'L' ? digit >= 0xC && digit < 16
                      : wanted == 'd' ? digit == 0xD
                                      : byte == wanted;
    return fits && (tails[frame_.pending + 1] == '.' ? skip(0) : enter(Phase::in_code_tail, frame_.pending + 1));
  }

  const StringRule& rule_;
  Frame& frame_;
};

}  // namespace quern::detail::grammar
