// The recognizer as a deterministic automaton that is built as it is used, with the allowed tokens of each state.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "quern/infer/grammar/recognizer.hpp"
#include "quern/infer/grammar/token_index.hpp"

namespace quern::detail::grammar {

class StateCache {
 public:
  struct State {
    const Readings* readings = nullptr;
    TokenMask mask{};
    std::array<std::uint32_t, 256> next{};  ///< 0 until it is needed
  };

  static constexpr std::uint32_t dead = 1;

  StateCache(const Grammar& grammar, const TokenIndex& tokens)
      : grammar_(grammar), tokens_(tokens), recognizer_(grammar), states_(1) {
    state_of({});
  }

  std::uint32_t start() { return state_of({recognizer_.start()}); }

  /// A state of another cache.
  std::uint32_t adopt(std::uint32_t state, const StateCache& other) {
    return state_of(recognizer_.adopt(other.readings_of(state), other.recognizer_));
  }

  std::uint32_t after_byte(std::uint32_t state, unsigned char byte) {
    std::uint32_t& next = states_[state]->next[byte];
    if (next == 0) next = after_symbol(state, byte);
    return next;
  }

  /// In free text a control token is its bytes, which may end that text only with the last of them.
  std::uint32_t after_control(std::uint32_t state, TokenId id) {
    if (!is_free_text(state)) return after_symbol(state, first_control_symbol + id);
    for (const unsigned char byte : tokens_.tokenizer.token_bytes(id))
      state = is_free_text(state) ? after_byte(state, byte) : dead;
    return state;
  }

  /// Whether the next byte may belong to the JSON value, as opposed to the text around it.
  bool is_in_value(std::uint32_t state) const {
    return std::ranges::any_of(readings_of(state), [](const Frame& frame) { return frame.phase > Phase::suffix; });
  }

  const TokenMask& mask_of(std::uint32_t state) {
    if (states_[state]->mask.is_set_up()) return states_[state]->mask;
    state = with_same_mask(state);
    TokenMask& mask = states_[state]->mask;
    if (!mask.is_set_up()) {
      mask = text_tokens(state);
      add_control_tokens(state, mask);
      bytes_ += mask.bytes();
    }
    return mask;
  }

  std::size_t bytes() const { return bytes_ + recognizer_.bytes(); }

 private:
  const Readings& readings_of(std::uint32_t state) const { return *states_[state]->readings; }

  bool is_free_text(std::uint32_t state) const {
    return state != dead && readings_of(state)[0].phase == Phase::free_text;
  }

  std::uint32_t state_of(const Readings& readings) {
    const auto [entry, is_new] = numbers_.try_emplace(readings, static_cast<std::uint32_t>(states_.size()));
    if (is_new) {
      states_.push_back(&storage_.emplace_back(State{&entry->first}));
      bytes_ += sizeof(State) + (readings.size() + 4) * sizeof(Frame);
    }
    return entry->second;
  }

  [[gnu::noinline]] std::uint32_t after_symbol(std::uint32_t state, char32_t symbol) {
    const Readings& next = recognizer_.after(readings_of(state), symbol);
    work_ += readings_of(state).size() + 8 * next.size();
    return next.empty() ? dead : state_of(next);
  }

  /// The positions in a long string that are far from its maxLength share one mask.
  std::uint32_t with_same_mask(std::uint32_t state) {
    Readings readings = readings_of(state);
    for (Frame& frame : readings) {
      if (frame.kind != RuleKind::string) continue;
      const StringRule& rule = grammar_.strings[frame.rule];
      if (rule.is_far_from_limits(frame.count, tokens_.longest)) frame.count = rule.least;
    }
    return state_of(readings);
  }

  /// How many characters a plain token may have, if nothing else about it matters; else -1.
  Index room_in(const Readings& readings) const {
    Index least = Counts::unbounded, most = -1;
    for (const Frame& frame : readings) {
      const Index room =
          frame.phase == Phase::between_characters ? grammar_.strings[frame.rule].room(frame.at, frame.count) : -1;
      least = std::min(least, room);
      most = std::max(most, room);
    }
    return least >= 0 || most == Counts::unbounded ? most : -1;
  }

  std::optional<Run> run_in(const Readings& readings) const {
    const Frame& frame = readings[0];
    if (readings.size() > 1 || frame.phase != Phase::between_characters) return std::nullopt;
    return grammar_.strings[frame.rule].run_from(frame.at, frame.count, tokens_.longest);
  }

  /// Nearly all tokens are plain. Inside a string those are often known at once, and only the few others are walked.
  TokenMask text_tokens(std::uint32_t state) {
    const Readings& readings = readings_of(state);
    if (const Index room = room_in(readings); room >= 0)
      return with_walked(tokens_.not_plain, state, tokens_.plain_tokens(room));
    const std::optional<Run> run = run_in(readings);
    if (!run) return with_walked(tokens_.all, state, TokenMask(tokens_.size));
    auto& [length, mask] = longest_runs_[run->codes];
    if (mask.is_set_up() && run->length <= length)
      return with_walked(tokens_.not_plain, state, mask.common_with(tokens_.plain_tokens(run->length)));
    length = run->length;
    mask = with_walked(tokens_.all, state, TokenMask(tokens_.size));
    bytes_ += mask.bytes();
    return mask;
  }

  TokenMask with_walked(const std::vector<TrieNode>& trie, std::uint32_t state, TokenMask mask) {
    constexpr std::size_t most_work = 4'000'000;
    const Readings& readings = readings_of(state);
    if (walk(trie, state, readings.size() > 1 ? work_ + most_work : ~std::size_t{0}, mask)) return mask;
    // Hundreds of patterns at once would take seconds. Any one reading leads to a valid document.
    return text_tokens(state_of({readings[0]}));
  }

  /// False if the work passed the limit first.
  bool walk(const std::vector<TrieNode>& trie, std::uint32_t state, std::size_t limit, TokenMask& mask) {
    std::array<std::uint32_t, TokenIndex::longest_allowed + 1> path{state};
    for (std::size_t at = 0; at < trie.size();) {
      const TrieNode& node = trie[at];
      const std::uint32_t next = after_byte(path[node.depth], node.byte);
      if (work_ > limit) return false;
      if (next == dead) {
        at = node.subtree_end;
        continue;
      }
      path[node.depth + 1] = next;
      mask.add_if(node.id, node.is_token);
      ++at;
    }
    return true;
  }

  void add_control_tokens(std::uint32_t state, TokenMask& mask) {
    if (is_free_text(state)) {
      for (const auto& [bytes, id] : tokens_.controls)
        mask.add_if(id, !tokens_.is_stop(id) && after_control(state, id) != dead);
    }
    for (const Frame& frame : readings_of(state)) {
      const char32_t symbol = recognizer_.literal_symbol(recognizer_.settled(frame));
      if (symbol != none && symbol >= first_control_symbol)
        mask.add(static_cast<TokenId>(symbol - first_control_symbol));
      for (const TokenId id : tokens_.stop_ids) mask.add_if(id, recognizer_.is_complete(frame));
    }
  }

  const Grammar& grammar_;
  const TokenIndex& tokens_;
  Recognizer recognizer_;
  std::deque<State> storage_;
  std::vector<State*> states_;  // from 1
  std::unordered_map<Readings, std::uint32_t, FrameHash> numbers_;
  std::map<std::vector<CodeSet::Range>, std::pair<Index, TokenMask>> longest_runs_;  // a length and mask for each class
  std::size_t bytes_ = 0, work_ = 0;
};

}  // namespace quern::detail::grammar
