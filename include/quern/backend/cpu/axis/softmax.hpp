// Softmax and its logarithm along any axis.
#pragma once

#include "quern/backend/cpu/axis/lines.hpp"
#include "quern/tensor/kernels/axis.hpp"

namespace QUERN_CPU_NAMESPACE {

template <StoredFloat T, OneOf<Row, Columns> Lines>
[[gnu::flatten]] void softmax_of(Lines lines, const T* x, T* out, bool log) {
  const auto largest = lines.template total<Total::max>([=](auto vector, Index) {
    prefetch_ahead(x + vector.at);
    return load(vector, x);
  });
  const auto shifted = [&](auto vector, Index slot) { return load(vector, x) - largest[slot]; };
  const bool keeps_powers = std::same_as<T, float> && !log;  // In 16 bits they would be rounded twice.
  auto totals = lines.template total<Total::sum>([&](auto vector, Index slot) {
    const Floats power = bounded_exp(shifted(vector, slot));
    if (keeps_powers) store(vector, out, power);
    return power;
  });
  for (Index slot = 0; slot < lines.slots(); ++slot)
    totals[slot] = log ? xsimd::log(totals[slot]) : divided(1.0F, totals[slot]);
  if (log)
    return lines.each([&](auto vector, Index slot) { store(vector, out, shifted(vector, slot) - totals[slot]); });
  lines.each([&](auto vector, Index slot) {
    store(vector, out, (keeps_powers ? load(vector, out) : bounded_exp(shifted(vector, slot))) * totals[slot]);
  });
}

template <StoredFloat T, OneOf<Row, Columns> Lines>
[[gnu::flatten]] void softmax_gradient_of(Lines lines, const T* gradient, const T* y, T* out, bool log) {
  const auto totals = lines.template total<Total::sum>([=](auto vector, Index) {
    prefetch_ahead(gradient + vector.at);
    prefetch_ahead(y + vector.at);
    return log ? load(vector, gradient) : load(vector, gradient) * load(vector, y);
  });
  lines.each([&](auto vector, Index slot) {
    const Floats own = load(vector, gradient), result = load(vector, y);
    store(vector, out, log ? xsimd::fnma(bounded_exp(result), totals[slot], own) : result * (own - totals[slot]));
  });
}

inline void execute(Context& context, const kernel::Softmax& work) {
  for_each_line(context, work.x, work.axis, [&]<StoredFloat T>(T, auto lines) {
    softmax_of(lines, host_data<T>(work.x), host_data<T>(work.out), work.log);
  });
}

inline void execute(Context& context, const kernel::SoftmaxBackward& work) {
  for_each_line(context, work.y, work.axis, [&]<StoredFloat T>(T, auto lines) {
    softmax_gradient_of(lines, host_data<T>(work.gradient), host_data<T>(work.y), host_data<T>(work.x_gradient),
                        work.log);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
