// Running sums along any axis.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "quern/backend/cpu/axis/lines.hpp"
#include "quern/tensor/kernels/axis.hpp"

namespace QUERN_CPU_NAMESPACE {

/// `step` is 1 or -1. Only one addition in four waits for the total so far.
template <OneOf<float, std::uint32_t> T, OneOf<double, std::uint32_t> Sum>
void sum_along_row(const T* x, T* out, Index count, Index step) {
  Sum total = 0;
  Index at = step > 0 ? 0 : count - 1;
  for (; count >= 4; count -= 4, at += 4 * step) {
    const Sum one = x[at], two = one + x[at + step], three = two + x[at + 2 * step], four = three + x[at + 3 * step];
    out[at] = static_cast<T>(total + one);
    out[at + step] = static_cast<T>(total + two);
    out[at + 2 * step] = static_cast<T>(total + three);
    out[at + 3 * step] = static_cast<T>(total += four);
  }
  for (; count > 0; --count, at += step) out[at] = static_cast<T>(total += x[at]);
}

/// Floats are summed in double, as PyTorch does. Integers are unsigned, so that they wrap.
template <OneOf<float, std::uint32_t> T, OneOf<double, std::uint32_t> Sum>
void running_sums(Context& context, const T* x, T* out, const arrays::AroundAxis& shape, bool from_end) {
  if (shape.inner == 1) {
    return for_each_range(context, shape.outer, items_per_task(shape.extent), [&](Index first, Index last, int) {
      for (Index at = first * shape.extent; at < last * shape.extent; at += shape.extent)
        sum_along_row<T, Sum>(x + at, out + at, shape.extent, from_end ? -1 : 1);
    });
  }
  for_each_strip(context, shape, [=](Columns columns) {
    using Elements = typename arrays::Lanes<T>::Type;
    using Sums = typename arrays::Lanes<Sum>::Type;
    Sums totals[Columns::widest / lanes]{};
    for (Index along = 0; along < columns.extent; ++along) {
      const Index start = columns.first + (from_end ? columns.extent - 1 - along : along) * columns.stride;
      const auto add = [&](Index at, Index count) __attribute__((always_inline)) {
        Elements values{};
        std::memcpy(&values, x + start + at, count * sizeof(T));
        totals[at / lanes] += __builtin_convertvector(values, Sums);
        values = __builtin_convertvector(totals[at / lanes], Elements);
        std::memcpy(out + start + at, &values, count * sizeof(T));
      };
      Index at = 0;
      for (; at + lanes <= columns.width; at += lanes) add(at, lanes);
      if (at < columns.width) add(at, columns.width - at);
    }
  });
}

inline void execute(Context& context, const kernel::CumulativeSum& work) {
  if (work.x.size() == 0) return;
  const arrays::AroundAxis shape(work.x.shape, work.axis);
  if (!is_float(work.x.dtype)) {
    return running_sums<std::uint32_t, std::uint32_t>(context, host_data<std::uint32_t>(work.x),
                                                      host_data<std::uint32_t>(work.out), shape, work.from_end);
  }
  const WideInput x(context, work.x);
  const WideOutput out(context, work.out);
  running_sums<float, double>(context, x.data(), out.data(), shape, work.from_end);
  out.finish();
}

}  // namespace QUERN_CPU_NAMESPACE
