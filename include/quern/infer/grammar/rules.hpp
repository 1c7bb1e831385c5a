// A compiled schema. Whatever a rule lets a text begin, some text can finish.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/grammar/shape.hpp"

namespace quern::detail::grammar {

/// The most readings of a text that are followed at once, and so the most alternatives or properties of one place.
inline constexpr std::size_t max_readings = 1024;

enum class RuleKind : std::uint8_t { document, scalar, string, array, object };

struct RuleRef {
  RuleKind kind;
  std::uint32_t index;

  friend bool operator==(const RuleRef&, const RuleRef&) = default;
};

inline std::uint32_t limit_of(Index most) {
  return most == Counts::unbounded ? none : static_cast<std::uint32_t>(most);
}

/// Up to so many characters of one class, and no others.
struct Run {
  std::vector<CodeSet::Range> codes{};
  Index length = 0;
};

/// The characters between a string's quotes.
class StringRule {
 public:
  /// `is_free_text` says that the automaton takes any text of the alphabet.
  StringRule(Dfa characters, const Counts& length, bool is_free_text, const CodeSet& alphabet, Budget& budget)
      : dfa(std::move(characters)), least(limit_of(length.least)), most(limit_of(length.most)), is_free(is_free_text) {
    const auto whole = any_text_of(alphabet).states[0];
    const auto refuses_some = [&](const Dfa::State& state) { return codes_from(state) < codes_from(whole); };
    to_refusal_ = distances_to(dfa, refuses_some);
    if (!is_free) measure_endings(budget);
  }

  bool is_satisfiable() const { return !dfa.states.empty() && least <= most && can_finish(0, 0); }

  /// Whether a string of so many characters, in this state, can be completed.
  bool can_finish(std::uint32_t state, std::uint32_t count) const {
    if (is_free) return count <= most;
    const std::uint32_t ending = endings_[least - std::min(count, least)][state];
    return ending != none && count + ending <= most;
  }

  /// How many more characters are allowed, if it does not matter which; else -1.
  Index room(std::uint32_t state, std::uint32_t count) const {
    if (most == none) return to_refusal_[state] == none ? Counts::unbounded : -1;
    return is_free ? Index{most} - count : -1;
  }

  /// What may come in the next `reach` characters, if that is a run, as under the pattern ^[a-z ]{1,80}$.
  std::optional<Run> run_from(std::uint32_t state, std::uint32_t count, std::size_t reach) const {
    Run run;
    for (std::vector<CodeSet::Range> codes; std::cmp_less(run.length, reach); ++run.length, ++count, codes.clear()) {
      std::uint32_t next = none;
      for (const Edge& edge : dfa.states[state].edges) {
        if (!can_finish(edge.to, count + 1)) continue;
        if (next != none && next != edge.to) return std::nullopt;
        next = edge.to;
        codes.emplace_back(edge.first, edge.last);
      }
      if (next == none) break;
      if (run.length == 0) run.codes = codes;
      if (codes != run.codes) return std::nullopt;
      state = next;
    }
    return run;
  }

  /// Whether the count makes no difference to the next `reach` characters.
  bool is_far_from_limits(std::uint32_t count, std::size_t reach) const {
    return count >= least && count + reach + longest_ending_ <= most;
  }

  Dfa dfa;
  std::uint32_t least, most;
  bool is_free;

 private:
  static std::size_t codes_from(const Dfa::State& state) {
    std::size_t count = 0;
    for (const Edge& edge : state.edges) count += edge.last - edge.first + 1;
    return count;
  }

  void measure_endings(Budget& budget) {
    endings_.push_back(distances_to_acceptance(dfa));
    for (const std::uint32_t ending : endings_[0]) longest_ending_ = std::max(longest_ending_, ending);
    while (endings_.size() <= least) {
      std::vector<std::uint32_t> longer(dfa.states.size(), none);
      budget.spend(8);
      for (std::size_t at = 0; at < longer.size(); ++at) {
        budget.spend(1 + dfa.states[at].edges.size());
        for (const Edge& edge : dfa.states[at].edges) {
          if (endings_.back()[edge.to] != none) longer[at] = std::min(longer[at], endings_.back()[edge.to] + 1);
        }
      }
      endings_.push_back(std::move(longer));
    }
  }

  std::vector<std::vector<std::uint32_t>> endings_;  // [n][state]: the shortest that has at least n characters
  std::vector<std::uint32_t> to_refusal_;            // the distance to a state that refuses some character
  std::uint32_t longest_ending_ = 0;
};

struct ArrayRule {
  std::vector<std::uint32_t> items;  ///< places; the last is for all further items
  std::uint32_t least = 0, most = none;

  std::uint32_t item(std::size_t index) const { return items[std::min(index, items.size() - 1)]; }
};

struct ObjectRule {
  struct Property {
    std::string key;  ///< with its quotes and colon
    std::uint32_t value = none;
    bool is_required = false;
  };

  std::vector<Property> properties;
  std::size_t required_end = 0;                        ///< one past the last that is required
  std::uint32_t other_key = none, other_value = none;  ///< a string rule and a place, if other properties may follow
};

/// A symbol is a byte, or this plus the id of a control token.
inline constexpr char32_t first_control_symbol = 256;

struct Grammar {
  std::vector<std::vector<RuleRef>> places;  ///< the alternatives for each value; the first is the document's
  std::vector<Dfa> scalars;                  ///< over the bytes of numbers and constants
  std::vector<StringRule> strings;
  std::vector<ArrayRule> arrays;
  std::vector<ObjectRule> objects;
  std::u32string prefix, suffix;  ///< symbols
  std::string free_until;
};

inline constexpr std::string_view escaped_codes = "\"\\\b\f\n\r\t", escape_letters = "\"\\bfnrt";
inline constexpr std::string_view hex_digits = "0123456789abcdef";

/// A string's one spelling that has no needless escape.
inline std::string quoted_text(std::string_view text) {
  std::string spelling = "\"";
  for (const char byte : text) {
    if (const std::size_t at = escaped_codes.find(byte); at != std::string_view::npos) {
      spelling += {'\\', escape_letters[at]};
    } else if (static_cast<unsigned char>(byte) < 0x20) {
      spelling += {'\\', 'u', '0', '0', hex_digits[byte / 16], hex_digits[byte % 16]};
    } else {
      spelling += byte;
    }
  }
  return spelling + '"';
}

}  // namespace quern::detail::grammar
