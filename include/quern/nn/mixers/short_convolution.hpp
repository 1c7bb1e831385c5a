// LFM2's mixer: a convolution over a few tokens, with a gate before it and one after it.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "quern/nn/layers.hpp"
#include "quern/nn/mixers/causal_filter.hpp"

namespace quern {

/// The layer that a ShortConvolutionSpec describes, over rows [tokens, width].
template <Backend B>
class ShortConvolution : public detail::Mixer<B> {
 public:
  /// `cache_layer` is its place in the model's `cache_layers()`.
  ShortConvolution(ParameterFactory<B>& make, const std::string& name, Index width, const ShortConvolutionSpec& spec,
                   Index cache_layer)
      : state_(spec.state(width)),
        filter_(make, name, spec.filter(width), cache_layer),
        input_(make, name, spec.input(width)),
        output_(make, name, spec.output(width)) {}

  CacheLayer cache_layer() const override { return state_; }

  Tensor<B> mix(const Tensor<B>& x, const SequenceLayout<B>& layout) const override {
    const Op<B> op(x.backend());
    std::vector<Tensor<B>> parts = op.split(input_(x), 1, std::vector(3, x.shape()[1]));
    Tensor<B> filtered = filter_(op.multiply(std::move(parts[0]), std::move(parts[2])), layout);
    return op.multiply(op.reshape(std::move(filtered), x.shape()), std::move(parts[1]));
  }

  Tensor<B> output(const Tensor<B>& mixed, Tensor<B> residual) const override {
    return output_(mixed, std::move(residual));
  }

 private:
  CacheLayer state_;
  detail::CausalFilter<B> filter_;
  Linear<B> input_, output_;
};

namespace detail {

template <Backend B>
std::shared_ptr<const Mixer<B>> make_mixer(ParameterFactory<B>& make, const std::string& layer, Index width,
                                           const ShortConvolutionSpec& spec, Index cache_layer) {
  return std::make_shared<const ShortConvolution<B>>(make, dotted(layer, spec.name), width, spec, cache_layer);
}

}  // namespace detail
}  // namespace quern
