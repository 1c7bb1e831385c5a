// Operations on vectors of bytes that xsimd lacks, for each instruction set. The bytes travel as Ints, four to a lane.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "quern/backend/cpu/simd.hpp"

namespace QUERN_CPU_NAMESPACE::quantized {

inline constexpr Index vector_bytes = 4 * lanes;
inline constexpr Index line_bytes = 64;

inline Ints load_bytes(const void* bytes) {
  Ints vector;
  std::memcpy(&vector.data, bytes, vector_bytes);
  return vector;
}

/// `lanes` unsigned bytes, one to a lane.
inline Ints widen_bytes(const std::uint8_t* bytes) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtepu8_epi32(all_16, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#elif defined(__AVX2__)
  return _mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
#elif defined(__SSE2__) && !defined(__AVX__)
  return _mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_loadu_si32(bytes), _mm_setzero_si128()), _mm_setzero_si128());
#elif defined(__aarch64__)
  std::uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
#else
  alignas(Ints) std::int32_t wide[lanes];
  std::copy_n(bytes, lanes, wide);
  return Ints::load_aligned(wide);
#endif
}

/// For each lane, one of the first four floats of a table, which can be read up to a whole vector.
inline Floats pick_of_four(const float* table, Ints indices) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(all_16, indices, _mm512_loadu_ps(table));
#elif defined(__AVX__)
  const __m128 four = _mm_loadu_ps(table);  // A shuffle within halves is much cheaper than one across them.
  return _mm256_permutevar_ps(_mm256_set_m128(four, four), indices);
#else
  return xsimd::swizzle(Floats::load_unaligned(table), xsimd::bitwise_cast<std::uint32_t>(indices));
#endif
}

/// Narrows 32 values that each fit a byte. `by_parity` puts the even ones before the odd ones.
inline void narrow_bytes(const std::int32_t* values, bool by_parity, std::int8_t* bytes) {
#if defined(__SSE2__)
  const auto* quads = reinterpret_cast<const __m128i*>(values);
  const auto shorts = [&](int i) {
    return _mm_packs_epi32(_mm_loadu_si128(quads + i), _mm_loadu_si128(quads + i + 1));
  };
  const __m128i front = _mm_packs_epi16(shorts(0), shorts(2));
  const __m128i back = _mm_packs_epi16(shorts(4), shorts(6));
  const __m128i low = _mm_set1_epi16(0xFF);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes),
                   by_parity ? _mm_packus_epi16(_mm_and_si128(front, low), _mm_and_si128(back, low)) : front);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes + 16),
                   by_parity ? _mm_packus_epi16(_mm_srli_epi16(front, 8), _mm_srli_epi16(back, 8)) : back);
#else
  for (Index i = 0; i < 32; ++i) bytes[by_parity ? i % 2 * 16 + i / 2 : i] = static_cast<std::int8_t>(values[i]);
#endif
}

template <int Bits>
concept CodeWidth = Bits == 8 || Bits == 4;

// ByteDot<Bits> sums, in each lane, four products of a code and an input in [-127, 127], for up to eight calls of
// `add`. Instruction sets differ in which operand may be signed, so what it multiplies is the code less `code_bias`,
// and codes go through `prepare` first. It starts from a sum that takes the code of zero off, masked by `start_bits`.
// TileDot<Bits> is the same for up to sixteen calls, from a sum of 0, and may need the inputs rounded to suit it.

template <class Dot>
concept DotOfBytes = requires(Dot dot, Ints bytes) { dot.add(bytes, bytes); };

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))

template <int Bits>
  requires CodeWidth<Bits>
struct ByteDot {
  static constexpr bool takes_signed_codes = false;
  static constexpr int code_bias = 0;
  static constexpr int start_bits = -1;
  static Ints prepare(Ints codes) { return codes; }
#if defined(__AVX512VNNI__)
  void add(Ints codes, Ints inputs) { sums = _mm512_dpbusd_epi32(sums, codes, inputs); }
#else
  void add(Ints codes, Ints inputs) { sums = _mm256_dpbusd_avx_epi32(sums, codes, inputs); }
#endif
  Ints total() const { return sums; }

  Ints sums;
};

template <int Bits>
  requires CodeWidth<Bits>
using TileDot = ByteDot<Bits>;

#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))

#if defined(__AVX512BW__)
inline Ints multiply_pairs(Ints unsigned_bytes, Ints bytes) { return _mm512_maddubs_epi16(unsigned_bytes, bytes); }
inline Ints add_pairs(Ints shorts) { return _mm512_madd_epi16(shorts, _mm512_set1_epi16(1)); }
inline Ints with_signs(Ints bytes, Ints signs) {
  return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), bytes);
}
#else
inline Ints multiply_pairs(Ints unsigned_bytes, Ints bytes) { return _mm256_maddubs_epi16(unsigned_bytes, bytes); }
inline Ints add_pairs(Ints shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }
inline Ints with_signs(Ints bytes, Ints signs) { return _mm256_sign_epi8(bytes, signs); }
#endif

