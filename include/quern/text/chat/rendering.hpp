// What a chat template wrote, with the source of each byte, and the control tokens in the template's own text.
#pragma once

#include <algorithm>
#include <concepts>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "quern/text/chat/marked_text.hpp"
#include "quern/text/jinja/text.hpp"
#include "quern/text/tokenizer/pipeline.hpp"

namespace quern::detail {

struct Rendering {
  struct Run {
    std::size_t start, end;
    jinja::Source source;  ///< without the generation bit
    bool is_generated;
  };

  std::string text{};
  std::vector<Run> runs{};

  void append(std::string_view bytes, jinja::Source source = jinja::from_template, bool is_generated = false) {
    if (bytes.empty()) return;
    if (runs.empty() || runs.back().source != source || runs.back().is_generated != is_generated)
      runs.push_back({text.size(), 0, source, is_generated});
    runs.back().end = text.append(bytes).size();
  }

  void append(const Rendering& other, std::size_t start, std::size_t end = std::string::npos) {
    for (const Run& run : other.runs) {
      const std::size_t from = std::max(run.start, start), to = std::min(run.end, end);
      if (from < to) append(std::string_view(other.text).substr(from, to - from), run.source, run.is_generated);
    }
  }

  std::string_view from(std::size_t start) const { return std::string_view(text).substr(start); }

  /// The stretches of runs that meet the condition.
  template <std::predicate<const Run&> Condition>
  std::vector<ByteRange> ranges_where(const Condition& condition) const {
    std::vector<ByteRange> ranges;
    for (const Run& run : runs) {
      if (!condition(run)) continue;
      if (ranges.empty() || ranges.back().end < run.start) ranges.push_back({run.start, 0});
      ranges.back().end = run.end;
    }
    return ranges;
  }
};

inline std::size_t common_prefix(std::string_view a, std::string_view b) {
  return b.starts_with(a) ? a.size() : std::ranges::mismatch(a, b).in1 - a.begin();
}

/// Finds added tokens in what a template wrote, and never in what it copied from a message.
class ControlFinder {
 public:
  /// The tokenizer must outlive it.
  ControlFinder(const Tokenizer& tokenizer, bool only_special) {
    for (const AddedToken& token : tokenizer.pipeline().added_tokens) {
      if ((only_special && !token.special) || strip(token.content).empty()) continue;
      matcher_.add(token.content, {.id = token.id});
      tokens_[token.id] = &token;
    }
  }

  std::vector<PlacedToken> find(const Rendering& rendering, ByteRange within = {0, std::string::npos}) const {
    std::vector<PlacedToken> found;
    const auto is_own = [&](const Rendering::Run& run) {
      return run.source == jinja::from_template && run.end > within.start;
    };
    for (const ByteRange& range : rendering.ranges_where(is_own)) {
      const std::size_t start = std::max(range.start, within.start), end = std::min(range.end, within.end);
      if (start >= end) break;
      std::size_t at = start;
      matcher_.split(
          rendering.from(start).substr(0, end - start), true, [&](std::size_t, std::size_t stop) { at = start + stop; },
          [&](TokenId id) {
            found.push_back({at, tokens_.at(id)});
            at = found.back().end();
          });
    }
    return found;
  }

 private:
  AddedTokenMatcher matcher_;
  std::unordered_map<TokenId, const AddedToken*> tokens_;
};

}  // namespace quern::detail
