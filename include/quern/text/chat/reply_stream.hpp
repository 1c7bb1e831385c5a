// Splits a reply into reasoning, content and tool calls while it is being generated.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "quern/text/chat/reply_parser.hpp"

namespace quern::detail {

/// Holds back whatever may yet become a tag, and each call until it is whole. The result does not depend on where the
/// text is cut. A broken call is content, as it was written.
class ReplyStream {
 public:
  /// The arguments are ReplyParser's. Without tools, the tags of a call are ordinary text, and
  /// so they are after any content if `calls_come_first`.
  ReplyStream(std::string_view tools, const TagPair* open, bool may_be_bare_json, bool calls_come_first = false)
      : parser_(tools),
        has_tools_(!tools.empty()),
        may_be_bare_json_(may_be_bare_json && has_tools_),
        calls_come_first_(calls_come_first),
        state_(open != nullptr ? State::reasoning : State::start),
        tags_(open != nullptr ? *open : TagPair()) {}

  /// What is certain after this piece, and has not been returned before. Pieces are whole UTF-8 characters.
  ChatMessage push(std::string_view piece) {
    held_ += piece;
    added_ = {.role = ChatRole::assistant};
    while (!held_.empty() && advance()) {
    }
    return std::move(added_);
  }

  /// What was held back.
  ChatMessage finish() {
    is_over_ = true;
    return push({});
  }

 private:
  enum class State : std::uint8_t { start, reasoning, content, call, header, channel };

  static constexpr std::size_t nowhere = std::string::npos;

  /// False once it needs more text.
  bool advance() {
    switch (state_) {
      case State::start: return read_start();
      case State::reasoning: return read_reasoning();
      case State::content: return read_content();
      case State::call: return read_call();
      case State::header: return read_header();
      case State::channel: return read_channel();
    }
    return false;
  }

  bool enter(State state, std::size_t consumed) {
    held_.erase(0, consumed);
    state_ = state;
    searched_ = 0;
    return true;
  }

  bool read_start() {
    const std::string_view text = strip_left(held_);
    if (const TagPair* own = reasoning_opened_by(text)) {
      tags_ = *own;
      return enter(State::reasoning, held_.size() - text.size() + own->open.size());
    }
    if (channels::open(text)) return enter(State::header, 0);
    const auto could_become = [&](std::string_view tag) { return tag.starts_with(text); };
    const bool is_doubtful = std::ranges::any_of(reasoning_tags, could_become, &TagPair::open) ||
                             std::ranges::any_of(channels::openings, could_become);
    return (is_over_ || !is_doubtful) && enter(State::content, 0);
  }

  /// Where the end of the held text starts that could still become this tag.
  std::size_t start_of_partial(std::string_view tag) const {
    std::size_t at = is_over_ ? held_.size() : held_.size() - std::min(held_.size(), tag.size());
    while (!tag.starts_with(std::string_view(held_).substr(at))) ++at;
    return at;
  }

  /// Passes on the text before `end`, but not the whitespace that it ends with, which a tag may follow.
  void release(std::size_t end, std::string& to) {
    const std::string_view text = strip_right(std::string_view(held_).substr(0, end));
    to += text;
    held_.erase(0, text.size());
  }

  void drop_leading_whitespace() { held_.erase(0, held_.size() - strip_left(held_).size()); }

  bool read_reasoning() {
    if (!has_reasoning_) drop_leading_whitespace();
    const std::size_t end = held_.find(tags_.close);
    release(end != nowhere ? end : start_of_partial(tags_.close), added_.reasoning);
    has_reasoning_ = has_reasoning_ || !added_.reasoning.empty();
    follows_tag_ = true;
    return end != nowhere && enter(State::content, held_.find(tags_.close) + tags_.close.size());
  }

  bool may_start_with(std::string_view tag) const {
    const std::string_view text = strip_left(held_);
    return !has_content_ && (text.starts_with(tag) || tag.starts_with(text));
  }

  bool read_content() {
    if (follows_tag_ && !has_content_) drop_leading_whitespace();
    if (may_be_bare_json_ && !has_content_ && strip_left(held_).starts_with('{')) {
      if (!is_over_) return false;
      if (add_calls(held_)) return enter(State::content, held_.size());
    }
    std::size_t opening = nowhere, certain = held_.size();
    for (const TagPair& tags : std::span(call_tags).first(has_tools_ ? call_tags.size() : 0)) {
      if (calls_come_first_ && !may_start_with(tags.open)) continue;
      certain = std::min(certain, start_of_partial(tags.open));
      if (held_.find(tags.open) >= opening) continue;
      opening = held_.find(tags.open);
      tags_ = tags;
    }
    release(opening != nowhere ? opening : certain, added_.content);
    has_content_ = has_content_ || !added_.content.empty();
    if (opening != nowhere) {
      call_opening_ = held_.substr(0, held_.find(tags_.open) + tags_.open.size());
      return enter(State::call, call_opening_.size());
    }
    if (is_over_ && !has_calls_) added_.content += std::exchange(held_, {});
    return false;
  }

  bool add_calls(std::string_view body) {
    const bool is_whole = parser_.add_calls(body, added_);
    has_calls_ = has_calls_ || is_whole;
    follows_tag_ = true;
    return is_whole;
  }

  bool read_call() {
    const std::string_view mark = tags_.close.empty() ? tags_.open : tags_.close;
    // A string among the arguments may spell the closing tag, so each one is tried.
    for (std::size_t end = held_.find(mark, searched_); end != nowhere; end = held_.find(mark, searched_)) {
      if (add_calls(std::string_view(held_).substr(0, end))) return enter(State::content, end + tags_.close.size());
      searched_ = end + mark.size();
    }
    if (!is_over_) return false;
    if (add_calls(held_)) return enter(State::content, held_.size());
    const std::size_t end = std::min(held_.find(mark), held_.size());
    added_.content.append(call_opening_).append(held_, 0, end + tags_.close.size());
    has_content_ = true;
    return enter(State::content, end + tags_.close.size());
  }

  bool read_header() {
    const std::size_t end = held_.find(channels::body_tags.open);
    if (end == nowhere) return is_over_ && held_.find("<|") == nowhere && enter(State::content, 0);
    header_ = channels::Header(std::string_view(held_).substr(0, end));
    return enter(State::channel, end + channels::body_tags.open.size());
  }

  bool read_channel() {
    const std::string_view close = channels::body_tags.close;
    const std::size_t end = held_.find(close);
    if (!header_.function.empty() && end == nowhere && !is_over_) return false;
    const std::size_t size = end != nowhere ? end : start_of_partial(close);
    parser_.add_channel(header_, std::string_view(held_).substr(0, size), added_);
    held_.erase(0, size);
    return end != nowhere && enter(State::header, close.size());
  }

  ReplyParser parser_;
  bool has_tools_, may_be_bare_json_, calls_come_first_;
  State state_;
  TagPair tags_;  // of the reasoning or call that is open
  channels::Header header_{""};
  std::string held_;
  std::string call_opening_;  // the open call's tag, with the whitespace before it
  std::size_t searched_ = 0;
  ChatMessage added_;
  bool is_over_ = false, follows_tag_ = false, has_reasoning_ = false, has_content_ = false, has_calls_ = false;
};

}  // namespace quern::detail
