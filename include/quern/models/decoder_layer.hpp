// One layer of a decoder: a mixer and a feed-forward layer, each added to the residual stream.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "quern/models/architecture.hpp"
#include "quern/nn/mixers/attention.hpp"

namespace quern::detail {

template <Backend B>
std::optional<Norm<B>> make_norm(ParameterFactory<B>& make, std::string_view parent, Index width,
                                 const std::optional<NormSpec>& spec) {
  if (!spec) return std::nullopt;
  return Norm<B>(make, dotted(parent, spec->name), width, *spec);
}

template <Backend B>
class DecoderLayer {
 public:
  DecoderLayer(ParameterFactory<B>& make, const std::string& name, Index width, const LayerSpec& spec, Index number)
      : before_mixer_(make_norm(make, name, width, spec.norms.before_mixer)),
        mixer_(std::visit([&](const auto& mixer) { return make_mixer(make, name, width, mixer, number); }, spec.mixer)),
        after_mixer_(make_norm(make, name, width, spec.norms.after_mixer)),
        before_feed_forward_(make_norm(make, name, width, spec.norms.before_feed_forward)),
        feed_forward_(make, dotted(name, spec.feed_forward.name), width, spec.feed_forward),
        after_feed_forward_(make_norm(make, name, width, spec.norms.after_feed_forward)),
        residual_scale_(spec.residual_scale) {}

  CacheLayer cache_layer() const { return mixer_->cache_layer(); }

  /// With `wanted`, the result has only those rows, and the others are dropped as soon as the mixer has seen them.
  Tensor<B> operator()(Tensor<B> x, const SequenceLayout<B>& layout, const Tensor<B>& wanted) const {
    Tensor<B> mixed = mixer_->mix(normed(before_mixer_, x), layout);
    if (wanted) {
      for (Tensor<B>* rows : {&x, &mixed}) *rows = Op<B>(wanted.backend()).embedding(*rows, wanted);
    }
    // A plain residual is added by the last product, in the same pass.
    x = is_plain(after_mixer_) ? mixer_->output(mixed, std::move(x))
                               : with_branch(std::move(x), mixer_->output(mixed, {}), after_mixer_);
    const Tensor<B> input = normed(before_feed_forward_, x);
    return is_plain(after_feed_forward_) ? feed_forward_(input, std::move(x))
                                         : with_branch(std::move(x), feed_forward_(input), after_feed_forward_);
  }

  /// Only adds the tokens to the layout's cache.
  void remember(const Tensor<B>& x, const SequenceLayout<B>& layout) const {
    mixer_->remember(normed(before_mixer_, x), layout);
  }

 private:
  static Tensor<B> normed(const std::optional<Norm<B>>& norm, const Tensor<B>& x) { return norm ? (*norm)(x) : x; }

  bool is_plain(const std::optional<Norm<B>>& norm_after) const { return !norm_after && residual_scale_ == 1; }

  Tensor<B> with_branch(Tensor<B> x, Tensor<B> branch, const std::optional<Norm<B>>& norm_after) const {
    const Op<B> op(x.backend());
    if (norm_after) branch = (*norm_after)(branch);
    if (residual_scale_ != 1) branch = op.multiply(std::move(branch), residual_scale_);
    return op.add(std::move(branch), std::move(x));
  }

  // In the order of Architecture::tensors.
  std::optional<Norm<B>> before_mixer_;
  std::shared_ptr<const Mixer<B>> mixer_;
  std::optional<Norm<B>> after_mixer_, before_feed_forward_;
  FeedForward<B> feed_forward_;
  std::optional<Norm<B>> after_feed_forward_;
  double residual_scale_;
};

}  // namespace quern::detail
