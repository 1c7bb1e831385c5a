// The decoder: the model that an Architecture describes, for training and for generation.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "quern/models/decoder_layer.hpp"
#include "quern/models/model.hpp"
#include "quern/models/model_source.hpp"
#include "quern/models/own_weights.hpp"
#include "quern/models/scored_tokens.hpp"
#include "quern/nn/module.hpp"
#include "quern/nn/rotary.hpp"

namespace quern {

/// A transformer of any ModelFamily. Its parameters have Hugging Face's names, and its matrices are all
/// [outputs, inputs]. Copies share them.
template <Backend B>
class Decoder : public Module<B> {
 public:
  /// Without options, a program does not compile the kernels for int8 and for quantized weights.
  explicit Decoder(const DecoderConfig& config);
  explicit Decoder(const DecoderConfig& config, ModelOptions<B> options, B& backend = default_backend<B>(),
                   std::shared_ptr<const ModelSource> source = {});

  const DecoderConfig& config() const { return config_; }
  const Architecture& architecture() const { return *architecture_; }
  Index vocab() const { return config_.vocab; }
  Index context() const { return config_.usable_context(); }
  /// The folder or file that it was loaded from; null if it was not.
  const ModelSource* source() const { return source_.get(); }
  /// The ids that end a text, according to that source.
  std::vector<TokenId> stop_ids() const { return source_ ? source_->stop_ids : std::vector<TokenId>(); }

  /// Has this copy keep only each layer's input for the backward pass, at the cost of one more forward pass.
  void recompute_activations(bool enabled) { recompute_ = enabled; }

  /// The summed cross-entropy of the batch's labels.
  Loss<B> loss(const Batch& padded) const;
  /// This loss does not shift labels, so with these it would teach the model to copy its input.
  Loss<B> loss(const UnshiftedBatch&) const = delete;

  /// The log-probability [rows, length] of each of the batch's labels, or 0 where a label carries no weight.
  Tensor<B> log_probabilities(const Batch& batch, double temperature = 1) const;

  /// What the head multiplies, as [rows, length, width]. The batch's labels are not used, and may be left out.
  Tensor<B> hidden_states(const Batch& batch) const;
  /// The matrix [vocab, width] that gives the logits, before `architecture().head.cap`.
  const WeightMatrix<B>& head() const { return head_; }

  /// The logits [length, vocab] after each id of one sequence.
  Tensor<B> logits(std::span<const TokenId> ids) const;

  /// The logits [vocab] after the last id.
  Tensor<B> next_logits(std::span<const TokenId> ids) const;

  std::vector<CacheLayer> cache_layers() const;

  /// Whether what a cache took for a sequence of `before` tokens can serve one of `now`. That is not always so where
  /// RoPE's frequencies depend on the length.
  bool cache_holds(Index before, Index now) const {
    return std::ranges::all_of(rotaries_,
                               [&](const Rotary<B>& rotary) { return rotary.spec().keys_hold(before, now); });
  }

  /// Adds a pass's tokens to its cache, and gives the logits [outputs, vocab], which are undefined if it wants none.
  Tensor<B> logits(const CachedPass<B>& pass) const;

 private:
  using Layouts = std::vector<SequenceLayout<B>>;

  struct Layer {
    std::shared_ptr<const detail::DecoderLayer<B>> compute;
    std::size_t layout;  // 0 for the one with no angles, or else 1 + its place among the rotaries
  };

  WeightMatrix<B> make_embedding(std::string_view name, Index rows, const MatrixOptions& how = {});
  std::vector<Layer> make_layers();
  void finish();

  /// A layout with no angles, and then one for each of the rotaries.
  Layouts with_angles(const SequenceLayout<B>& plain, const Tensor<B>& positions, std::span<const Index> lengths) const;

  /// The first layer's input, for positions [sequences or 1, length].
  Tensor<B> embed(const Tensor<B>& ids, const Tensor<B>& positions) const;

  /// What the head multiplies: the `wanted` rows of [sequences * length, width], or all of them. `longest` is the
  /// length that RoPE is scaled for.
  Tensor<B> final_states(const Batch& batch, const Tensor<B>& wanted, Index longest) const;

  Tensor<B> before_head(const Tensor<B>& x) const {
    const double scale = architecture().head.scale;
    return scale == 1 ? norm_(x) : op_.multiply(norm_(x), scale);
  }

  Tensor<B> head_logits(const Tensor<B>& states) const {
    return detail::capped(head_.multiply(states), architecture().head.cap);
  }

  Batch batch_of(std::span<const TokenId> ids) const {
    detail::require(!ids.empty(), "the model needs at least one id to continue");
    detail::check_batch_ids(ids, std::ssize(ids), vocab(), "input", false);
    return {1, std::ssize(ids), {ids.begin(), ids.end()}};
  }

  static Index longest_in(const Batch& batch) {
    return batch.positions.empty() ? batch.length : Index{std::ranges::max(batch.positions)} + 1;
  }

