// Generating many texts at once over one model and one cache.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/infer/scheduler.hpp"

namespace quern {

/// A Generator's batches and cache. Each request has GenerateOptions of its own.
struct GeneratorOptions {
  Index max_sequences = 16;  ///< in a batch; further requests wait for one to finish
  Index chunk = 256;         ///< the most prompt tokens that a step reads
  Index context = 0;         ///< the longest text that the model sees, up to its own context; 0 for that
  /// f32, f16 or bf16. By default it is what the model computes in, or f16 if the model is quantized.
  std::optional<DType> cache_dtype{};
  /// Speeds up a text that is alone in its batch, without changing it. The model must have no recurrent layer.
  Draft draft{};
};

/// Continues prompts in batches that they join and leave at any step. A finished text stays in the cache, so a prompt
/// that starts like it is read only from where they differ, and equal prompts are read once. One thread at a time uses
/// it. The model must outlive it.
class Generator {
 public:
  /// Without a tokenizer it takes and gives only ids.
  template <GenerativeModel M>
  explicit Generator(const M& model, std::optional<Tokenizer> tokenizer = {}, const GeneratorOptions& options = {})
      : tokenizer_(std::move(tokenizer)),
        scheduler_(detail::make_reader(model, options.cache_dtype, options.chunk),
                   limits_of(options, model.context(), model.vocab()), options.draft) {
    if constexpr (requires { stop_ids_ = model.stop_ids(); }) stop_ids_ = model.stop_ids();
    if (stop_ids_.empty() && tokenizer_ && tokenizer_->end_of_text()) stop_ids_ = {*tokenizer_->end_of_text()};
  }
  template <GenerativeModel M>
  explicit Generator(const M&&, std::optional<Tokenizer> = {}, const GeneratorOptions& = {}) = delete;

  Index context() const { return scheduler_.limits().context; }
  /// The ids that end every text: the model's, or else the tokenizer's.
  const std::vector<TokenId>& stop_ids() const { return stop_ids_; }
  Index cache_bytes() const { return scheduler_.cache_bytes(); }

  /// A prompt's ids, with whatever the tokenizer puts before a text. Text that spells a control token stays text,
  /// unless `allow_special` is set.
  std::vector<TokenId> encode(std::string_view prompt, bool allow_special = false) const;

  /// Continues one prompt to its end.
  Generation generate(std::span<const TokenId> prompt, const GenerateOptions& options = {});
  Generation generate(std::string_view prompt, const GenerateOptions& options = {});

  /// Continues the prompts together. Prompt i has the seed `options.seed + i`, so equal prompts give different texts.
  std::vector<Generation> generate_batch(const std::vector<std::vector<TokenId>>& prompts,
                                         GenerateOptions options = {});

  /// Queues a prompt for `step`, and returns its request's number. A callback may call this, and `cancel`.
  Index submit(std::span<const TokenId> prompt, GenerateOptions options = {});

  /// Ends a request with what it has so far, which `step` then returns. One that has finished is left alone.
  void cancel(Index request);

  /// Whether `step` has work to do, or results to return.
  bool busy() const;

  /// Reads a chunk of the prompts, adds an id to each text that has begun, and returns the texts that are finished.
  /// If a request's callback throws, that request is cancelled, and the others go on at the next step.
  std::vector<Generation> step();

  /// Call it after training the model. Attaching an adapter, or another change of its `revision()`, needs no call.
  void clear_cache();

 private:
  detail::SchedulerLimits limits_of(const GeneratorOptions& options, Index model_context, Index vocab) const;
  void check(std::span<const TokenId> prompt, const GenerateOptions& options) const;
  void require_outside_step() const;
  void advance();

  std::optional<Tokenizer> tokenizer_;
  detail::Scheduler scheduler_;
  std::vector<TokenId> stop_ids_;
  Index requests_ = 0;
  bool stepping_ = false;
};

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/infer/generator-inl.hpp"
#endif
