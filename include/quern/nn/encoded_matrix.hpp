// Weight matrices that are held in fewer bits than floats.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "quern/tensor/op.hpp"

namespace quern::detail {

/// A matrix [outputs, inputs]. It is an interface, so that a program compiles only the encodings that it can meet.
template <Backend B>
class EncodedMatrix {
 public:
  virtual ~EncodedMatrix() = default;

  virtual Tensor<B> multiply(const Tensor<B>& x, bool int8_activations) const = 0;
  virtual Tensor<B> multiply_groups(const Tensor<B>& x, const Tensor<B>& sizes, bool int8_activations) const = 0;
  virtual Int8Weights<B> int8_weights() const = 0;
  /// The rows for a list of ids.
  virtual Tensor<B> rows(const Tensor<B>& ids, DType dtype) const = 0;
  virtual Tensor<B> decoded(DType dtype) const = 0;
};

template <Backend B>
class GroupEncoding final : public EncodedMatrix<B> {
 public:
  GroupEncoding(const Op<B>& op, QuantizedMatrix<B> matrix) : op_(op), matrix_(std::move(matrix)) {}

  Tensor<B> multiply(const Tensor<B>& x, bool int8_activations) const override {
    return op_.quantized_matmul_batch(x, matrix_, {.int8_activations = int8_activations});
  }
  Tensor<B> multiply_groups(const Tensor<B>& x, const Tensor<B>& sizes, bool int8_activations) const override {
    return op_.grouped_quantized_linear(x, matrix_, sizes, int8_activations);
  }
  Int8Weights<B> int8_weights() const override { return matrix_; }
  Tensor<B> rows(const Tensor<B>& ids, DType dtype) const override {
    QuantizedMatrix<B> picked = matrix_;
    for (Tensor<B>* part : {&picked.codes, &picked.scales, &picked.offsets}) {
      if (*part) *part = op_.embedding(*part, ids);
    }
    return op_.dequantize_weights(picked, dtype);
  }
  Tensor<B> decoded(DType dtype) const override { return op_.dequantize_weights(matrix_, dtype); }

 private:
  Op<B> op_;
  QuantizedMatrix<B> matrix_;
};

template <Backend B>
class BlockEncoding final : public EncodedMatrix<B> {
 public:
  BlockEncoding(const Op<B>& op, BlockMatrix<B> matrix) : op_(op), matrix_(std::move(matrix)) {}

  Tensor<B> multiply(const Tensor<B>& x, bool int8_activations) const override {
    return op_.block_matmul(x, matrix_, {.int8_activations = int8_activations});
  }
  Tensor<B> multiply_groups(const Tensor<B>& x, const Tensor<B>& sizes, bool int8_activations) const override {
    return op_.grouped_block_linear(x, matrix_, sizes, int8_activations);
  }
  Int8Weights<B> int8_weights() const override {
    return Int8Weights<B>([op = op_, matrix = matrix_] { return op.dequantize_blocks(matrix); });
  }
  Tensor<B> rows(const Tensor<B>& ids, DType dtype) const override {
    return op_.dequantize_blocks({op_.embedding(matrix_.blocks, ids), matrix_.type}, dtype);
  }
  Tensor<B> decoded(DType dtype) const override { return op_.dequantize_blocks(matrix_, dtype); }

 private:
  Op<B> op_;
  BlockMatrix<B> matrix_;
};

/// A matrix whose columns are held in another order. Its blocks span several columns, so the inputs move instead.
template <Backend B>
class ReorderedColumns final : public EncodedMatrix<B> {
 public:
  /// Column i of `held` is column `order[i]` of the matrix.
  ReorderedColumns(const Op<B>& op, std::shared_ptr<const EncodedMatrix<B>> held,
                   const std::vector<std::int32_t>& order)
      : op_(op),
        held_(std::move(held)),
        order_(op.upload(order, {1, std::ssize(order)})),
        places_(op.argsort(order_, 1)) {}

  Tensor<B> multiply(const Tensor<B>& x, bool int8_activations) const override {
    return held_->multiply(picked(x, order_), int8_activations);
  }
  Tensor<B> multiply_groups(const Tensor<B>& x, const Tensor<B>& sizes, bool int8_activations) const override {
    return held_->multiply_groups(picked(x, order_), sizes, int8_activations);
  }
  Int8Weights<B> int8_weights() const override {
    return Int8Weights<B>([copy = *this] { return copy.decoded(DType::f32); });
  }
  Tensor<B> rows(const Tensor<B>& ids, DType dtype) const override { return picked(held_->rows(ids, dtype), places_); }
  Tensor<B> decoded(DType dtype) const override { return picked(held_->decoded(dtype), places_); }

 private:
  Tensor<B> picked(const Tensor<B>& x, const Tensor<B>& columns) const {
    return op_.reshape(op_.take_along_axis(op_.reshape(x, as_rows(x.shape())), columns, 1, {.checked = false}),
                       x.shape());
  }

  Op<B> op_;
  std::shared_ptr<const EncodedMatrix<B>> held_;
  Tensor<B> order_, places_;
};

}  // namespace quern::detail
