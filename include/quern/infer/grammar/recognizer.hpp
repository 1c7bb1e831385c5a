// A pushdown automaton over a grammar's rules. It follows every reading of a text at once, as anyOf needs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "quern/infer/grammar/string_cursor.hpp"

namespace quern::detail::grammar {

class Recognizer {
 public:
  explicit Recognizer(const Grammar& grammar) : grammar_(grammar) {}

  Frame start() const { return {.phase = grammar_.free_until.empty() ? phase_of_prefix(0) : Phase::free_text}; }

  /// Sorted, and empty if the symbol is not allowed. Each reading can be finished on its own, so it is safe to drop
  /// those over the limit, which a recursive anyOf could otherwise double at every level.
  const Readings& after(const Readings& readings, char32_t symbol) {
    next_.clear();
    for (std::size_t at = 0; at < readings.size() && next_.size() < max_readings; ++at) read(readings[at], symbol);
    std::ranges::sort(next_);
    next_.erase(std::unique(next_.begin(), next_.end()), next_.end());
    return next_;
  }

  /// The reading, or the one that it becomes if the number that it is in ends here.
  Frame settled(const Frame& frame) const {
    const bool can_end = frame.kind == RuleKind::scalar && grammar_.scalars[frame.rule].states[frame.at].accepts;
    return can_end ? stack_[frame.below] : frame;
  }

  /// The next symbol of the prefix or suffix; `none` elsewhere.
  char32_t literal_symbol(const Frame& frame) const {
    if (frame.phase == Phase::prefix && frame.at < grammar_.prefix.size()) return grammar_.prefix[frame.at];
    return frame.phase == Phase::suffix && frame.at < grammar_.suffix.size() ? grammar_.suffix[frame.at] : none;
  }

  bool is_complete(const Frame& frame) const {
    return settled(frame).phase == Phase::suffix && settled(frame).at == grammar_.suffix.size();
  }

  /// The same readings, with the frames below them taken from another recognizer.
  Readings adopt(Readings readings, const Recognizer& other) {
    // A frame's number is above that of the frame below it.
    std::vector<std::uint32_t> renumbered(other.stack_.size(), none);
    for (const Frame& frame : readings) {
      for (std::uint32_t at = frame.below; at != none && renumbered[at] == none; at = other.stack_[at].below)
        renumbered[at] = 0;
    }
    const auto moved = [&](Frame frame) {
      if (frame.below != none) frame.below = renumbered[frame.below];
      return frame;
    };
    for (std::size_t at = 0; at < renumbered.size(); ++at) {
      if (renumbered[at] != none) renumbered[at] = number_of(moved(other.stack_[at]));
    }
    std::ranges::transform(readings, readings.begin(), moved);
    std::ranges::sort(readings);
    return readings;
  }

  std::size_t bytes() const { return stack_.size() * 4 * sizeof(Frame); }

 private:
  // A gap is one space, or one or two newlines and then an indentation.
  static constexpr std::uint8_t one_newline = 1, two_newlines = 2, widest_indent = 32;
  static constexpr std::uint8_t full_gap = two_newlines + widest_indent;

  static Frame in_phase(const Frame& frame, Phase phase, std::uint32_t count, std::uint32_t pending = 0) {
    return {frame.below, frame.rule, 0, count, pending, frame.kind, phase};
  }

  std::uint32_t number_of(const Frame& frame) {
    const auto [entry, is_new] = numbers_.try_emplace(frame, static_cast<std::uint32_t>(stack_.size()));
    if (is_new) stack_.push_back(frame);
    return entry->second;
  }

  void finish(const Frame& frame) { next_.push_back(stack_[frame.below]); }

  void read(Frame frame, char32_t symbol) {
    if (frame.kind == RuleKind::scalar) return read_in_scalar(frame, symbol);
    if (frame.kind == RuleKind::document) return read_in_document(frame, symbol);
    if (symbol >= first_control_symbol) return;
    if (frame.kind == RuleKind::array) return read_in_array(frame, symbol);
    if (frame.kind == RuleKind::object) return read_in_object(frame, symbol);
    StringCursor cursor(grammar_.strings[frame.rule], frame);
    if (symbol == '"' && cursor.can_close()) return finish(frame);
    if (cursor.read(static_cast<unsigned char>(symbol))) next_.push_back(frame);
  }

  void read_gap(Frame frame, char32_t symbol) {
    if (symbol == '\n' && frame.gap < two_newlines) {
      ++frame.gap;
    } else if (symbol == ' ' && frame.gap == 0) {
      frame.gap = full_gap;
    } else if ((symbol == ' ' || symbol == '\t') && frame.gap >= one_newline && frame.gap < full_gap) {
      frame.gap = static_cast<std::uint8_t>(std::max(frame.gap, two_newlines) + 1);
    } else {
      return;
    }
    next_.push_back(frame);
  }

  void begin_value(std::uint32_t place, const Frame& afterwards, char32_t symbol) {
    for (const auto& [kind, index] : grammar_.places[place]) {
      const bool begins = kind == RuleKind::scalar ? grammar_.scalars[index].states[0].after(symbol) != none
                                                   : symbol == (kind == RuleKind::string  ? U'"'
                                                                : kind == RuleKind::array ? U'['
                                                                                          : U'{');
      if (!begins) continue;
      Frame frame{.below = number_of(afterwards), .rule = index, .kind = kind};
      if (kind == RuleKind::string) frame.phase = Phase::between_characters;
      kind == RuleKind::scalar ? read_in_scalar(frame, symbol) : next_.push_back(frame);
    }
  }

