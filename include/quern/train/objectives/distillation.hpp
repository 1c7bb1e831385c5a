// Distillation: a student learns a teacher's whole distribution over the next token, and not only the one that came.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <string>
#include <utility>

#include "quern/data/sources/any_sample_source.hpp"
#include "quern/models/scored_tokens.hpp"
#include "quern/nn/divergence.hpp"
#include "quern/text/tokenizer.hpp"
#include "quern/train/objectives/next_token.hpp"

namespace quern {

/// A model whose logits are its hidden states, [rows, length, width] or [tokens, width], times its head.
template <class M>
concept HeadedModel = Model<M> && requires(const M& model, const Batch& batch) {
  { model.hidden_states(batch) } -> std::same_as<Tensor<BackendOf<M>>>;
  { model.head() } -> std::convertible_to<WeightMatrix<BackendOf<M>>>;
};

/// Refuses a teacher whose tokenizer gives any id of the student's another meaning, or lacks it.
inline void require_same_vocabulary(const Tokenizer& student, const Tokenizer& teacher) {
  for (TokenId id = 0; id < student.vocab(); ++id) {
    if (!student.contains(id) || (teacher.contains(id) && student.token_bytes(id) == teacher.token_bytes(id))) continue;
    detail::fail("the teacher must have the student's vocabulary, but id ", id, " is \"", student.token(id),
                 "\" to the student and ",
                 teacher.contains(id) ? detail::message('"', teacher.token(id), '"') : "unknown", " to the teacher");
  }
}

/// The teacher reads each batch beside the student, and may be quantized. Only the tokens that have a label count.
template <HeadedModel Teacher>
class Distillation {
  using B = BackendOf<Teacher>;

 public:
  Distillation(Teacher teacher, AnySampleSource source, const DivergenceOptions& options = {})
      : teacher_(std::move(teacher)), length_(source.sequence_length()), text_(std::move(source)), options_(options) {
    detail::check_divergence_options(options);
  }

  Index size() const { return text_.size(); }
  std::uint64_t fingerprint() const { return text_.fingerprint(); }

  ObjectiveInfo info() const {
    ObjectiveInfo own = text_.info();
    own.is_next_token = false;
    own.fixed["the objective"] = "distill";
    if constexpr (requires { teacher_.source()->fingerprint; }) {
      const auto* source = teacher_.source();
      if (source != nullptr) own.fixed["the teacher"] = source->fingerprint;
      if (source != nullptr && !source->checksum.empty()) own.fixed["the checksum of the teacher"] = source->checksum;
    }
    own.adjustable = {{"the direction of the KL", options_.direction == KlDirection::forward ? "forward" : "reverse"},
                      {"the temperature", detail::message(options_.temperature)},
                      {"the weight of the labels", detail::message(options_.label_weight)}};
    return own;
  }

  template <HeadedModel M>
  void check(const M& student) const {
    text_.check(student);
    text_.check(teacher_);
    if constexpr (requires { teacher_.context(); }) {
      detail::require(length_ <= teacher_.context(), "`sequence_length` ", length_,
                      " is more than the teacher's context of ", teacher_.context());
    }
  }

  Batch batch(Examples examples) const {
    examples.vocab = std::min<Index>(examples.vocab, teacher_.vocab());
    return text_.batch(examples);
  }

  template <HeadedModel M>
  Loss<B> loss(const M& student, const Batch& padded) const {
    const Op<B> op(student.backend());
    // A model of a user's may not know packed documents.
    constexpr bool packs = requires { student.architecture(), teacher_.architecture(); };
    const Batch tokens = packs ? detail::without_padding<B>(padded) : padded;
    const detail::ScoredTokens<B> scored(tokens);
    const Tensor<B> rows = scored.rows.empty() ? Tensor<B>() : op.upload(scored.rows, {std::ssize(scored.rows)});
    const HeadInput<B> target = [&] {
      const NoGradients no_gradients(op.backend());
      return head_input(teacher_, tokens, rows);
    }();
    const auto [sum, kl, cross_entropy] = divergence(head_input(student, tokens, rows), target,
                                                     op.upload(scored.labels, {std::ssize(scored.labels)}), options_);
    const Index count = tokens.supervised();
    return {.sum = sum, .count = count, .measures = {{"kl", kl, count}, {"cross_entropy", cross_entropy, count}}};
  }

 private:
  template <HeadedModel M>
  static HeadInput<B> head_input(const M& model, const Batch& tokens, const Tensor<B>& rows) {
    const Op<B> op(model.backend());
    const Tensor<B> states = op.reshape(model.hidden_states(tokens), {tokens.rows * tokens.length, -1});
    HeadInput<B> input{model.head(), rows ? op.embedding(states, rows) : states};
    if constexpr (requires { model.architecture().head.cap; }) input.cap = model.architecture().head.cap;
    return input;
  }

  Teacher teacher_;
  Index length_;
  NextToken<AnySampleSource> text_;
  DivergenceOptions options_;
};

}  // namespace quern
