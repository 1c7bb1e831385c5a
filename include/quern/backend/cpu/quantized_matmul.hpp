// The products with quantized weights. An output's sum is ordered by the shapes alone, on every path.
#pragma once

#include <algorithm>
#include <concepts>

#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/quantized/float_panels.hpp"
#include "quern/backend/cpu/quantized/float_stream.hpp"
#include "quern/backend/cpu/quantized/integer_panels.hpp"
#include "quern/backend/cpu/quantized/integer_stream.hpp"
#include "quern/tensor/kernels/primitives.hpp"
#include "quern/tensor/kernels/quantized.hpp"

namespace QUERN_CPU_NAMESPACE {
namespace quantized {

/// With more rows than these, rearranging the weights costs less than unpacking them again for every few rows.
inline constexpr Index most_streamed_rows = most_exact_rows;

template <int Bits>
  requires CodeWidth<Bits>
void multiply_quantized(Context& context, const QuantizedProduct& product, bool int8_activations) {
  if (!int8_activations) {
    if (product.rows <= most_streamed_rows) return multiply_streaming<Bits>(context, product);
    return multiply_by_panels<Bits>(context, product);
  }
  if (product.rows <= most_streamed_rows) return multiply_rounded_streaming<Bits>(context, product);
  multiply_rounded_by_panels<Bits>(context, product);
}

inline void add_bias(Context& context, const QuantizedProduct& product, const float* bias) {
  for_each_range(context, product.rows, items_per_task(product.outputs), [&](Index first, Index last, int) {
    for (Index row = first; row < last; ++row) {
      float* out = product.out + row * product.outputs;
      for_each_vector(product.outputs, [&](auto vector) { vector.store(out, vector.load(out) + vector.load(bias)); });
    }
  });
}

}  // namespace quantized

// Both kernels are templates only so that a program that never runs them does not compile them.

template <std::same_as<kernel::QuantizedMatmul> Work>
void execute(Context& context, const Work& work) {
  using namespace quantized;
  if (work.out.size() == 0) return;
  const WideInput x(context, work.x);
  const WideOutput out(context, work.out);
  const QuantizedProduct product{out.data(),        x.data(),          WeightView(work.weights),
                                 work.out.shape[0], work.out.shape[1], work.x.shape[1]};
  if (product.inputs == 0) {
    std::fill_n(out.data(), work.out.size(), 0.0F);
  } else {
    (work.weights.bits == 8 ? multiply_quantized<8> : multiply_quantized<4>)(context, product, work.int8_activations);
  }
  if (work.bias) add_bias(context, product, WideInput(context, work.bias).data());
  out.finish();
}

template <std::same_as<kernel::QuantizedMatmulBackward> Work>
void execute(Context& context, const Work& work) {
  using namespace quantized;
  if (work.x_gradient.size() == 0) return;
  const WideInput gradient(context, work.gradient);
  const WideOutput out(context, work.x_gradient);
  const Index outputs = work.weights.outputs();
  const Index inputs = work.weights.inputs();
  const Product product{{gradient.data(), outputs}, {}, {out.data(), inputs}, work.gradient.shape[0], inputs, outputs};
  if (outputs == 0) {
    std::fill_n(out.data(), work.x_gradient.size(), 0.0F);
  } else {
    (work.weights.bits == 8 ? multiply_backward<8> : multiply_backward<4>)(context, product, work.weights);
  }
  out.finish();
}

}  // namespace QUERN_CPU_NAMESPACE
