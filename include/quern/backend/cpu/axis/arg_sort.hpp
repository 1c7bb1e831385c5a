// Sorting, and the first few of a sorted order. Each element becomes an i32 key that rises in the wanted order.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>
#include <utility>

#include "quern/backend/cpu/array/transpose.hpp"
#include "quern/backend/cpu/floats.hpp"
#include "quern/tensor/kernels/axis.hpp"

namespace QUERN_CPU_NAMESPACE::sorting {

inline constexpr std::int32_t last_key = std::numeric_limits<std::int32_t>::max();

/// A row of f32 or i32.
struct Keys {
  /// Lanes past the row's end have keys too, which the caller must ignore.
  template <OneOf<WholeVector, PartialVector> Vector>
  [[gnu::always_inline]] Ints operator()(Vector vector) const {
    const Floats values = vector.load(row);
    Ints keys = std::bit_cast<Ints>(values);
    if (are_floats) {
      const Ints magnitude = keys & last_key;
      keys = xsimd::select(keys < 0, 0 - magnitude, magnitude);
      keys = xsimd::select(magnitude > std::bit_cast<std::int32_t>(infinity), Ints(last_key), keys);
    }
    return keys ^ flip;
  }

  /// `keys` must have room for whole vectors.
  void copy_to(std::int32_t* keys) const {
    for_each_vector(count, [&](auto vector) { (*this)(vector).store_unaligned(keys + vector.at); });
  }

  const float* row;
  Index count;
  bool are_floats;
  std::int32_t flip;  // all ones for a descending order
};

/// A key above its index, so that equal keys keep their order.
using Entry = std::uint64_t;
inline Entry entry_of(std::int32_t key, Index index) {
  return Entry{static_cast<std::uint32_t>(key) ^ arrays::sign_bit} << 32 | static_cast<Entry>(index);
}
inline std::int32_t key_of(Entry entry) { return static_cast<std::int32_t>((entry >> 32) ^ arrays::sign_bit); }

inline void write_indices(const Entry* entries, Index count, std::int32_t* out) {
  std::transform(entries, entries + count, out, [](Entry entry) { return static_cast<std::int32_t>(entry); });
}

inline constexpr Index longest_counted = 128;

/// An element's place is the count of those that come before it. For a short row that is quick, having no branch.
inline void by_counting(const Keys& source, Index wanted, std::int32_t* out) {
  alignas(Ints) std::int32_t keys[longest_counted], places[lanes];
  source.copy_to(keys);
  std::iota(places, places + lanes, 0);
  const Ints lane = Ints::load_aligned(places);
  std::int32_t order[longest_counted];
  for (Index at = 0; at < source.count; at += lanes) {
    const Ints own = Ints::load_aligned(keys + at);
    const Index end = std::min(at + lanes, source.count);
    Ints before(0);
    for (Index other = 0; other < at; ++other) before = xsimd::incr_if(before, own >= keys[other]);
    for (Index other = at; other < end; ++other) {
      const auto wins_a_tie = (own == keys[other]) & (lane > static_cast<std::int32_t>(other - at));
      before = xsimd::incr_if(before, (own > keys[other]) | wins_a_tie);
    }
    for (Index other = end; other < source.count; ++other) before = xsimd::incr_if(before, own > keys[other]);
    before.store_aligned(places);
    for (Index i = at; i < end; ++i) order[places[i - at]] = static_cast<std::int32_t>(i);
  }
  std::copy_n(order, wanted, out);
}

inline constexpr Index longest_selected = 512;

/// A pass for each element that is wanted, as when a token picks its experts. Taken elements get the last key, so it
/// returns false if a wanted one has that key itself.
inline bool by_selection(const Keys& source, Index wanted, std::int32_t* out) {
  alignas(Ints) std::int32_t keys[longest_selected];
  source.copy_to(keys);
  const Index padded = round_up(source.count, lanes);
  std::fill(keys + source.count, keys + padded, last_key);
  std::int32_t places[lanes];
  std::iota(places, places + lanes, 0);
  const Ints lane = Ints::load_unaligned(places);
  Ints taken(-1);
  for (Index pick = 0; pick < wanted; ++pick) {
    Ints least(last_key), first(0), place = lane;
    for (Index at = 0; at < padded; at += lanes, place += static_cast<std::int32_t>(lanes)) {
      const Ints own = xsimd::select(place == taken, Ints(last_key), Ints::load_aligned(keys + at));
      own.store_aligned(keys + at);
      first = xsimd::select(own < least, place, first);
      least = xsimd::min(least, own);
    }
    const std::int32_t best = xsimd::reduce_min(least);
    if (best == last_key) return false;
    taken = out[pick] = xsimd::reduce_min(xsimd::select(least == best, first, Ints(last_key)));
  }
  return true;
}

/// One pass, which keeps the first place of each lane's least key.
inline std::int32_t first_of(const Keys& keys) {
  Ints least(last_key), starts(0);
  for_each_vector(keys.count, [&]<OneOf<WholeVector, PartialVector> Vector>(Vector vector) {
    prefetch_ahead(keys.row + vector.at);
    const Ints own = keys(vector);
    auto wins = own < least;
    if constexpr (std::same_as<Vector, PartialVector>)
      wins = wins & Ints::batch_bool_type::from_mask((std::uint64_t{1} << vector.count) - 1);
    least = xsimd::select(wins, own, least);
    starts = xsimd::select(wins, Ints(static_cast<std::int32_t>(vector.at)), starts);
  });
  alignas(Ints) std::int32_t lane_keys[lanes], lane_starts[lanes];
  least.store_aligned(lane_keys);
  starts.store_aligned(lane_starts);
  Entry best = entry_of(lane_keys[0], lane_starts[0]);
  for (Index lane = 1; lane < lanes; ++lane) best = std::min(best, entry_of(lane_keys[lane], lane_starts[lane] + lane));
  return static_cast<std::int32_t>(best);
}

/// Collects the elements that beat the worst of the best so far, which soon leaves out whole vectors.
inline void by_filtering(const Keys& keys, Index wanted, Entry* kept, std::int32_t* out) {
  Index count = 0;
  std::int32_t limit = last_key;
  std::uint64_t forced = (std::uint64_t{1} << lanes) - 1;  // until there is a limit
  for_each_vector(keys.count, [&]<OneOf<WholeVector, PartialVector> Vector>(Vector vector) {
    prefetch_ahead(keys.row + vector.at);
    const Ints own = keys(vector);
    std::uint64_t passed = (own < limit).mask() | forced;
    if constexpr (std::same_as<Vector, PartialVector>) passed &= (std::uint64_t{1} << vector.count) - 1;
    if (passed == 0) return;
    alignas(Ints) std::int32_t lane_keys[lanes];
    own.store_aligned(lane_keys);
    for (; passed != 0; passed &= passed - 1)
      kept[count++] = entry_of(lane_keys[std::countr_zero(passed)], vector.at + std::countr_zero(passed));
    if (count < 2 * wanted) return;
    std::nth_element(kept, kept + wanted - 1, kept + count);
    count = wanted;
    limit = key_of(kept[wanted - 1]);
    forced = 0;
  });
  std::nth_element(kept, kept + wanted - 1, kept + count);
  std::sort(kept, kept + wanted);
  write_indices(kept, wanted, out);
}

/// A radix sort by bytes, the lowest first. `memory` holds twice the row's entries.
inline void by_radix(const Keys& source, Index wanted, Entry* memory, std::int32_t* out) {
  Entry *entries = memory, *spare = memory + source.count;
  std::array<std::array<std::uint32_t, 256>, 4> counts{};
  const auto digit = [](Entry entry, int pass) { return (entry >> (32 + 8 * pass)) & 0xFFU; };
  for_each_vector(source.count, [&](auto vector) {
    alignas(Ints) std::int32_t keys[lanes];
    source(vector).store_aligned(keys);
    for (Index at = vector.at; at < std::min(vector.at + lanes, source.count); ++at) {
      const Entry entry = entries[at] = entry_of(keys[at - vector.at], at);
#pragma GCC unroll 4
      for (int pass = 0; pass < 4; ++pass) ++counts[pass][digit(entry, pass)];
    }
  });
  for (int pass = 0; pass < 4; ++pass) {
    auto& places = counts[pass];
    if (places[digit(entries[0], pass)] == source.count) continue;  // All have this byte, as bf16's low ones do.
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (Index at = 0; at < source.count; ++at) spare[places[digit(entries[at], pass)]++] = entries[at];
    std::swap(entries, spare);
  }
  write_indices(entries, wanted, out);
}

}  // namespace QUERN_CPU_NAMESPACE::sorting

