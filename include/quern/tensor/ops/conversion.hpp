// Op's members that change a tensor's type.
#pragma once

#include "quern/tensor/ops/interface.hpp"

namespace quern {
namespace detail {

inline Shape bitcast_shape(const Shape& shape, DType from, DType to) {
  require(from != DType::boolean && to != DType::boolean, "bitcast: ", from, shape, " to ", to,
          ": booleans have no bits to read; use cast");
  if (bits_of(from) == bits_of(to)) return shape;
  require(shape.rank() >= 2, "bitcast: ", from, shape, " to ", to, " changes the width, which needs two axes or more");
  const Index bits = shape[-2] * bits_of(from);
  require(bits % bits_of(to) == 0, "bitcast: ", from, shape, " to ", to,
          " needs the second-last extent to be a multiple of ", bits_of(to) / bits_of(from));
  return shape.with(-2, bits / bits_of(to));
}

}  // namespace detail

template <Backend B>
Tensor<B> Op<B>::cast(const Tensor& x, DType dtype) const {
  check("cast", x);
  Tensor out = empty(x.shape(), dtype);
  run(kernel::Cast{out.array_, input("cast", x)});
  return record("cast", std::move(out), {x}, [](Backward<B>& back) { back.add(0, std::move(back.gradient)); });
}

template <Backend B>
Tensor<B> Op<B>::quantize(const Tensor& x, Rounding rounding) const {
  detail::require(x && is_float(x.dtype()), "quantize: takes floats, not ", x);
  const Array source = input("quantize", x);
  Tensor out = empty(x.shape(), DType::i8);
  run(kernel::Cast{out.array_, source, rounding});
  return out;
}

template <Backend B>
Tensor<B> Op<B>::bitcast(const Tensor& x, DType dtype) const {
  check("bitcast", x);
  Tensor out = empty(detail::bitcast_shape(x.shape(), x.dtype(), dtype), dtype);
  run(kernel::Bitcast{out.array_, input("bitcast", x)});
  return out;
}

template <Backend B>
BitcastView<B> Op<B>::bitcast_view(const Tensor& x, DType dtype) const {
  check("bitcast", x);
  detail::bitcast_shape(x.shape(), x.dtype(), dtype);
  return {x.detached(), dtype};
}

}  // namespace quern
