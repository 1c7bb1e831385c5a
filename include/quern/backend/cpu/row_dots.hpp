// Dot products of a few rows of floats with rows of any float type, which are widened in registers as they stream from
// memory. Decoding spends its time on these, in its products and in attention.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "quern/backend/cpu/floats.hpp"
#include "quern/backend/cpu/sharing.hpp"
#include "quern/core/dtype.hpp"

namespace QUERN_CPU_NAMESPACE {

/// Within each four lanes, interleaves a and b in runs of `Run`, and adds the upper half of that to the lower.
template <int Run, int... Lane>
[[gnu::always_inline]] inline Floats fold_pair(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr auto source = [](int lane) {
    return lane / 4 * 4 + (Run == 1 ? lane % 4 / 2 : lane % 2) + lane / Run % 2 * int{lanes};
  };
  return Floats(__builtin_shufflevector(a.data, b.data, source(Lane)...)) +
         Floats(__builtin_shufflevector(a.data, b.data, (source(Lane) + 2)...));
}

/// Writes the sum of each vector's lanes. Four together take far fewer shuffles than one by one.
[[gnu::always_inline]] inline void store_four_totals(const Floats (&sums)[4], float* out) {
  constexpr std::make_integer_sequence<int, lanes> all;
  const Floats folded = fold_pair<2>(fold_pair<1>(sums[0], sums[1], all), fold_pair<1>(sums[2], sums[3], all), all);
  const auto add_fours = [&]<int... Part>(std::integer_sequence<int, Part...>) __attribute__((always_inline)) {
    return (... + FourFloats(__builtin_shufflevector(folded.data, folded.data, 4 * Part, 4 * Part + 1, 4 * Part + 2,
                                                     4 * Part + 3)));
  };
  const FourFloats totals = add_fours(std::make_integer_sequence<int, lanes / 4>{});
  std::memcpy(out, &totals, sizeof totals);
}

/// Rows that a kernel reads once, in order.
template <StoredFloat T>
struct StreamedRows {
  const T* data;
  Index stride, count;
  Index ahead;                  ///< How many elements further on a kernel fetches as it reads.
  Index ahead_stride = stride;  ///< between the rows that it fetches

  static constexpr Index line = 64 / sizeof(T);
};

/// The rows of floats that share each load: their sums for four streamed rows, and they, fill 15 of 16 registers.
inline constexpr Index shared_rows = 3;

/// Calls visit(first, size) on nearly equal parts of some rows, with a size up to `shared_rows` as a constant.
template <std::invocable<Index, std::integral_constant<int, 1>> Visit>
[[gnu::always_inline]] inline void for_each_shared_rows(Index count, const Visit& visit) {
  for (Index first = 0; first < count;) {
    const Index left = count - first;
    const Index size = left == 4 ? 2 : std::min(left, shared_rows);
    if (size == 1) visit(first, std::integral_constant<int, 1>());
    if (size == 2) visit(first, std::integral_constant<int, 2>());
    if (size == 3) visit(first, std::integral_constant<int, 3>());
    first += size;
  }
}

/// out[i, j] = x[i] . rows[j], over a depth of whole vectors. It writes each row of `out` up to a multiple of four.
template <int Rows, StoredFloat T>
[[gnu::noinline]] void dot_rows(const float* x, Index depth, const StreamedRows<T>& rows, float* out,
                                Index out_stride) {
  const Index ahead_stride = rows.ahead_stride;
  const T* upcoming = rows.data + rows.ahead;
  for (Index first = 0; first < rows.count; first += 4, upcoming += 4 * ahead_stride) {
    const T* four[4];
#pragma GCC unroll 4
    for (Index j = 0; j < 4; ++j) four[j] = rows.data + std::min(first + j, rows.count - 1) * rows.stride;
    Floats sums[Rows][4] = {};
    for (Index at = 0; at < depth; at += lanes) {
      if ((at & (rows.line - 1)) == 0) {
#pragma GCC unroll 4
        for (Index j = 0; j < 4; ++j) __builtin_prefetch(upcoming + j * ahead_stride + at);
      }
      Floats factors[Rows];
      // Pinned, or g++ loads a factor again for each of its four products.
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) factors[i] = pinned(Floats::load_unaligned(x + i * depth + at));
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Floats streamed = load_widened(four[j] + at);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) sums[i][j] = xsimd::fma(factors[i], streamed, sums[i][j]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) store_four_totals(sums[i], out + i * out_stride + first);
  }
}

/// Asks for the start of a stream, which no kernel has been far enough behind to fetch.
inline void prefetch_bytes(const void* start, Index bytes) {
  keep_prefetches();
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(start) + at);
}

}  // namespace QUERN_CPU_NAMESPACE
