// A learned causal convolution over rows of tokens, with its last inputs in the cache.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "quern/nn/mixers/mixer.hpp"
#include "quern/nn/parameter_factory.hpp"

namespace quern::detail {

/// Its history is the first state of its cache layer.
template <Backend B>
class CausalFilter {
 public:
  CausalFilter(ParameterFactory<B>& make, const std::string& parent, const FilterSpec& spec, Index cache_layer)
      : weight_(make.random(dotted(parent, spec.name) + ".weight", Role::gain, {spec.channels, spec.taps},
                            1 / std::sqrt(spec.taps))),
        cache_layer_(cache_layer) {
    if (spec.bias) bias_ = make.constant(dotted(parent, spec.name) + ".bias", Role::bias, {spec.channels}, 0);
  }

  /// From rows [tokens, channels] to [sequences, length, channels].
  Tensor<B> operator()(Tensor<B> rows, const SequenceLayout<B>& layout) const {
    const Op<B> op(rows.backend());
    const Index past = weight_.shape()[1] - 1;
    const Tensor<B> x = op.reshape(std::move(rows), {layout.sequences, layout.length, weight_.shape()[0]});
    const Tensor<B> bias = bias_ ? bias_->value() : Tensor<B>();
    if (layout.cache == nullptr || past == 0)
      return op.causal_convolution(x, weight_.value(), {bias, layout.document_positions});
    // The positions keep a sequence from seeing its padding, or what its slot held before it.
    const Tensor<B> whole = op.concat({layout.cache->recall(cache_layer_, 0, x.dtype()), x}, 1);
    layout.cache->keep(cache_layer_, 0, op.slice(whole, 1, layout.length, past));
    const Tensor<B> mixed =
        op.causal_convolution(whole, weight_.value(), {bias, op.pad(layout.cache->positions(), 1, past, 0)});
    return op.slice(mixed, 1, past, layout.length);
  }

 private:
  Parameter<B> weight_;
  std::optional<Parameter<B>> bias_;
  Index cache_layer_;
};

}  // namespace quern::detail
