// One layer of a decoder: a mixer and a feed-forward layer, each added to the residual stream.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "quern/models/architecture.hpp"
#include "quern/models/layer_embeddings.hpp"
#include "quern/nn/experts.hpp"
#include "quern/nn/mixers/attention.hpp"
#include "quern/nn/mixers/gated_delta.hpp"
#include "quern/nn/mixers/short_convolution.hpp"

namespace quern::detail {

template <Backend B>
std::optional<Norm<B>> make_norm(ParameterFactory<B>& make, std::string_view parent, Index width,
                                 const std::optional<NormSpec>& spec) {
  if (!spec) return std::nullopt;
  return Norm<B>(make, dotted(parent, spec->name), width, *spec);
}

/// What goes into a layer, or comes out. All but x are undefined in most models.
template <Backend B>
struct LayerFlow {
  static LayerFlow from(const std::vector<Tensor<B>>& all) {
    return {all[0], all[1], {all[2], all[3]}, {all[4], all[5]}};
  }
  std::vector<Tensor<B>> list() const {
    return {x, own_input, shared.keys, shared.values, load.probabilities, load.choices};
  }

  Tensor<B> x{};
  Tensor<B> own_input{};      ///< in: this layer's embedding
  KeysAndValues<B> shared{};  ///< in: an earlier layer's; out: its own, if a later layer needs them
  ExpertLoad<B> load{};       ///< out, if the layout has `counted`
};

template <Backend B>
class DecoderLayer {
 public:
  /// `cache_layer` is the place of its state, or of the keys that it shares, in the model's `cache_layers()`.
  DecoderLayer(ParameterFactory<B>& make, const Architecture& model, Index number, Index cache_layer)
      : spec_(model.layers[number]), lends_keys_(model.lends_keys(number)) {
    // In the order of Architecture::tensors.
    const std::string name = model.layer_name(number);
    const Index width = model.width;
    const auto norm = [&](const std::optional<NormSpec>& spec) { return make_norm(make, name, width, spec); };
    before_mixer_ = norm(spec_.norms.before_mixer);
    mixer_ =
        std::visit([&](const auto& spec) { return make_mixer(make, name, width, spec, cache_layer); }, spec_.mixer);
    after_mixer_ = norm(spec_.norms.after_mixer);
    before_feed_forward_ = norm(spec_.norms.before_feed_forward);
    if (spec_.has_dense_layer())
      feed_forward_.emplace(make, dotted(name, spec_.feed_forward.name), width, spec_.feed_forward);
    if (spec_.experts) experts_.emplace(make, name, width, *spec_.experts);
    if (const auto& beside = spec_.beside_experts)
      beside_ = {norm(beside->after_dense), norm(beside->before_experts), norm(beside->after_experts)};
    after_feed_forward_ = norm(spec_.norms.after_feed_forward);
    if (model.layer_embedding) input_branch_.emplace(make, name, width, *model.layer_embedding);
    if (spec_.output_scale_name.empty()) return;
    output_scale_ = make.constant(dotted(name, spec_.output_scale_name), Role::gain, {1}, 1);
    output_scale_->freeze();
  }

  CacheLayer cache_layer() const { return mixer_->cache_layer(); }

  /// With `wanted`, the result has only those rows, and the others are dropped as soon as they have been of use.
  LayerFlow<B> operator()(LayerFlow<B> in, SequenceLayout<B> layout, const Tensor<B>& wanted) const {
    const Op<B> op(in.x.backend());
    LayerFlow<B> out;
    layout.shared = lends_keys_ ? &out.shared : in.shared.keys ? &in.shared : nullptr;
    Tensor<B> x = std::move(in.x);
    Tensor<B> mixed = layout.paths.tokens ? mixer_->mix_along_paths(normed(before_mixer_, x), layout)
                                          : mixer_->mix(normed(before_mixer_, x), layout);
    const bool drops_late = experts_ && layout.counted;  // Every token counts toward the experts' load.
    for (Tensor<B>* rows : {&x, &mixed, &in.own_input}) {
      if (wanted && *rows && !drops_late) *rows = op.embedding(*rows, wanted);
    }
    // A plain residual is added by the last product, in the same pass.
    x = is_plain(after_mixer_) ? mixer_->output(mixed, std::move(x))
                               : with_branch(std::move(x), mixer_->output(mixed, {}), after_mixer_);
    mixed = {};
    x = with_feed_forward(std::move(x), layout.counted, out.load);
    if (input_branch_) x = op.add((*input_branch_)(x, in.own_input), x);
    if (output_scale_) x = op.multiply(std::move(x), output_scale_->value());
    out.x = wanted && drops_late ? op.embedding(x, wanted) : std::move(x);
    return out;
  }

  /// Only adds the tokens to the layout's cache.
  void remember(const Tensor<B>& x, const SequenceLayout<B>& layout) const {
    mixer_->remember(normed(before_mixer_, x), layout);
  }

 private:
  using OptionalNorm = std::optional<Norm<B>>;

  static Tensor<B> normed(const OptionalNorm& norm, const Tensor<B>& x) { return norm ? (*norm)(x) : x; }

  bool is_plain(const OptionalNorm& norm_after) const { return !norm_after && spec_.residual_scale == 1; }

  Tensor<B> with_branch(Tensor<B> x, Tensor<B> branch, const OptionalNorm& norm_after) const {
    const Op<B> op(x.backend());
    if (norm_after) branch = (*norm_after)(branch);
    if (spec_.residual_scale != 1) branch = op.multiply(std::move(branch), spec_.residual_scale);
    return op.add(std::move(branch), std::move(x));
  }

  Tensor<B> with_feed_forward(Tensor<B> x, const Tensor<B>& counted, ExpertLoad<B>& load) const {
    const Tensor<B> input = normed(before_feed_forward_, x);
    const Routing<B> routing = experts_ ? experts_->route(feed_forward_ ? x : input) : Routing<B>();
    if (experts_ && counted) load = ExpertLoad<B>::of(routing, counted);
    if (experts_ && feed_forward_) {
      const Tensor<B> dense = normed(beside_.after_dense, (*feed_forward_)(input));
      const Tensor<B> sparse = (*experts_)(normed(beside_.before_experts, x), routing);
      return with_branch(std::move(x), dense + normed(beside_.after_experts, sparse), after_feed_forward_);
    }
    const auto branch = [&](Tensor<B> residual) {
      return experts_ ? (*experts_)(input, routing, residual) : (*feed_forward_)(input, std::move(residual));
    };
    return is_plain(after_feed_forward_) ? branch(std::move(x))
                                         : with_branch(std::move(x), branch({}), after_feed_forward_);
  }

  LayerSpec spec_;
  bool lends_keys_;
  OptionalNorm before_mixer_, after_mixer_, before_feed_forward_, after_feed_forward_;
  std::shared_ptr<const Mixer<B>> mixer_;
  std::optional<FeedForward<B>> feed_forward_;
  std::optional<Experts<B>> experts_;
  struct {
    OptionalNorm after_dense, before_experts, after_experts;
  } beside_;
  std::optional<LayerInputBranch<B>> input_branch_;
  std::optional<Parameter<B>> output_scale_;
};

}  // namespace quern::detail
