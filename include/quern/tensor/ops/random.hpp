// Op's random tensors and dropout.
#pragma once

#include <cstdint>
#include <limits>

#include "quern/tensor/ops/interface.hpp"

namespace quern {

template <Backend B>
void Op<B>::seed(std::uint64_t seed, std::uint64_t stream) const {
  backend_->random_state().stream = Random(seed).fork(stream);
  backend_->random_state().draws = 0;
}

/// The state for one kernel. It goes to the backend as data, so that a traced step stays the same program.
template <Backend B>
Tensor<B> Op<B>::next_draw(std::string_view name, const Shape& shape) const {
  detail::require(shape.size() <= std::numeric_limits<std::int32_t>::max(), name, ": ", shape,
                  " has too many elements for 32 bits");
  const std::uint64_t key = backend_->random_state().next_key();
  return upload({static_cast<std::uint32_t>(key >> 32), static_cast<std::uint32_t>(key), 0U, 0U}, {4});
}

template <Backend B>
Tensor<B> Op<B>::random(std::string_view name, RandomKind kind, const Shape& shape, DType dtype,
                        double probability) const {
  detail::require(probability >= 0 && probability <= 1, name, ": the probability must be from 0 to 1, not ",
                  probability);
  const Tensor state = next_draw(name, shape);
  Tensor out = empty(shape, dtype);
  run(kernel::RandomFill{kind, out.array_, state.array_, static_cast<float>(probability)});
  return out;
}

template <Backend B>
Tensor<B> Op<B>::dropout(Tensor x, double rate) const {
  check("dropout", x);
  detail::require(is_float(x.dtype()), "dropout: takes floats, not ", x);
  detail::require(rate >= 0 && rate <= 1, "dropout: the rate must be from 0 to 1, not ", rate);
  if (rate == 0 || !is_training()) return x;
  const Tensor state = next_draw("dropout", x.shape());
  return dropped(std::move(x), state, rate);
}

template <Backend B>
Tensor<B> Op<B>::dropped(Tensor x, const Tensor& state, double rate) const {
  Tensor out = reuse(x, x.shape(), x.dtype());
  run(kernel::Dropout{out.array_, input("dropout", x), state.array_, static_cast<float>(rate),
                      rate < 1 ? 1 / (1 - rate) : 0});
  return record("dropout", std::move(out), {x}, [state, rate](Backward<B>& back) {
    back.add(0, back.op.dropped(std::move(back.gradient), state, rate));
  });
}

}  // namespace quern
