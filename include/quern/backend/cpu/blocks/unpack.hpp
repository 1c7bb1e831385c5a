// Unpacking GGUF's blocks in vectors. A layout is a template argument, so every place and shift is a constant.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <utility>

#include "quern/backend/cpu/simd.hpp"
#include "quern/core/dtype.hpp"
#include "quern/io/gguf_blocks.hpp"

namespace QUERN_CPU_NAMESPACE::blocks {

/// The codes in one vector. The layouts interleave runs of 16 and 32, which wider vectors would have to shuffle.
#ifdef __AVX2__
inline constexpr int step = 32;
#else
inline constexpr int step = 16;
#endif
inline constexpr int step_lanes = step / 4;

using Words [[gnu::vector_size(step)]] = std::uint32_t;  // four codes to a lane
using Sums [[gnu::vector_size(step)]] = std::int32_t;
using Reals [[gnu::vector_size(step)]] = float;

template <int Index>
concept LayoutIndex = Index >= 0 && Index < std::ssize(block_layouts);

/// Calls visit(std::integral_constant) for each of 0 .. Count - 1.
template <int Count, std::invocable<std::integral_constant<int, 0>> Visit>
[[gnu::always_inline]] inline void unrolled(const Visit& visit) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (visit(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, Count>());
}

template <OneOf<Words, Reals> Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* bytes) {
  Vector vector;
  std::memcpy(&vector, bytes, sizeof vector);
  return vector;
}

[[gnu::always_inline]] inline float load_half(const std::uint8_t* bytes) {
#ifdef __F16C__
  return _mm_cvtss_f32(_mm_cvtph_ps(_mm_loadu_si16(bytes)));
#else
  return BlockLayout::half_at(bytes);
#endif
}

/// A plane's bits of the codes from `First`, one to a byte.
template <BitPlane Plane, int First>
[[gnu::always_inline]] inline Words plane_bytes(const std::uint8_t* block) {
  const std::uint8_t* bytes = block + Plane.byte_of(First);
  constexpr std::uint32_t mask = 0x01010101U * Plane.mask();
  if constexpr (Plane.run >= step) {
    return load_vector<Words>(bytes) >> Plane.shift_of(First) & mask;
  } else if constexpr (Plane.run == 1) {
    // Each lane takes four consecutive bits, and the product moves them a byte apart.
    static_assert(Plane.bits == 1);
    static constexpr std::uint32_t shifts[] = {0, 4, 8, 12, 16, 20, 24, 28};
    std::uint32_t bits = 0;
    std::memcpy(&bits, bytes, step / 8);
    return ((Words{} + bits) >> load_vector<Words>(shifts) & 15) * 0x00204081U & mask;
  } else {
#ifdef __AVX2__
    static_assert(Plane.run == 16 && Plane.bits == 4);
    const auto both = Words(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
    return both >> Words{0, 0, 0, 0, 4, 4, 4, 4} & mask;
#endif
  }
}

[[gnu::always_inline]] inline Words iq4_levels_of(Words codes) {
#ifdef __AVX2__
  const __m128i table = _mm_loadu_si128(reinterpret_cast<const __m128i*>(iq4_levels.data()));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(codes)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_s8(vld1q_s8(iq4_levels.data()), uint8x16_t(codes)));
#else
  auto bytes = std::bit_cast<std::array<std::int8_t, step>>(codes);
  for (std::int8_t& byte : bytes) byte = iq4_levels[byte];
  return std::bit_cast<Words>(bytes);
#endif
}

/// The codes from `First`, one to a byte. They are signed levels if the layout's `unsigned_zero` is 128.
template <int Layout, int First>
  requires LayoutIndex<Layout>
[[gnu::always_inline]] inline Words load_codes(const std::uint8_t* block) {
  constexpr PackedIntegers codes = block_layouts[Layout].codes;
  Words words = plane_bytes<codes.low, First>(block);
  if constexpr (codes.high.bits > 0) words |= plane_bytes<codes.high, First>(block) << codes.low.bits;
  return block_layouts[Layout].has_level_table() ? iq4_levels_of(words) : words;
}

