// One reading of a text: a position in a rule, above the rules that go on when it ends.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "quern/infer/grammar/rules.hpp"

namespace quern::detail::grammar {

enum class Phase : std::uint8_t {
  // of the document
  free_text,
  prefix,
  suffix,
  // of an array or object, and before_value of the document too
  opened,
  before_key,
  in_key,
  before_colon,
  before_value,
  after_value,
  // of a string
  between_characters,
  in_character,  // whose next bytes decide where the automaton goes
  in_counted,    // a character that has been taken, of which only bytes are left
  after_backslash,
  in_control_code,  // \u00XX
  in_any_code,      // the first two digits of \uXXXX
  in_code_tail
};

/// Fields that a phase does not use are zero, so that equal positions share a state and its mask.
struct Frame {
  std::uint32_t below = none;  ///< the number of the frame that goes on afterwards
  std::uint32_t rule = 0;
  std::uint32_t at = 0;       ///< a state of an automaton, or an offset in a literal text
  std::uint32_t count = 0;    ///< of characters or items, or the first property that may still come
  std::uint32_t pending = 0;  ///< the bits of an unfinished character, or the place of a property's value
  RuleKind kind = RuleKind::document;
  Phase phase = Phase::opened;
  std::uint8_t gap = 0;   ///< the whitespace so far
  std::uint8_t left = 0;  ///< the bytes or digits that a character lacks

  friend std::strong_ordering operator<=>(const Frame&, const Frame&) = default;
};

using Readings = std::vector<Frame>;

struct FrameHash {
  static_assert(std::has_unique_object_representations_v<Frame>);

  std::size_t operator()(std::span<const Frame> frames) const {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(frames.data()), frames.size_bytes()});
  }
  std::size_t operator()(const Frame& frame) const { return (*this)(std::span(&frame, 1)); }
};

}  // namespace quern::detail::grammar
