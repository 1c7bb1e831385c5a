// The log-probabilities that a model gives to the labels of some samples.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "quern/data/batching.hpp"
#include "quern/models/model.hpp"
#include "quern/models/scored_tokens.hpp"

namespace quern {

/// A model that gives each label's log-probability at a temperature, as [rows, length] or flat, and 0 for a label that
/// carries no weight. `quern::log_probabilities` computes that from a head.
template <class M>
concept ScoringModel = Model<M> && requires(const M& model, const Batch& batch) {
  { model.log_probabilities(batch, 1.0) } -> std::same_as<Tensor<BackendOf<M>>>;
};

/// The log-probability of each label that carries weight, in order, and then zeros up to `label_capacity`. A model may
/// have a faster member of this name, as Decoder has.
template <ScoringModel M>
Tensor<BackendOf<M>> score_labels(const M& model, std::span<const Sample> samples, double temperature = 1) {
  if constexpr (requires { model.score_labels(samples, temperature); }) {
    return model.score_labels(samples, temperature);
  } else {
    using B = BackendOf<M>;
    const Op<B> op(model.backend());
    Batch batch{std::max<Index>(std::ssize(samples), 1), 1};
    for (const Sample& sample : samples) batch.length = std::max<Index>(batch.length, std::ssize(sample.inputs));
    const bool is_packed = std::ranges::any_of(samples, [](const Sample& one) { return !one.positions.empty(); });
    detail::lay_out<Labels::shifted>({samples.begin(), samples.end()}, batch.length,
                                     detail::allocate(batch, is_packed));
    std::vector<std::int32_t> places;
    const auto end = static_cast<std::int32_t>(batch.labels.size());
    for (std::int32_t at = 0; at < end; ++at) {
      if (batch.labels[at] != ignored_label) places.push_back(at);
    }
    places.resize(label_capacity<B>(std::ssize(places)), end);
    const Tensor<B> all = op.pad(op.reshape(model.log_probabilities(batch, temperature), {end}), 0, 0, 1);
    return op.take_along_axis(all, op.upload(places, {std::ssize(places)}), 0);
  }
}

namespace detail {

/// Host values as a tensor of the size and type of `like`, with zeros after them.
template <Backend B>
Tensor<B> upload_like(std::vector<float> values, const Tensor<B>& like) {
  const Op<B> op(like.backend());
  values.resize(like.size());
  const Tensor<B> floats = op.upload(values, like.shape());
  return like.dtype() == DType::f32 ? floats : op.cast(floats, like.dtype());
}

}  // namespace detail

/// The log-probability [samples] of all the labels of each sample together.
template <ScoringModel M>
Tensor<BackendOf<M>> score_samples(const M& model, std::span<const Sample> samples) {
  const Op op(model.backend());
  const auto scores = score_labels(model, samples);
  std::vector<std::int32_t> owners;
  for (std::int32_t number = 0; const Sample& sample : samples)
    owners.insert(owners.end(), supervised(sample), number++);
  owners.resize(scores.size());
  return op.scatter_add(op.zeros({std::ssize(samples)}, scores.dtype()), op.upload(owners, scores.shape()), scores, 0);
}

}  // namespace quern
