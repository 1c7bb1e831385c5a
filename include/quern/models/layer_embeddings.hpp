// Gemma 4's embeddings for each layer: each token brings every layer an input of its own.
#pragma once

#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "quern/models/architecture.hpp"
#include "quern/nn/layers.hpp"

namespace quern::detail {

/// Makes the inputs of all the layers, from a table and from the token's usual embedding.
template <Backend B>
class LayerEmbeddings {
 public:
  LayerEmbeddings(ParameterFactory<B>& make, const Architecture& model, const LayerEmbeddingSpec& spec)
      : size_(spec.size),
        layers_(std::ssize(model.layers)),
        table_(make.matrix(dotted(model.base_name, spec.table_name), Role::embedding,
                           {model.embedding.vocab, layers_ * size_})),
        projection_(make, std::string(model.base_name), spec.projection(model.width, layers_)),
        norm_(make, dotted(model.base_name, spec.projection_norm().name), size_, spec.projection_norm()) {}

  /// Rows [tokens, size] for each layer.
  std::vector<Tensor<B>> operator()(const Tensor<B>& ids, const Tensor<B>& embedded) const {
    const Op<B> op(ids.backend());
    const Tensor<B> projected = projection_(embedded) / std::sqrt(embedded.shape()[1]);
    const Tensor<B> normed = op.reshape(norm_(op.reshape(projected, {ids.size() * layers_, size_})), projected.shape());
    return op.split((table_.rows(ids) * std::sqrt(size_) + normed) / std::numbers::sqrt2, 1,
                    std::vector(layers_, size_));
  }

 private:
  Index size_, layers_;
  WeightMatrix<B> table_;
  Linear<B> projection_;
  Norm<B> norm_;
};

/// The branch of a layer in which the residual stream gates that layer's input.
template <Backend B>
class LayerInputBranch {
 public:
  LayerInputBranch(ParameterFactory<B>& make, const std::string& layer, Index width, const LayerEmbeddingSpec& spec)
      : activation_(spec.activation),
        gate_(make, layer, spec.gate(width)),
        output_(make, layer, spec.output(width)),
        norm_(make, dotted(layer, spec.output_norm().name), width, spec.output_norm()) {}

  Tensor<B> operator()(const Tensor<B>& x, const Tensor<B>& input) const {
    return norm_(output_(activated(gate_(x), activation_) * input));
  }

 private:
  Activation activation_;
  Linear<B> gate_, output_;
  Norm<B> norm_;
};

}  // namespace quern::detail