/// A plane's bits of the numbers from `First`, one to a lane.
template <BitPlane Plane, int First, int BlockBytes>
[[gnu::always_inline]] inline Sums plane_lanes(const std::uint8_t* block) {
  Sums values{};
#ifdef __AVX2__
  constexpr int start = std::min(Plane.first_byte, BlockBytes - 16);  // The load must stay inside the block.
  Sums places{}, shifts{};
  unrolled<step_lanes>([&](auto i) __attribute__((always_inline)) {
    places[i()] = Plane.byte_of(First + i) - start;  // The mask clears what lands in the lane's other bytes.
    shifts[i()] = Plane.shift_of(First + i);
  });
  const __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block + start)));
  values = Sums(_mm256_shuffle_epi8(bytes, __m256i(places))) >> shifts & Plane.mask();
#else
  unrolled<step_lanes>([&](auto i) __attribute__((always_inline)) { values[i()] = Plane.read(block, First + i); });
#endif
  return values;
}

template <PackedIntegers List, int First, int BlockBytes>
[[gnu::always_inline]] inline Reals integer_lanes(const std::uint8_t* block) {
  Sums values = plane_lanes<List.low, First, BlockBytes>(block);
  if constexpr (List.high.bits > 0) values |= plane_lanes<List.high, First, BlockBytes>(block) << List.low.bits;
  return __builtin_convertvector((values ^ List.flip) - List.zero, Reals);
}

template <int Layout>
  requires LayoutIndex<Layout>
[[gnu::always_inline]] inline void load_groups(const std::uint8_t* block, float* scales, float* offsets) {
  constexpr BlockLayout layout = block_layouts[Layout];
  const float scale = load_half(block + layout.scale_at);
  const float offset = layout.offset_sign == 0 ? 0 : load_half(block + layout.offset_at) * layout.offset_sign;
  if constexpr (layout.groups() == 1) {
    *scales = scale;
    *offsets = offset;
  } else {
    unrolled<layout.groups() / step_lanes>([&](auto part) __attribute__((always_inline)) {
      constexpr BlockLayout known = block_layouts[Layout];
      constexpr int first = part * step_lanes;
      const Reals some_scales = integer_lanes<known.group_scales, first, known.bytes>(block) * scale;
      Reals some_offsets{};
      if constexpr (known.offset_sign != 0)
        some_offsets = integer_lanes<known.group_offsets, first, known.bytes>(block) * offset;
      std::memcpy(scales + first, &some_scales, step);
      std::memcpy(offsets + first, &some_offsets, step);
    });
  }
}

/// Up to 256 weights as bytes: a weight is scale * (code - the layout's `unsigned_zero`) + offset.
struct Unpacked {
  static constexpr Index size = 256;
  std::uint8_t codes[size];
  float scales[size / 16], offsets[size / 16];
};

/// Unpacks the whole blocks that hold `count` weights, which is at most Unpacked::size.
template <int Layout>
  requires LayoutIndex<Layout>
void unpack(const std::uint8_t* block, Index count, Unpacked& out) {
  constexpr BlockLayout layout = block_layouts[Layout];
  constexpr std::uint32_t signs = layout.unsigned_zero() == 128 ? 0x80808080U : 0;
  for (Index at = 0; at < count; at += layout.size, block += layout.bytes) {
    load_groups<Layout>(block, out.scales + at / layout.group, out.offsets + at / layout.group);
    unrolled<layout.size / step>([&](auto part) __attribute__((always_inline)) {
      const Words codes = load_codes<Layout, part * step>(block) ^ signs;
      std::memcpy(out.codes + at + part * step, &codes, step);
    });
  }
}

}  // namespace QUERN_CPU_NAMESPACE::blocks