/// Pairs of products are summed in 16 bits, where 2 * 255 * 127 would saturate. So 8-bit codes are centred and pass
/// their signs to the inputs: 2 * 128 * 127 fits. At 4 bits all eight steps fit, as 8 * 2 * 15 * 127, and so does the
/// start, with which a sum is at most 32 * 8 * 127.
template <int Bits>
  requires CodeWidth<Bits>
struct ByteDot {
  static constexpr bool takes_signed_codes = Bits == 8;
  static constexpr int code_bias = Bits == 8 ? 128 : 0;
  static constexpr int start_bits = Bits == 8 ? -1 : 0xFFFF;
  static Ints prepare(Ints codes) { return Bits == 8 ? codes ^ ~0x7F7F7F7F : codes; }
  void add(Ints codes, Ints inputs) {
    if constexpr (Bits == 8) {
      const Ints magnitudes = xsimd::bitwise_cast<std::int32_t>(xsimd::abs(xsimd::bitwise_cast<std::int8_t>(codes)));
      sums += add_pairs(multiply_pairs(magnitudes, with_signs(inputs, codes)));
    } else {
      const auto pairs = xsimd::bitwise_cast<std::int16_t>(multiply_pairs(codes, inputs));
      sums = xsimd::bitwise_cast<std::int32_t>(xsimd::bitwise_cast<std::int16_t>(sums) + pairs);
    }
    // Left free to reorder the additions, g++ forms all the products first, and runs out of registers.
    auto kept = sums.data;
    asm("" : "+v"(kept));
    sums = kept;
  }
  Ints total() const { return Bits == 8 ? sums : add_pairs(sums); }

  Ints sums;
};

/// For inputs whose pairs sum to at most 128 in magnitude. Then 255 * 128 fits with no help from the signs, and at 4
/// bits so do sixteen steps, as 16 * 15 * 128.
template <int Bits>
  requires CodeWidth<Bits>
struct TileDot {
  static constexpr int code_bias = 0;
  static constexpr int start_bits = -1;
  static constexpr bool needs_small_pairs = true;
  static Ints prepare(Ints codes) { return codes; }
  void add(Ints codes, Ints inputs) {
    const Ints pairs = multiply_pairs(codes, inputs);
    const auto shorts = xsimd::bitwise_cast<std::int16_t>(sums) + xsimd::bitwise_cast<std::int16_t>(pairs);
    auto kept = (Bits == 8 ? sums + add_pairs(pairs) : xsimd::bitwise_cast<std::int32_t>(shorts)).data;
    asm("" : "+v"(kept));
    sums = kept;
  }
  Ints total() const { return Bits == 8 ? sums : add_pairs(sums); }

  Ints sums;
};

#elif defined(__aarch64__)

template <int Bits>
  requires CodeWidth<Bits>
struct ByteDot {
  static constexpr bool takes_signed_codes = true;
  static constexpr int code_bias = Bits == 8 ? 128 : 0;
  static constexpr int start_bits = -1;
  static Ints prepare(Ints codes) { return Bits == 8 ? codes ^ ~0x7F7F7F7F : codes; }
  void add(Ints codes, Ints inputs) {
    const int8x16_t a = vreinterpretq_s8_s32(codes);
    const int8x16_t b = vreinterpretq_s8_s32(inputs);
#if defined(__ARM_FEATURE_DOTPROD)
    sums = vdotq_s32(sums, a, b);
#else
    sums = vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
  }
  Ints total() const { return sums; }

  Ints sums;
};

template <int Bits>
  requires CodeWidth<Bits>
using TileDot = ByteDot<Bits>;

#else

template <int Bits>
  requires CodeWidth<Bits>
struct ByteDot {
  static constexpr bool takes_signed_codes = false;
  static constexpr int code_bias = 0;
  static constexpr int start_bits = -1;
  static Ints prepare(Ints codes) { return codes; }
  void add(Ints codes, Ints inputs) {
#if defined(__SSE2__) && !defined(__AVX__)
    sums += Ints(_mm_madd_epi16(codes & 0x00FF00FF, _mm_srai_epi16(_mm_slli_epi16(inputs, 8), 8)));
    sums += Ints(_mm_madd_epi16(_mm_srli_epi16(codes, 8), _mm_srai_epi16(inputs, 8)));
#else
#pragma GCC unroll 4
    for (int bit = 0; bit < 32; bit += 8) sums += ((codes >> bit) & 0xFF) * ((inputs << (24 - bit)) >> 24);
#endif
  }
  Ints total() const { return sums; }

  Ints sums;
};

template <int Bits>
  requires CodeWidth<Bits>
using TileDot = ByteDot<Bits>;

#endif

/// A vector of packed codes, ready for ByteDot. At 4 bits, part 0 is the even codes and part 1 the odd ones.
template <int Bits, DotOfBytes Dot = ByteDot<Bits>>
  requires CodeWidth<Bits>
Ints unpack_codes(Ints packed, int part) {
  return Dot::prepare(Bits == 8 ? packed : (part == 0 ? packed : packed >> 4) & 0x0F0F0F0F);
}

}  // namespace QUERN_CPU_NAMESPACE::quantized