  void read_in_scalar(Frame frame, char32_t symbol) {
    const std::vector<Dfa::State>& states = grammar_.scalars[frame.rule].states;
    if (states[frame.at].accepts) read(stack_[frame.below], symbol);
    frame.at = states[frame.at].after(symbol);
    if (frame.at != none) states[frame.at].edges.empty() ? finish(frame) : next_.push_back(frame);
  }

  Phase phase_of_prefix(std::size_t at) const {
    return at < grammar_.prefix.size() ? Phase::prefix : Phase::before_value;
  }

  void read_in_document(const Frame& frame, char32_t symbol) {
    if (frame.phase == Phase::free_text) return read_free_text(frame, symbol);
    const bool is_first = frame.at == 0 && frame.phase == phase_of_prefix(0);
    if (is_first && !grammar_.free_until.empty()) read_gap(frame, symbol);
    if (frame.phase == Phase::before_value) return begin_value(0, {.phase = Phase::suffix}, symbol);
    if (symbol != literal_symbol(frame)) return;
    next_.push_back(
        {.at = frame.at + 1, .phase = frame.phase == Phase::suffix ? frame.phase : phase_of_prefix(frame.at + 1)});
  }

  /// `at` is the length of the longest end of the text that starts the marker.
  void read_free_text(const Frame& frame, char32_t symbol) {
    if (symbol >= first_control_symbol) return;
    const std::string end = grammar_.free_until.substr(0, frame.at) + static_cast<char>(symbol);
    std::string_view matched = end;
    while (!grammar_.free_until.starts_with(matched)) matched.remove_prefix(1);
    if (matched == grammar_.free_until) return next_.push_back({.phase = phase_of_prefix(0)});
    next_.push_back({.at = static_cast<std::uint32_t>(matched.size()), .phase = Phase::free_text});
  }

  /// Reads what may follow the opening bracket or a value. Whitespace after a value leads only to the closing bracket.
  /// Returns whether a member may begin here.
  bool read_punctuation(const Frame& frame, char32_t symbol, bool can_close, bool can_go_on) {
    const bool is_array = frame.kind == RuleKind::array, follows_value = frame.phase == Phase::after_value;
    if (symbol == (is_array ? U']' : U'}') && can_close && (follows_value || frame.phase == Phase::opened))
      finish(frame);
    if (symbol == ',' && follows_value && can_go_on && frame.gap == 0)
      next_.push_back(in_phase(frame, is_array ? Phase::before_value : Phase::before_key, frame.count));
    if (!follows_value || can_close) read_gap(frame, symbol);
    return !follows_value && can_go_on;
  }

  void read_in_array(const Frame& frame, char32_t symbol) {
    const ArrayRule& rule = grammar_.arrays[frame.rule];
    if (!read_punctuation(frame, symbol, frame.count >= rule.least, frame.count < rule.most)) return;
    const bool is_counted = rule.most != none || frame.count < rule.least || frame.count + 1 < rule.items.size();
    begin_value(rule.item(frame.count), in_phase(frame, Phase::after_value, frame.count + (is_counted ? 1 : 0)),
                symbol);
  }

  void read_in_object(Frame frame, char32_t symbol) {
    const ObjectRule& rule = grammar_.objects[frame.rule];
    if (frame.phase == Phase::in_key) {
      const ObjectRule::Property& property = rule.properties[frame.count];
      if (symbol != utf8::byte_at(property.key, frame.at)) return;
      const bool is_whole = ++frame.at == property.key.size();
      next_.push_back(is_whole ? in_phase(frame, Phase::before_value, frame.count + 1, property.value) : frame);
    } else if (frame.phase == Phase::before_colon) {
      if (symbol == ':') next_.push_back(in_phase(frame, Phase::before_value, frame.count, rule.other_value));
    } else if (frame.phase == Phase::before_value) {
      read_gap(frame, symbol);
      begin_value(frame.pending, in_phase(frame, Phase::after_value, frame.count), symbol);
    } else {
      const bool can_go_on = frame.count < rule.properties.size() || rule.other_key != none;
      if (read_punctuation(frame, symbol, frame.count >= rule.required_end, can_go_on) && symbol == '"')
        begin_key(frame, rule);
    }
  }

  void begin_key(const Frame& frame, const ObjectRule& rule) {
    const auto listed = static_cast<std::uint32_t>(rule.properties.size());
    for (std::uint32_t index = frame.count; index < listed; ++index) {
      next_.emplace_back(in_phase(frame, Phase::in_key, index)).at = 1;
      if (rule.properties[index].is_required) return;
    }
    if (rule.other_key == none) return;
    next_.push_back({.below = number_of(in_phase(frame, Phase::before_colon, listed)),
                     .rule = rule.other_key,
                     .kind = RuleKind::string,
                     .phase = Phase::between_characters});
  }

  const Grammar& grammar_;
  std::vector<Frame> stack_;  // every frame that has been below another, so that a whole stack is one number
  std::unordered_map<Frame, std::uint32_t, FrameHash> numbers_;
  Readings next_;
};

}  // namespace quern::detail::grammar
