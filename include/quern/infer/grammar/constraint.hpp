// The hook that holds one text to a grammar, and what the hooks of one schema share.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>

#include "quern/infer/grammar/key_tracker.hpp"
#include "quern/infer/grammar/state_cache.hpp"

namespace quern::detail::grammar {

struct SharedGrammar {
  SharedGrammar(Grammar rules, std::shared_ptr<const TokenIndex> index, std::size_t limit = std::size_t{32} << 20)
      : grammar(std::move(rules)),
        tokens(std::move(index)),
        cache_limit(limit),
        has_free_keys(
            std::ranges::any_of(grammar.objects, [](const ObjectRule& one) { return one.other_key != none; })) {}

  const Grammar grammar;
  const std::shared_ptr<const TokenIndex> tokens;
  const std::size_t cache_limit;  ///< A cache of more bytes is replaced by an empty one.
  const bool has_free_keys;
  std::mutex mutex;  ///< for every cache of this grammar
  std::shared_ptr<StateCache> cache;
};

class Constraint {
 public:
  explicit Constraint(std::shared_ptr<SharedGrammar> shared) : shared_(std::move(shared)) {}

  void operator()(std::span<const TokenId> drawn, std::span<float> logits) {
    const std::scoped_lock lock(shared_->mutex);
    if (drawn.size() < ids_read_) *this = Constraint(shared_);  // It is being used for another text.
    use_newest_cache();
    for (; ids_read_ < drawn.size(); ++ids_read_) read(drawn[ids_read_]);
    cache_->mask_of(state_).apply(logits);
    if (shared_->has_free_keys) rule_out_repeated_keys(logits);
  }

 private:
  void use_newest_cache() {
    std::shared_ptr<StateCache>& newest = shared_->cache;
    if (!newest || newest->bytes() > shared_->cache_limit)
      newest = std::make_shared<StateCache>(shared_->grammar, *shared_->tokens);
    if (cache_ == newest) return;
    state_ = cache_ ? newest->adopt(state_, *cache_) : newest->start();
    cache_ = newest;
  }

  void read(TokenId id) {
    const Tokenizer& tokenizer = shared_->tokens->tokenizer;
    const std::uint32_t next =
        tokenizer.is_special(id) ? cache_->after_control(state_, id) : after_text(tokenizer.token_bytes(id));
    require(next != StateCache::dead, "the id ", id, " was drawn although the JSON schema ruled it out");
    state_ = next;
  }

  /// It moves the key tracker, and not the state.
  std::uint32_t after_text(std::string_view bytes) {
    std::uint32_t state = state_;
    for (const char byte : bytes) {
      const bool is_tracked = shared_->has_free_keys && cache_->is_in_value(state);
      state = cache_->after_byte(state, static_cast<unsigned char>(byte));
      if (state == StateCache::dead || (is_tracked && !keys_.read(byte))) return StateCache::dead;
    }
    return state;
  }

  /// A token can repeat a key only by closing the open one, or by holding both quotes of another.
  void rule_out_repeated_keys(std::span<float> logits) {
    const TokenIndex& tokens = *shared_->tokens;
    const KeyTracker::Mark mark = keys_.mark();
    for (const auto& [bytes, id] : keys_.may_be_repeating() ? tokens.with_a_quote : tokens.with_two_quotes) {
      if (id >= std::ssize(logits) || logits[id] == TokenMask::ruled_out) continue;
      if (after_text(bytes) == StateCache::dead) logits[id] = TokenMask::ruled_out;
      keys_.go_back(mark);
    }
  }

  std::shared_ptr<SharedGrammar> shared_;
  std::shared_ptr<StateCache> cache_;  // the one that numbered `state_`
  std::uint32_t state_ = StateCache::dead;
  std::size_t ids_read_ = 0;
  KeyTracker keys_;
};

}  // namespace quern::detail::grammar
