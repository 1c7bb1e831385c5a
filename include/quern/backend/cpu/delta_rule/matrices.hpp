// One worker's small matrices, which stay in its cache, and their products.
#pragma once

#include <algorithm>
#include <vector>

#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/gemm/packing.hpp"

namespace QUERN_CPU_NAMESPACE::delta {

/// Tokens in a chunk: whole tiles and whole vectors. A longer one would add to the products within it.
inline constexpr Index chunk_tokens = 48;

struct Matrix {
  float* data = nullptr;
  Index stride = 0;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row) const { return {(*this)[row], stride}; }
  MatrixView view() const { return {data, stride}; }
  MatrixView transposed() const { return view().transposed(); }
};

/// Owns uninitialised matrices. A row can be read up to a whole vector.
class Matrices {
 public:
  explicit Matrices(Context& context) : context_(context) {}

  Matrix make(Index rows, Index columns) {
    const Index stride = (ceil_div(columns, line_floats) | 1) * line_floats;  // odd, to avoid cache-set conflicts
    return {host_data<float>(arrays_.emplace_back(context_.temporary(DType::f32, {rows, stride}))), stride};
  }

 private:
  Context& context_;
  std::vector<Array> arrays_;
};

/// target = factor * source. They may be the same.
inline void set_scaled(float* target, const float* source, float factor, Index count) {
  for_each_vector(count, [=](auto vector) { vector.store(target, vector.load(source) * factor); });
}

inline void add_scaled(float* target, const float* source, float factor, Index count) {
  for_each_vector(count, [=](auto vector) {
    vector.store(target, xsimd::fma(vector.load(source), Floats(factor), vector.load(target)));
  });
}

inline void scale_rows(Matrix target, Matrix source, const float* factors, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) set_scaled(target[row], source[row], factors[row], columns);
}

inline void transpose(Matrix target, Matrix source, Index rows, Index columns) {
  transpose_block(source.data, source.stride, rows, columns, target.data, target.stride);
}

inline void set_product(Matrix c, const MatrixView& a, Matrix b, Index rows, Index columns, Index depth) {
  multiply_small<false>(a, b.data, b.stride, rows, columns, depth, c.data, c.stride);
}

inline void add_product(Matrix c, const MatrixView& a, Matrix b, Index rows, Index columns, Index depth) {
  multiply_small<true>(a, b.data, b.stride, rows, columns, depth, c.data, c.stride);
}

/// A triangular product goes by strips of so many rows, and skips what is zero for a whole strip.
inline constexpr Index strip_rows = 2 * tile_rows;

/// c [count, count] = a b times `decays`, element by element, up to the diagonal, and zeros after it.
inline void set_lower_product(Matrix c, Matrix a, Matrix b, Matrix decays, Index count, Index depth,
                              bool with_diagonal) {
  for (Index first = 0; first < count; first += strip_rows) {
    const Index last = std::min(first + strip_rows, count);
    set_product(c.from(first), a.from(first).view(), b, last - first, round_up(last, lanes), depth);
    for (Index row = first; row < last; ++row) {
      for (Index at = 0; at <= row; at += lanes)
        (Floats::load_aligned(c[row] + at) * Floats::load_aligned(decays[row] + at)).store_aligned(c[row] + at);
      std::fill(c[row] + row + (with_diagonal ? 1 : 0), c[row] + chunk_tokens, 0.0F);
    }
  }
}

/// c += lower b, for a lower triangle [count, count].
inline void add_lower_times(Matrix c, Matrix lower, Matrix b, Index count, Index columns) {
  for (Index first = 0; first < count; first += strip_rows) {
    const Index last = std::min(first + strip_rows, count);
    add_product(c.from(first), lower.from(first).view(), b, last - first, columns, last);
  }
}

/// c += lower^T b.
inline void add_upper_times(Matrix c, Matrix lower, Matrix b, Index count, Index columns) {
  for (Index first = 0; first < count; first += strip_rows) {
    add_product(c.from(first), lower.transposed().from(first, first), b.from(first),
                std::min(strip_rows, count - first), columns, count - first);
  }
}

}  // namespace QUERN_CPU_NAMESPACE::delta
