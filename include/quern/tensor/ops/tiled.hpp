// Quantized matrices in the order of kernel::TiledMatmul, and the products with them.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "quern/tensor/ops/quantized.hpp"

namespace quern::detail {

template <Backend B>
class TiledMatrix {
 public:
  TiledMatrix(const Op<B>& op, const QuantizedMatrix<B>& plain)
      : op_(op), tiles_(weights_input(name, op, plain)), outputs_(tiles_.outputs()) {
    const auto tiled = [&](const Tensor<B>& rows) {
      const Index padding = round_up(outputs_, height) - outputs_;
      return op.optional_input(name,
                               reordered_tiles(op, rows && padding > 0 ? op.pad(rows, 0, 0, padding) : rows, true));
    };
    tiles_ = {tiled(plain.codes), tiled(plain.scales), tiled(plain.offsets), plain.bits, plain.group};
  }

  /// A copy in the plain order.
  QuantizedMatrix<B> plain() const {
    const kernel::QuantizedWeights weights = untiled(op_, tiles_, outputs_);
    return {tensor_of(op_, weights.codes), tensor_of(op_, weights.scales),
            weights.offsets ? tensor_of(op_, weights.offsets) : Tensor<B>(), weights.bits, weights.group};
  }

  /// The rows for a list of ids, in the plain order.
  QuantizedMatrix<B> rows(const Tensor<B>& ids) const {
    const Tensor<B> column = op_.reshape(ids, {ids.size(), 1, 1});
    const Tensor<B> lane = op_.remainder(column, height), tile_start = column - lane;
    const auto picked = [&](const Array& array, Index planes, Index word) {
      if (!array) return Tensor<B>();
      const Index depth = array.shape[1] / word / planes, words = array.size() / word;
      const Tensor<B> places = (tile_start * depth + lane) +
                               (op_.iota({1, depth, 1}, 1) * height + op_.iota({1, 1, planes}, 2) * (words / planes));
      return op_.reshape(op_.embedding(op_.reshape(tensor_of(op_, array), {words, word}), places),
                         array.shape.with(0, ids.size()));
    };
    return {picked(tiles_.codes, kernel::TiledMatmul::planes, 4), picked(tiles_.scales, 1, 1),
            picked(tiles_.offsets, 1, 1), tiles_.bits, tiles_.group};
  }

  /// Whether one kernel can multiply by both.
  bool goes_with(const TiledMatrix& other) const {
    const kernel::QuantizedWeights &a = tiles_, &b = other.tiles_;
    return a.inputs() == b.inputs() && a.bits == b.bits && a.group == b.group && a.zero_code() == b.zero_code() &&
           a.scales.dtype == b.scales.dtype;
  }

  /// x [..., inputs] times the matrix transposed, plus an optional residual. Both have gradients.
  Tensor<B> multiply(const Tensor<B>& x, Tensor<B> residual) const {
    const bool adds_later = residual && (op_.records(x, residual) || residual.dtype() != x.dtype() ||
                                         residual.shape() != x.shape().with(-1, outputs_));
    const TiledMatrix* self = this;
    Tensor<B> y = std::move(multiply_all({&self, 1}, x, adds_later ? Tensor<B>() : residual).front());
    if (op_.records(x)) {
      y = op_.record(name, std::move(y), {x}, [matrix = *this, shape = x.shape()](Backward<B>& back) {
        const Op<B>& op = back.op;
        const Tensor<B> gradient = op.reshape(back.gradient, as_rows(back.gradient.shape()));
        Tensor<B> x_gradient = op.empty(as_rows(shape), gradient.dtype());
        op.run(kernel::QuantizedMatmulBackward{op.input(name, x_gradient), op.input(name, gradient),
                                               untiled(op, matrix.tiles_, matrix.outputs_)});
        back.add(0, op.reshape(std::move(x_gradient), shape));
      });
    }
    return adds_later ? op_.add(std::move(y), std::move(residual)) : y;
  }

  /// The products with matrices that go with one another, in one pass and off the tape. The first gets the `addend`.
  static std::vector<Tensor<B>> multiply_all(std::span<const TiledMatrix* const> matrices, const Tensor<B>& x,
                                             const Tensor<B>& addend = {}) {
    const Op<B>& op = matrices.front()->op_;
    const Index inputs = matrices.front()->tiles_.inputs();
    const auto rows_of = [&](const Tensor<B>& tensor) {
      Array array = op.optional_input(name, tensor);
      if (array) array.shape = as_rows(array.shape);
      return array;
    };
    require(is_float(x.dtype()) && x.rank() >= 1 && x.shape()[-1] == inputs, name, ": the input ", x,
            " must be floats as wide as the weights, which have ", inputs, " inputs");
    kernel::TiledMatmul work{rows_of(x)};
    std::vector<Tensor<B>> results;
    results.reserve(matrices.size());
    work.products.reserve(matrices.size());
    for (const TiledMatrix* matrix : matrices) {
      results.push_back(op.empty(x.shape().with(-1, matrix->outputs_), x.dtype()));
      work.products.push_back({rows_of(results.back()), {}, matrix->tiles_});
    }
    work.products.front().addend = rows_of(addend);
    op.run(work);
    return results;
  }

 private:
  static constexpr std::string_view name = kernel::TiledMatmul::name;
  static constexpr Index height = kernel::TiledMatmul::height;

  Op<B> op_;
  kernel::QuantizedWeights tiles_;
  Index outputs_;
};

}  // namespace quern::detail
