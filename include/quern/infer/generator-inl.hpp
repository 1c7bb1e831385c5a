// The definitions for generator.hpp.
#pragma once

#include <algorithm>

#include "quern/core/compiled.hpp"
#include "quern/infer/generator.hpp"
#include "quern/text/tokenizer/encode_start.hpp"

namespace quern {

QUERN_INLINE std::vector<TokenId> Generator::encode(std::string_view prompt, bool allow_special) const {
  detail::require(tokenizer_.has_value(), "generate: a prompt of text needs a Generator that has a tokenizer");
  detail::require(!prompt.empty(), "generate: the prompt is empty");
  return detail::encode_start(*tokenizer_, prompt, allow_special);
}

QUERN_INLINE Generation Generator::generate(std::span<const TokenId> prompt, const GenerateOptions& options) {
  return std::move(generate_batch({{prompt.begin(), prompt.end()}}, options).front());
}

QUERN_INLINE Generation Generator::generate(std::string_view prompt, const GenerateOptions& options) {
  return generate(encode(prompt), options);
}

QUERN_INLINE std::vector<Generation> Generator::generate_batch(const std::vector<std::vector<TokenId>>& prompts,
                                                               GenerateOptions options) {
  require_outside_step();
  const Index first = requests_;
  const Index last = first + std::ssize(prompts);
  const auto is_ours = [&](const Generation& result) { return result.request >= first && result.request < last; };
  std::vector<Generation>& finished = scheduler_.finished;
  try {
    for (const std::vector<TokenId>& prompt : prompts) {
      submit(prompt, options);
      ++options.seed;
    }
    while (std::count_if(finished.begin(), finished.end(), is_ours) < last - first) advance();
  } catch (...) {
    for (auto* sequences : {&scheduler_.waiting, &scheduler_.running}) {
      sequences->remove_if([&](const detail::Sequence& sequence) { return is_ours(sequence.result); });
    }
    std::erase_if(finished, is_ours);
    throw;
  }
  std::vector<Generation> results(prompts.size());
  for (Generation& result : finished) {
    if (is_ours(result)) results[result.request - first] = result;
  }
  std::erase_if(finished, is_ours);
  return results;
}

QUERN_INLINE Index Generator::submit(std::span<const TokenId> prompt, GenerateOptions options) {
  check(prompt, options);
  if (!options.ignore_eos) options.stop_ids.insert(options.stop_ids.end(), stop_ids_.begin(), stop_ids_.end());
  if (tokenizer_ && (options.vocab == 0 || options.vocab > tokenizer_->vocab())) options.vocab = tokenizer_->vocab();
  scheduler_.waiting.emplace_back(requests_, prompt, std::move(options), tokenizer_);
  return requests_++;
}

QUERN_INLINE void Generator::cancel(Index request) {
  for (auto* sequences : {&scheduler_.waiting, &scheduler_.running}) {
    for (detail::Sequence& sequence : *sequences) {
      if (sequence.result.request == request) sequence.cancel();
    }
  }
}

QUERN_INLINE bool Generator::busy() const {
  return !scheduler_.waiting.empty() || !scheduler_.running.empty() || !scheduler_.finished.empty();
}

QUERN_INLINE std::vector<Generation> Generator::step() {
  require_outside_step();
  advance();
  return std::exchange(scheduler_.finished, {});
}

QUERN_INLINE void Generator::clear_cache() {
  require_outside_step();
  scheduler_.forget();
}

QUERN_INLINE detail::SchedulerLimits Generator::limits_of(const GeneratorOptions& options, Index model_context,
                                                          Index vocab) const {
  detail::require(options.max_sequences > 0 && options.chunk > 0,
                  "generate: max_sequences and chunk must be positive, not ", options.max_sequences, " and ",
                  options.chunk);
  detail::require(options.context >= 0 && options.context <= model_context, "generate: the context cannot be ",
                  options.context, " tokens, since the model's is ", model_context);
  detail::SchedulerLimits limits{options.max_sequences, options.chunk,
                                 options.context > 0 ? options.context : model_context, vocab};
  for (TokenId id = 0; tokenizer_ && id < std::min(vocab, tokenizer_->vocab()); ++id) {
    if (!tokenizer_->contains(id)) limits.gaps.push_back(id);
  }
  return limits;
}

QUERN_INLINE void Generator::check(std::span<const TokenId> prompt, const GenerateOptions& options) const {
  const Index vocab = scheduler_.limits().vocab;
  detail::check_options(options);
  detail::require(!prompt.empty(), "generate: the prompt is empty");
  detail::require(std::ssize(prompt) <= context(), "generate: the prompt has ", prompt.size(),
                  " tokens, but the context is ", context(), "; shorten it");
  for (Index at = 0; at < std::ssize(prompt); ++at) {
    detail::require(prompt[at] >= 0 && prompt[at] < vocab, "generate: the prompt's id at position ", at, " is ",
                    prompt[at], ", which is outside the vocabulary of ", vocab);
  }
  for (const auto& [id, bias] : options.logit_bias) {
    detail::require(id >= 0 && id < vocab, "generate: logit_bias has the id ", id,
                    ", which is outside the vocabulary of ", vocab);
    detail::require(bias <= 1e6F, "generate: the logit_bias of the id ", id, " must be 1e6 or less, not ", bias);
  }
  detail::require(tokenizer_ || (options.stop_strings.empty() && !options.on_text),
                  "generate: stop_strings and on_text need a Generator that has a tokenizer");
}

QUERN_INLINE void Generator::require_outside_step() const {
  detail::require(!stepping_, "generate: a callback can only submit and cancel requests");
}

QUERN_INLINE void Generator::advance() {
  stepping_ = true;
  try {
    scheduler_.step();
  } catch (...) {
    stepping_ = false;
    throw;
  }
  stepping_ = false;
}

}  // namespace quern
