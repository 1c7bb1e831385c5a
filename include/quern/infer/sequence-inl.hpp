// The definitions for sequence.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/infer/sequence.hpp"

namespace quern::detail {

QUERN_INLINE Sequence::Sequence(Index request, std::span<const TokenId> prompt, GenerateOptions options,
                                const std::optional<Tokenizer>& tokenizer)
    : options_(std::move(options)), random_(options_.seed), ids_(prompt.begin(), prompt.end()) {
  result.request = request;
  result.prompt_tokens = std::ssize(prompt);
  if (tokenizer) text_.emplace(*tokenizer, options_.stop_strings);
  if (options_.max_tokens == 0) finish_ = FinishReason::max_tokens;
}

QUERN_INLINE void Sequence::ask_whether_to_stop() {
  if (!finished() && options_.should_stop) guarded([&] { return options_.should_stop() ? cancel() : void(); });
}

QUERN_INLINE void Sequence::advance(std::span<float> logits) {
  guarded([&] {
    result.decode_steps += started() ? 1 : 0;
    if (options_.vocab > 0 && options_.vocab < std::ssize(logits)) logits = logits.first(options_.vocab);
    std::vector<float> original;
    if (options_.top_scores) original.assign(logits.begin(), logits.end());
    adjust(logits);
    const TokenId id = sample_token(logits, visible(), options_, random_);
    if (std::count(options_.stop_ids.begin(), options_.stop_ids.end(), id) > 0) {
      finish_ = FinishReason::stop_id;
      result.stop_id = id;
      return;
    }
    ids_.push_back(id);
    if (options_.presence_penalty != 0 || options_.frequency_penalty != 0) ++times_drawn_[id];
    if (options_.top_scores) result.scores.push_back(scores_of(original, id, *options_.top_scores));
    const std::string_view piece = text_ ? text_->push(id) : std::string_view();
    if (tokens_left() == 0) finish_ = FinishReason::max_tokens;
    if (text_ && text_->stopped()) finish_ = FinishReason::stop_string;
    if (options_.on_scores) options_.on_scores(result.scores.back());
    if (options_.on_token) options_.on_token(id);
    show(piece);
  });
}

QUERN_INLINE void Sequence::adjust(std::span<float> logits) const {
  for (const auto& [id, bias] : options_.logit_bias) {
    if (id < std::ssize(logits)) logits[id] += bias;
  }
  for (const auto& [id, times] : times_drawn_) {
    logits[id] -=
        static_cast<float>(options_.presence_penalty + options_.frequency_penalty * static_cast<double>(times));
  }
  if (options_.on_logits) options_.on_logits(std::span(ids_).subspan(result.prompt_tokens), logits);
}

QUERN_INLINE bool Sequence::fit(Index context, Index kept) {
  if (finished() || std::ssize(visible()) <= context) return false;
  if (options_.stop_at_context) {
    finish_ = FinishReason::context;
  } else {
    result.forgotten_tokens = std::ssize(ids_) - kept;
  }
  return !finished();
}

QUERN_INLINE void Sequence::close() {
  result.finish = *finish_;
  result.ids.assign(ids_.begin() + result.prompt_tokens, ids_.end());
  if (!text_) return;
  const std::string_view rest = text_->finish();
  result.text = text_->text();
  guarded([&] { show(rest); });
}

QUERN_INLINE void Sequence::show(std::string_view piece) const {
  if (!piece.empty() && options_.on_text) options_.on_text(piece);
}

}  // namespace quern::detail
