// A template's strings. Each byte remembers its source through slices and joins, so that what a message says can be
// told from what the template wrote.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <string_view>

#include "quern/text/jinja/arena.hpp"

namespace quern::detail::jinja {

/// The caller numbers its inputs from 1. The top bit is set on what a {% generation %} block wrote.
using Source = std::uint32_t;
inline constexpr Source from_template = 0, generation_bit = Source{1} << 31;

/// The bytes from the end of the run before.
struct Run {
  std::uint32_t end;
  Source source;
};

struct TextBuffer {
  Growing<char> bytes{};
  Growing<Run> runs{};
  Source last = from_template;   // of the bytes after those runs
  const Arena* owner = nullptr;  // that may append to it
};

struct Text {
  static constexpr TextBuffer no_bytes{};

  const TextBuffer* buffer = &no_bytes;
  std::uint32_t offset = 0, size = 0;

  std::string_view view() const { return {buffer->bytes.data + offset, size}; }

  /// For a part of view().
  Text part(std::string_view bytes) const {
    return {buffer, static_cast<std::uint32_t>(bytes.data() - buffer->bytes.data),
            static_cast<std::uint32_t>(bytes.size())};
  }

  template <std::invocable<std::string_view, Source> Visit>
  void for_each_run(const Visit& visit) const {
    const TextBuffer held = *buffer;  // `visit` may append to it
    const std::span<Run> runs = held.runs.all();
    auto run = std::ranges::upper_bound(runs, offset, {}, &Run::end);
    for (std::uint32_t at = offset, end = offset + size; at < end;) {
      const Run next = run != runs.end() ? *run++ : Run{end, held.last};
      const std::uint32_t stop = std::min(next.end, end);
      visit(std::string_view(held.bytes.data + at, stop - at), next.source);
      at = stop;
    }
  }
};

/// The bytes are not copied, so they must outlive the text.
inline Text borrowed_text(Arena& arena, std::string_view bytes, Source source = from_template) {
  const auto size = static_cast<std::uint32_t>(bytes.size());
  return {arena.make(TextBuffer{.bytes = {const_cast<char*>(bytes.data()), size, size}, .last = source}), 0, size};
}

class TextBuilder {
 public:
  explicit TextBuilder(Arena& arena) : TextBuilder(arena, {}) {}

  /// A text that ends its buffer is extended in place, which keeps `s = s + x` in a loop linear.
  TextBuilder(Arena& arena, const Text& start) : arena_(&arena) {
    if (start.buffer->owner == &arena && start.offset + start.size == start.buffer->bytes.size) {
      buffer_ = const_cast<TextBuffer*>(start.buffer);
      offset_ = start.offset;
    } else {
      buffer_ = arena.make(TextBuffer{.owner = &arena});
      add(start);
    }
  }

  Arena& arena() const { return *arena_; }
  Text text() const { return {buffer_, offset_, buffer_->bytes.size - offset_}; }

  TextBuilder& add(std::string_view bytes, Source source = from_template) {
    if (bytes.empty()) return *this;
    if (source != buffer_->last && buffer_->bytes.size > 0)
      buffer_->runs.push(*arena_, {buffer_->bytes.size, buffer_->last});
    buffer_->last = source;
    buffer_->bytes.append(*arena_, bytes);
    return *this;
  }

  TextBuilder& add(const Text& text) {
    text.for_each_run([this](std::string_view bytes, Source source) { add(bytes, source); });
    return *this;
  }

  void reserve(std::uint32_t bytes) {
    if (buffer_->bytes.size == 0) buffer_->bytes = {arena_->allocate<char>(bytes), 0, bytes};
  }

 private:
  Arena* arena_;
  TextBuffer* buffer_ = nullptr;
  std::uint32_t offset_ = 0;
};

inline Text copied_text(Arena& arena, std::string_view bytes, Source source = from_template) {
  char* copy = arena.allocate<char>(bytes.size());
  std::ranges::copy(bytes, copy);
  return borrowed_text(arena, {copy, bytes.size()}, source);
}

}  // namespace quern::detail::jinja