  DecoderConfig config_;
  std::shared_ptr<const ModelSource> source_;
  std::shared_ptr<const Architecture> architecture_ = std::make_shared<const Architecture>(config_.architecture());
  Op<B> op_{this->backend()};
  std::vector<Rotary<B>> rotaries_;
  bool recompute_ = false;

  // In the order of Architecture::tensors.
  WeightMatrix<B> embedding_ = make_embedding(architecture().embedding.name, vocab());
  std::optional<Norm<B>> embedding_norm_ =
      detail::make_norm(this->make(), architecture().base_name, config_.width, architecture().embedding.norm);
  std::vector<Layer> layers_ = make_layers();
  Norm<B> norm_{this->make(), detail::dotted(architecture().base_name, architecture().head.norm.name), config_.width,
                architecture().head.norm};
  WeightMatrix<B> head_ = embedding_;
  std::optional<WeightMatrix<B>> positions_;
};

template <Backend B>
Decoder<B>::Decoder(const DecoderConfig& config) : config_(config.resolved()) {
  finish();
}

template <Backend B>
Decoder<B>::Decoder(const DecoderConfig& config, ModelOptions<B> options, B& backend,
                    std::shared_ptr<const ModelSource> source)
    : Module<B>(std::move(options), backend), config_(config.resolved()), source_(std::move(source)) {
  finish();
}

template <Backend B>
WeightMatrix<B> Decoder<B>::make_embedding(std::string_view name, Index rows, const MatrixOptions& how) {
  return this->make().matrix(detail::dotted(architecture().base_name, name), Role::embedding, {rows, config_.width},
                             how);
}

template <Backend B>
auto Decoder<B>::make_layers() -> std::vector<Layer> {
  const auto layout_for = [&](const std::optional<RopeSpec>& rope) -> std::size_t {
    if (!rope) return 0;
    const std::size_t place = std::ranges::find(rotaries_, *rope, &Rotary<B>::spec) - rotaries_.begin();
    if (place == rotaries_.size()) rotaries_.emplace_back(op_, *rope, this->precision());
    return 1 + place;
  };
  std::vector<Layer> layers;
  for (const LayerSpec& spec : architecture().layers) {
    const Index number = std::ssize(layers);
    const auto* attention = std::get_if<AttentionSpec>(&spec.mixer);
    layers.push_back({std::make_shared<const detail::DecoderLayer<B>>(this->make(), architecture().layer_name(number),
                                                                      config_.width, spec, number),
                      attention != nullptr ? layout_for(attention->rope) : 0});
  }
  return layers;
}

template <Backend B>
void Decoder<B>::finish() {
  const EmbeddingSpec& embedding = architecture().embedding;
  if (!architecture().head.tied)
    head_ = this->make().matrix(std::string(Architecture::head_name), Role::head, embedding_.shape());
  if (embedding.positions > 0)
    positions_ = make_embedding(embedding.positions_name, embedding.positions, {.keeps_floats = true});
  this->make().close();
}

template <Backend B>
std::vector<CacheLayer> Decoder<B>::cache_layers() const {
  std::vector<CacheLayer> states;
  states.reserve(layers_.size());
  for (const Layer& layer : layers_) states.push_back(layer.compute->cache_layer());
  return states;
}

template <Backend B>
auto Decoder<B>::with_angles(const SequenceLayout<B>& plain, const Tensor<B>& positions,
                             std::span<const Index> lengths) const -> Layouts {
  Layouts layouts{plain};
  for (const Rotary<B>& rotary : rotaries_) {
    SequenceLayout<B>& layout = layouts.emplace_back(plain);
    layout.angles = rotary.key_angles(positions, lengths);
    layout.query_angles = rotary.query_angles(positions, layout.angles);
  }
  return layouts;
}

template <Backend B>
Tensor<B> Decoder<B>::embed(const Tensor<B>& ids, const Tensor<B>& positions) const {
  Tensor<B> x = embedding_.rows(ids);
  if (const double scale = architecture().embedding.scale; scale != 1) x = op_.multiply(std::move(x), scale);
  if (positions_) {
    const Index length = positions.shape()[1];
    x = op_.reshape(std::move(x), {length > 0 ? ids.size() / length : positions.shape()[0], length, config_.width});
    x = op_.reshape(op_.add(x, positions_->rows(positions)), {ids.size(), config_.width});
  }
  return embedding_norm_ ? (*embedding_norm_)(x) : x;
}

template <Backend B>
Tensor<B> Decoder<B>::final_states(const Batch& batch, const Tensor<B>& wanted, Index longest) const {
  detail::require(!positions_ || longest_in(batch) <= context(), "the model has learned ", context(),
                  " positions, so it cannot read a sequence of ", longest_in(batch));
  SequenceLayout<B> plain{batch.rows, batch.length};
  if (!batch.positions.empty()) plain.document_positions = op_.upload(batch.positions, {batch.rows, batch.length});
  const Tensor<B> ids = op_.upload(batch.inputs, {std::ssize(batch.inputs)});
  const Tensor<B> positions = plain.document_positions ? plain.document_positions : op_.iota({1, batch.length}, 1);
  const Layouts layouts = with_angles(plain, positions, {&longest, 1});
  Tensor<B> x = embed(ids, positions);
  for (const Layer& layer : layers_) {
    const auto run = [compute = layer.compute, layout = layouts[layer.layout],
                      rows = &layer == &layers_.back() ? wanted : Tensor<B>()](Tensor<B> input) {
      return (*compute)(std::move(input), layout, rows);
    };
    x = recompute_ ? recomputed(x, run) : run(std::move(x));
  }
  return before_head(x);
}

template <Backend B>
Loss<B> Decoder<B>::loss(const Batch& padded) const {
  check_batch(padded, vocab());
  const Batch batch = detail::without_padding<B>(padded);
  const detail::ScoredTokens<B> scored(batch);
  const auto list = [&](const auto& values) { return op_.upload(values, {std::ssize(values)}); };
  // As in transformers, the batch's longest sequence, padding included, sets the frequencies for all.
  const Tensor<B> states =
      final_states(batch, scored.rows.empty() ? Tensor<B>() : list(scored.rows), longest_in(padded));
  return {cross_entropy(head_, states, list(scored.labels), architecture().head.cap), batch.supervised()};
}

template <Backend B>
Tensor<B> Decoder<B>::log_probabilities(const Batch& batch, double temperature) const {
  check_batch(batch, vocab());
  const Tensor<B> states = final_states(batch, {}, longest_in(batch));
  const Tensor<B> labels = op_.upload(batch.labels, {std::ssize(batch.labels)});
  const HeadOptions options{.temperature = temperature, .cap = architecture().head.cap};
  return op_.reshape(quern::log_probabilities(head_, states, labels, options), {batch.rows, batch.length});
}

template <Backend B>
Tensor<B> Decoder<B>::hidden_states(const Batch& batch) const {
  Batch unlabelled = batch;
  unlabelled.labels.assign(batch.inputs.size(), ignored_label);
  check_batch(unlabelled, vocab());
  return op_.reshape(final_states(batch, {}, longest_in(batch)), {batch.rows, batch.length, config_.width});
}

template <Backend B>
Tensor<B> Decoder<B>::logits(std::span<const TokenId> ids) const {
  return head_logits(final_states(batch_of(ids), {}, std::ssize(ids)));
}

template <Backend B>
Tensor<B> Decoder<B>::next_logits(std::span<const TokenId> ids) const {
  const Batch batch = batch_of(ids);
  const Tensor<B> last = op_.upload({static_cast<std::int32_t>(batch.length - 1)}, {1});
  return op_.reshape(head_logits(final_states(batch, last, batch.length)), {vocab()});
}

template <Backend B>
Tensor<B> Decoder<B>::logits(const CachedPass<B>& pass) const {
  pass.check(vocab(), positions_ ? context() : 0);
  const NoGradients no_gradients(this->backend());
  const Layouts layouts = with_angles({.sequences = pass.sequences(), .length = pass.length(), .cache = &pass},
                                      pass.positions(), pass.whole_lengths());
  Tensor<B> x = embed(pass.ids(), pass.positions());
  for (const Layer& layer : std::span(layers_).first(layers_.size() - 1))
    x = (*layer.compute)(std::move(x), layouts[layer.layout], {});
  const Layer& last = layers_.back();
  if (!pass.outputs()) {
    last.compute->remember(x, layouts[last.layout]);
    return {};
  }
  const bool every_row = pass.outputs().size() == pass.ids().size();
  const Tensor<B> wanted = every_row ? Tensor<B>() : pass.outputs();
  return head_logits(before_head((*last.compute)(std::move(x), layouts[last.layout], wanted)));
}

/// The model as it computes now, in weights of its own that do not train.
template <Backend B>
Decoder<B> frozen_copy(const Decoder<B>& model) {
  const auto weights = detail::computed_weights(model);
  const auto copy_of = [&](const std::string& name, const Shape& /*shape*/) {
    return Op<B>(model.backend()).cast(weights.at(name).read(), model.precision());
  };
  return Decoder<B>(model.config(), {.precision = model.precision(), .frozen = true, .weights = copy_of},
                    model.backend(), model.source() ? std::make_shared<ModelSource>(*model.source()) : nullptr);
}

namespace detail {

/// The floats that one of the architecture's tensors stands for, with any adapter's update added.
template <Backend B>
Tensor<B> dense_weights(const Decoder<B>& model, const TensorSpec& tensor) {
  if (tensor.columns > 0) return model.find_matrix(tensor.layer())->dense();
  return std::ranges::find(model.parameters(), tensor.name, &Parameter<B>::name)->master();
}

}  // namespace detail
}  // namespace quern
