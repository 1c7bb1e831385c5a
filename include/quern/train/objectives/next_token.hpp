// The model's own loss: predicting the next token, of a text or of the replies in a conversation.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "quern/data/batching.hpp"
#include "quern/data/sources/fingerprint.hpp"
#include "quern/train/objective.hpp"

namespace quern {

/// What `train` minimises when it is given a source.
template <SampleSource Source>
class NextToken {
 public:
  explicit NextToken(Source source) : source_(std::make_shared<const Source>(std::move(source))) {}
  /// The source must outlive it.
  explicit NextToken(std::reference_wrapper<const Source> source) : source_(std::shared_ptr<void>(), &source.get()) {}

  Index size() const { return source_->size(); }
  std::uint64_t fingerprint() const { return quern::fingerprint(*source_); }

  ObjectiveInfo info() const {
    return {.unit = "nats a token",
            .fixed = {{"the sequence length", std::to_string(source_->sequence_length())}},
            .is_next_token = true};
  }

  template <Model M>
  void check(const M& model) const {
    check_ids_if_small(*source_, model.vocab());
  }

  Batch batch(const Examples& examples) const {
    const auto number_at = [&](Index row) { return examples.numbers[row]; };
    return detail::make_batch<Labels::shifted>(*source_, number_at,
                                               {examples.rows, std::ssize(examples.numbers), 0, examples.vocab});
  }

  template <Model M>
  static Loss<BackendOf<M>> loss(const M& model, const Batch& tokens) {
    return model.loss(tokens);
  }

 private:
  std::shared_ptr<const Source> source_;
};

}  // namespace quern
