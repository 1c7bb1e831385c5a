// Random tensors and dropout, composed of primitives.
#pragma once

#include <array>
#include <numbers>

#include "quern/core/threefry.hpp"
#include "quern/tensor/fallbacks/support.hpp"
#include "quern/tensor/ops/elementwise.hpp"

namespace quern {
namespace detail {

/// Two columns [pairs, 1], for the even and the odd elements.
template <Backend B>
using ColumnPair = std::array<Tensor<B>, 2>;

/// threefry::encrypt, on tensors.
template <Backend B>
ColumnPair<B> random_words(const Op<B>& op, const Array& state, Index count) {
  const auto word = [&](Index at) { return op.slice(tensor_of(op, state), 0, at, 1); };
  std::array<Tensor<B>, 3> keys{word(0), word(1)};
  keys[2] = op.bit_xor(op.bit_xor(keys[0], keys[1]), threefry::key_parity);
  Tensor<B> first = op.iota({ceil_div(count, 2), 1}, 0, DType::u32) + (word(2) + keys[0]);
  Tensor<B> second = word(3) + keys[1];
  for (int round = 0; round < threefry::rounds; ++round) {
    const int rotation = threefry::rotations[round % 8];
    first = std::move(first) + second;
    second =
        op.bit_xor(op.bit_or(op.shift_left(second, rotation), op.shift_right_logical(second, 32 - rotation)), first);
    if (round % 4 != 3) continue;
    const int injection = round / 4 + 1;
    first = std::move(first) + keys[injection % 3];
    second = std::move(second) + (keys[(injection + 1) % 3] + injection);
  }
  return {first, second};
}

template <Backend B>
Tensor<B> in_turn(const Op<B>& op, const ColumnPair<B>& pair, const Shape& shape) {
  const Tensor<B> all = op.reshape(op.concat({pair[0], pair[1]}, 1), {2 * pair[0].size()});
  return op.reshape(all.size() == shape.size() ? all : op.slice(all, 0, 0, shape.size()), shape);
}

template <Backend B>
Tensor<B> as_uniform(const Op<B>& op, const Tensor<B>& words) {
  return op.cast(op.shift_right_logical(words, 8), DType::f32) * 0x1p-24;
}

}  // namespace detail

namespace kernel {

template <Backend B>
void fallback(const Op<B>& op, const RandomFill& work) {
  using Kind = RandomFill::Kind;
  detail::ColumnPair<B> pair = detail::random_words(op, work.state, work.out.size());
  if (work.kind != Kind::bits) pair = {detail::as_uniform(op, pair[0]), detail::as_uniform(op, pair[1])};
  if (work.kind == Kind::normal) {
    const Tensor<B> radius = op.sqrt(-2 * op.log(1 - pair[0])), angle = (pair[1] - 0.5) * (2 * std::numbers::pi);
    pair = {radius * op.cos(angle), radius * op.sin(angle)};
  }
  const Tensor<B> values = detail::in_turn(op, pair, work.out.shape);
  detail::store(op, work.out, work.kind == Kind::bernoulli ? op.less(values, work.probability) : values);
}

template <Backend B>
void fallback(const Op<B>& op, const Dropout& work) {
  const Tensor<B> words = detail::in_turn(op, detail::random_words(op, work.state, work.x.size()), work.x.shape);
  const Tensor<B> is_dropped = detail::as_uniform(op, words) < work.rate;
  detail::store(op, work.out, op.select(is_dropped, 0, detail::widened(op, work.x) * work.scale));
}

}  // namespace kernel
}  // namespace quern
