// Weight matrices that are held in fewer bits than floats.
#pragma once

#include <utility>

#include "quern/tensor/op.hpp"

namespace quern::detail {

/// A matrix [outputs, inputs]. It is an interface, so that a program compiles only the encodings that it can meet.
template <Backend B>
class EncodedMatrix {
 public:
  virtual ~EncodedMatrix() = default;

  virtual Tensor<B> multiply(const Tensor<B>& x, bool int8_activations) const = 0;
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

}  // namespace quern::detail