namespace QUERN_CPU_NAMESPACE {

inline void execute(Context& context, const kernel::ArgSort& work) {
  if (work.out.size() == 0) return;
  const arrays::AroundAxis shape(work.x.shape, work.axis);
  const Index count = shape.extent, wanted = work.out.shape[work.axis], rows = shape.outer * shape.inner;
  const bool are_floats = is_float(work.x.dtype);
  Array x = shape.inner > 1 ? arrays::transposed(context, work.x, shape.outer, count, shape.inner) : work.x;
  if (are_floats) x = WideInput(context, x).array();
  const Array places = shape.inner > 1 ? context.temporary(DType::i32, {shape.outer, shape.inner, wanted}) : work.out;
  const bool filters = wanted <= count / 32;
  const bool selects = wanted > 1 && wanted <= std::min<Index>(count / 4, 16) && count <= sorting::longest_selected;
  const Index entries = filters ? 2 * wanted + lanes : 2 * count;
  const Scratch memory(context, 2 * entries, rows == 1 ? 1 : context.threads.size());
  for_each_range(context, rows, items_per_task(count), [&](Index first, Index last, int worker) {
    auto* own = reinterpret_cast<sorting::Entry*>(memory[worker]);
    for (Index row = first; row < last; ++row) {
      const sorting::Keys keys{host_data<float>(x) + row * count, count, are_floats, work.descending ? -1 : 0};
      std::int32_t* out = host_data<std::int32_t>(places) + row * wanted;
      if (selects && sorting::by_selection(keys, wanted, out)) continue;
      if (wanted == 1) {
        *out = sorting::first_of(keys);
      } else if (count <= sorting::longest_counted) {
        sorting::by_counting(keys, wanted, out);
      } else {
        (filters ? sorting::by_filtering : sorting::by_radix)(keys, wanted, own, out);
      }
    }
  });
  if (shape.inner == 1) return;
  const Array out{work.out.buffer, DType::i32, {shape.outer, wanted, shape.inner}};
  arrays::execute(context, kernel::Transpose{out, places, {0, 2, 1}});
}

}  // namespace QUERN_CPU_NAMESPACE
