// Qwen3.5's mixer: a short convolution, the gated delta rule, and a gated norm of each head.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "quern/nn/layers.hpp"
#include "quern/nn/mixers/causal_filter.hpp"

namespace quern {

/// The layer that a GatedDeltaSpec describes, over rows [tokens, width].
template <Backend B>
class GatedDelta : public detail::Mixer<B> {
 public:
  /// `cache_layer` is its place in the model's `cache_layers()`.
  GatedDelta(ParameterFactory<B>& make, const std::string& name, Index width, const GatedDeltaSpec& spec,
             Index cache_layer)
      : spec_(spec),
        cache_layer_(cache_layer),
        step_bias_(make.wide(name + ".dt_bias", Role::bias, first_step_biases(spec.heads))),
        log_rate_(make.wide(name + ".A_log", Role::bias, std::vector<float>(spec.heads, 0))),
        filter_(make, name, spec.filter(), cache_layer),
        gain_(make.wide(name + ".norm.weight", Role::gain, std::vector<float>(spec.value_size, 1))),
        qkv_(make, name, spec.qkv(width)),
        gate_(make, name, spec.gate(width)),
        strength_(make, name, spec.strength(width)),
        step_(make, name, spec.step(width)),
        output_(make, name, spec.output(width)) {}

  CacheLayer cache_layer() const override { return spec_.state(); }

  Tensor<B> mix(const Tensor<B>& x, const SequenceLayout<B>& layout) const override {
    const Op<B> op(x.backend());
    const Tensor<B> heads = op.reshape(recur(x, layout), {x.shape()[0] * spec_.heads, spec_.value_size});
    const Tensor<B> gain = x.dtype() == gain_.value().dtype() ? gain_.value() : op.cast(gain_.value(), x.dtype());
    const Tensor<B> normed = op.rms_norm_batch(heads, gain, spec_.norm_eps);
    const Tensor<B> gate = gate_(x);
    return op.swiglu(gate, op.reshape(normed, gate.shape()));
  }

  Tensor<B> output(const Tensor<B>& mixed, Tensor<B> residual) const override {
    return output_(mixed, std::move(residual));
  }

  void remember(const Tensor<B>& x, const SequenceLayout<B>& layout) const override { recur(x, layout); }

 private:
  /// At first the heads remember for about 3 to 1000 tokens.
  static std::vector<float> first_step_biases(Index heads) {
    std::vector<float> biases(heads);
    for (Index head = 0; head < heads; ++head)
      biases[head] = -1 - 6 * (static_cast<float>(head) + 0.5F) / static_cast<float>(heads);
    return biases;
  }

  Tensor<B> recur(const Tensor<B>& x, const SequenceLayout<B>& layout) const {
    const Op<B> op(x.backend());
    const auto for_each_head = [&](const Linear<B>& projection) {
      return op.reshape(op.cast(projection(x), log_rate_.value().dtype()),
                        {layout.sequences, layout.length, spec_.heads});
    };
    const Tensor<B> qkv = detail::activated(filter_(qkv_(x), layout), spec_.activation);
    const Tensor<B> strengths = op.sigmoid(for_each_head(strength_));
    const Tensor<B> steps = op.softplus(for_each_head(step_) + step_bias_.value());
    const Tensor<B> log_decays = steps * op.negate(op.exp(log_rate_.value()));
    DeltaRuleOptions<B> options{spec_.key_heads, spec_.key_size, layout.document_positions};
    if (layout.cache != nullptr) {
      options.positions = layout.cache->positions();
      options.states = layout.cache->states(cache_layer_, 1);
      options.lengths = layout.cache->lengths();
    }
    return op.gated_delta_rule(qkv, log_decays, strengths, options);
  }

  GatedDeltaSpec spec_;
  Index cache_layer_;
  Parameter<B> step_bias_, log_rate_;
  detail::CausalFilter<B> filter_;
  Parameter<B> gain_;
  Linear<B> qkv_, gate_, strength_, step_, output_;
};

namespace detail {

template <Backend B>
std::shared_ptr<const Mixer<B>> make_mixer(ParameterFactory<B>& make, const std::string& layer, Index width,
                                           const GatedDeltaSpec& spec, Index cache_layer) {
  return std::make_shared<const GatedDelta<B>>(make, dotted(layer, spec.name), width, spec, cache_layer);
}

}  // namespace detail
}  // namespace quern
