// Vector access to the lines of an array along any axis, so that a kernel is written once for rows and for columns.
// `each` visits the vectors of some lines, with the slot that their totals have.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "quern/backend/cpu/array/view.hpp"
#include "quern/backend/cpu/floats.hpp"

namespace QUERN_CPU_NAMESPACE {

enum class Total : std::uint8_t { sum, max };

template <Total Kind>
inline constexpr float identity_of = Kind == Total::sum ? 0 : -infinity;

template <Total Kind>
[[gnu::always_inline]] inline Floats combined(Floats a, Floats b) {
  return Kind == Total::sum ? a + b : xsimd::max(a, b);
}

/// One line of adjacent elements. Its total is in every lane.
struct Row {
  using Totals = std::array<Floats, 1>;

  template <std::invocable<WholeVector, Index> Body>
  [[gnu::always_inline]] void each(const Body& body) const {
    for_each_vector(extent, [&](auto vector) {
      vector.at += first;
      body(vector, 0);
    });
  }

  template <Total Kind, std::invocable<WholeVector, Index> Term>
  [[gnu::always_inline]] Totals total(const Term& term) const {
    Floats even(identity_of<Kind>), odd = even;  // Two totals hide the latency of each step.
    each([&]<OneOf<WholeVector, PartialVector> Vector>(Vector vector, Index) {
      Floats value = term(vector, 0);
      if constexpr (std::same_as<Vector, PartialVector>) {
        const auto is_real = Floats::batch_bool_type::from_mask((std::uint64_t{1} << vector.count) - 1);
        value = xsimd::select(is_real, value, Floats(identity_of<Kind>));
      }
      even = std::exchange(odd, combined<Kind>(even, value));
    });
    const Floats all = combined<Kind>(even, odd);
    return {Floats(Kind == Total::sum ? xsimd::reduce_add(all) : xsimd::reduce_max(all))};
  }

  static Index slots() { return 1; }

  Index first, extent;
};

/// Neighbouring lines whose elements are `stride` apart. Each has a lane.
struct Columns {
  static constexpr Index widest = 256;  // long enough a read for the processor to prefetch
  using Totals = std::array<Floats, widest / lanes>;

  template <std::invocable<WholeVector, Index> Body>
  [[gnu::always_inline]] void each(const Body& body) const {
    for (Index start = first; start < first + extent * stride; start += stride) {
      for_each_vector(width, [&](auto vector) {
        const Index slot = vector.at / lanes;
        vector.at += start;
        body(vector, slot);
      });
    }
  }

  template <Total Kind, std::invocable<WholeVector, Index> Term>
  [[gnu::always_inline]] Totals total(const Term& term) const {
    Totals totals;
    totals.fill(Floats(identity_of<Kind>));
    each([&](auto vector, Index slot) { totals[slot] = combined<Kind>(totals[slot], term(vector, slot)); });
    return totals;
  }

  Index slots() const { return ceil_div(width, lanes); }

  Index first, extent, stride, width;
};

/// Calls body(columns) in parallel, for an array that has elements after the axis.
template <std::invocable<Columns> Body>
void for_each_strip(Context& context, const arrays::AroundAxis& shape, const Body& body) {
  const Index strips = ceil_div(shape.inner, Columns::widest);
  const Index grain = items_per_task(shape.extent * std::min(shape.inner, Columns::widest));
  for_each_range(context, shape.outer * strips, grain, [&](Index first, Index last, int) {
    for (Index item = first; item < last; ++item) {
      const Index column = item % strips * Columns::widest;
      body(Columns{item / strips * shape.extent * shape.inner + column, shape.extent, shape.inner,
                   std::min(Columns::widest, shape.inner - column)});
    }
  });
}

/// Calls body(zero of the stored type, lines) in parallel, until it has seen all of x's.
template <std::invocable<float, Row> Body>
void for_each_line(Context& context, const Array& x, int axis, const Body& body) {
  if (x.size() == 0) return;
  const arrays::AroundAxis shape(x.shape, axis);
  with_stored_float(x.dtype, [&](StoredFloat auto zero) {
    if (shape.inner > 1) return for_each_strip(context, shape, [&](Columns columns) { body(zero, columns); });
    for_each_range(context, shape.outer, items_per_task(shape.extent), [&](Index first, Index last, int) {
      for (Index row = first; row < last; ++row) body(zero, Row{row * shape.extent, shape.extent});
    });
  });
}

}  // namespace QUERN_CPU_NAMESPACE
