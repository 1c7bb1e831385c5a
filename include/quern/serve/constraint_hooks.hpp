// Hooks on the logits that combine others: one of several rules, and a rule that starts after the model's reasoning.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "quern/infer/sampling.hpp"

namespace quern::detail::serve {

/// Allows what any of the rules allows. A rule drops out at the first id that it did not allow.
class AnyOf {
 public:
  explicit AnyOf(const std::vector<LogitsHook>& rules) {
    for (const LogitsHook& hook : rules) rules_.push_back({hook, {}});
  }

  void operator()(std::span<const TokenId> drawn, std::span<float> logits) {
    if (rules_.size() > 1 && !drawn.empty())
      std::erase_if(rules_, [&](const Rule& rule) { return !rule.allowed[drawn.back()]; });
    if (rules_.size() == 1) return rules_[0].hook(drawn, logits);
    const std::vector<float> original(logits.begin(), logits.end());
    std::ranges::fill(logits, no_logit);
    std::vector<float> masked;
    for (Rule& rule : rules_) {
      rule.hook(drawn, masked = original);
      rule.allowed.assign(logits.size(), false);
      for (std::size_t id = 0; id < logits.size(); ++id) {
        if (masked[id] == no_logit) continue;
        rule.allowed[id] = true;
        logits[id] = masked[id];
      }
    }
  }

 private:
  struct Rule {
    LogitsHook hook;
    std::vector<bool> allowed;
  };

  std::vector<Rule> rules_;
};

/// What a reply may have before a rule applies.
struct Preamble {
  bool is_reasoning = false;                    ///< from the start, since the prompt has opened it
  std::optional<TokenId> opening{}, closing{};  ///< of reasoning; `opening` is absent if the model may not begin any
  std::vector<TokenId> gaps{}, stop_ids{};      ///< One of `gaps` may follow the reasoning, and no stop id may cut it.
  std::optional<TokenId> trigger{};             ///< If given, the reply is free, and the rule starts after this id.
};

class AfterPreamble {
 public:
  AfterPreamble(Preamble preamble, LogitsHook rule)
      : preamble_(std::move(preamble)),
        rule_(std::move(rule)),
        state_(preamble_.is_reasoning ? State::reasoning : State::may_reason) {}

  void operator()(std::span<const TokenId> drawn, std::span<float> logits) {
    if (!drawn.empty() && state_ != State::bound) follow(drawn.back(), drawn.size());
    if (state_ == State::bound) return rule_(drawn.subspan(start_), logits);
    if (preamble_.trigger) return;
    if (state_ == State::reasoning) {
      for (const TokenId id : preamble_.stop_ids) {
        if (id < std::ssize(logits)) logits[id] = no_logit;
      }
      return;
    }
    const std::vector<float> original(logits.begin(), logits.end());
    begun_ = rule_;
    begun_({}, logits);
    for (const TokenId id : optional_ids()) {
      if (id < std::ssize(logits)) logits[id] = original[id];
    }
  }

 private:
  enum class State : std::uint8_t { may_reason, reasoning, may_have_gap, free, bound };

  std::vector<TokenId> optional_ids() const {
    if (state_ == State::may_have_gap) return preamble_.gaps;
    return preamble_.opening ? std::vector{*preamble_.opening} : std::vector<TokenId>();
  }

  void follow(TokenId id, std::size_t count) {
    start_ = count;
    if (state_ == State::reasoning) {
      if (id == preamble_.closing) state_ = State::may_have_gap;
    } else if (state_ == State::may_reason && id == preamble_.opening) {
      state_ = State::reasoning;
    } else if (preamble_.trigger) {
      state_ = id == preamble_.trigger ? State::bound : State::free;
    } else {
      if (std::ranges::count(optional_ids(), id) == 0) {
        rule_ = std::move(begun_);
        --start_;
      }
      state_ = State::bound;
    }
  }

  Preamble preamble_;
  LogitsHook rule_, begun_;  // The second has been asked about the id that is being drawn.
  State state_;
  std::size_t start_ = 0;
};

}  // namespace quern::detail::serve
