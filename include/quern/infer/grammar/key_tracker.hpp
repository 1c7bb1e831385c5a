// Remembers the keys of the open objects. A grammar cannot, so where a model makes up keys, this rules out repeats.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "quern/infer/grammar/dfa.hpp"

namespace quern::detail::grammar {

class KeyTracker {
 public:
  /// A position that the tracker can go back to.
  struct Mark {
    std::uint32_t top = none;  ///< the last entry of the innermost open array or object
    std::size_t entries = 0, size = 0, key_start = 0;
    bool is_in_string = false, is_escaped = false, is_at_key = false;
  };

  Mark mark() const { return now_; }

  void go_back(const Mark& earlier) {
    now_ = earlier;
    entries_.resize(now_.entries);
    text_.resize(now_.size);
  }

  /// Takes the next byte of valid JSON. False if it closes a key that its object has already.
  bool read(char byte) {
    if (!now_.is_in_string) {
      read_punctuation(byte);
    } else if (now_.is_escaped || byte != '"') {
      now_.is_escaped = !now_.is_escaped && byte == '\\';
      if (now_.is_at_key) now_.size = (text_ += byte).size();
    } else {
      now_.is_in_string = false;
      if (!now_.is_at_key) return true;
      if (has_key(true)) return false;
      push('"');
      now_.is_at_key = false;
    }
    return true;
  }

  /// Whether the text is inside a key that starts like an earlier one.
  bool may_be_repeating() const { return now_.is_in_string && now_.is_at_key && has_key(false); }

 private:
  /// An opening bracket, or a key.
  struct Entry {
    char kind;
    std::uint32_t previous, bracket;
    std::size_t start, size;
  };

  void push(char kind) {
    const auto number = static_cast<std::uint32_t>(entries_.size());
    const std::uint32_t bracket = kind == '"' ? entries_[now_.top].bracket : number;
    entries_.push_back({kind, now_.top, bracket, now_.key_start, text_.size() - now_.key_start});
    now_.top = number;
    now_.entries = entries_.size();
  }

  void read_punctuation(char byte) {
    if (byte == '"') {
      now_.is_in_string = true;
      now_.key_start = text_.size();
    } else if (byte == '{' || byte == '[') {
      push(byte);
      now_.is_at_key = byte == '{';
    } else if (now_.top != none && byte == ',') {
      now_.is_at_key = entries_[now_.top].kind != '[';
    } else if (now_.top != none && (byte == '}' || byte == ']')) {
      now_.top = entries_[entries_[now_.top].bracket].previous;
      now_.is_at_key = false;
    }
  }

  bool has_key(bool is_whole) const {
    const std::string_view text = text_, key = text.substr(now_.key_start);
    for (const Entry* entry = &entries_[now_.top]; entry->kind == '"'; entry = &entries_[entry->previous]) {
      const std::string_view earlier = text.substr(entry->start, entry->size);
      if (is_whole ? earlier == key : earlier.starts_with(key)) return true;
    }
    return false;
  }

  Mark now_;
  std::vector<Entry> entries_;  // only appended to, so that a mark is a few numbers
  std::string text_;            // of all keys
};

}  // namespace quern::detail::grammar
