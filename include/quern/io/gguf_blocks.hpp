// The types of GGUF's tensors, and where a quantized block keeps each of its numbers. Reading, writing and every kernel
// follow this one table.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/core/half.hpp"

namespace quern {

/// The types of tensor that quern reads, by GGUF's numbers. It writes all but the two IQ types.
enum class GgufType : std::uint8_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q8_0 = 8,
  bf16 = 30,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq4_nl = 20,
  iq4_xs = 23,
};

namespace detail {

/// Some bits of each of a list of numbers. A run of numbers lies in consecutive bytes. The next run takes the next bits
/// of the same bytes, until those are full.
struct BitPlane {
  constexpr BitPlane() = default;
  constexpr BitPlane(int start, int width, int length, int shift = 0)
      : BitPlane(start, width, length, shift, 8 / width, length, 8 / width) {}
  /// Only the scales of Q4_K and Q5_K need the last three.
  constexpr BitPlane(int start, int width, int length, int shift, int runs, int stride, int period)
      : first_byte(start),
        bits(width),
        run(length),
        first_shift(shift),
        runs_per_row(runs),
        row_stride(stride),
        shift_period(period) {}

  int first_byte = 0;
  int bits = 0;  ///< 0 if there is no such plane
  int run = 1;
  int first_shift = 0;
  int runs_per_row = 1, row_stride = 1, shift_period = 1;

  constexpr int byte_of(int i) const { return first_byte + i / run / runs_per_row * row_stride + i % run; }
  constexpr int shift_of(int i) const { return first_shift + i / run % shift_period * bits; }
  constexpr int mask() const { return (1 << bits) - 1; }

  // A plane that is absent has no bytes, and `byte_of` would point outside the block.
  constexpr int read(const std::uint8_t* block, int i) const {
    return bits > 0 ? block[byte_of(i)] >> shift_of(i) & mask() : 0;
  }
  constexpr void write(std::uint8_t* block, int i, int value) const {
    if (bits > 0) block[byte_of(i)] |= static_cast<std::uint8_t>((value & mask()) << shift_of(i));
  }
};

/// A list of small integers: ((low | high << low.bits) ^ flip) - zero. A flip of 128 makes two's complement.
struct PackedIntegers {
  BitPlane low{}, high{};
  int zero = 0, flip = 0;

  constexpr int bits() const { return low.bits + high.bits; }
  constexpr int lowest() const { return -zero; }
  constexpr int highest() const { return (1 << bits()) - 1 - zero; }

  /// 1 if there is no such list.
  constexpr int read(const std::uint8_t* block, int i) const {
    return bits() == 0 ? 1 : ((low.read(block, i) | high.read(block, i) << low.bits) ^ flip) - zero;
  }

  /// The bits must be clear.
  constexpr void write(std::uint8_t* block, int i, int value) const {
    const int stored = (value + zero) ^ flip;
    low.write(block, i, stored);
    high.write(block, i, stored >> low.bits);
  }
};

/// What the codes of IQ4_NL and IQ4_XS stand for.
inline constexpr std::array<std::int8_t, 16> iq4_levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                        1,    13,   25,  38,  53,  69,  89,  113};

/// A weight is its group's scale times its level, plus its group's offset. A group's scale is the block's f16 scale
/// times a small integer, and so is its offset.
struct BlockLayout {
  GgufType type;
  std::string_view name;
  int size, bytes, group;  ///< the weights of a block, its bytes, and the weights of a group
  int scale_at;
  PackedIntegers codes;
  PackedIntegers group_scales{};
  int offset_sign = 0;  ///< 0 if there are no offsets
  int offset_at = 0;
  PackedIntegers group_offsets{};

  constexpr int groups() const { return size / group; }
  constexpr bool has_level_table() const { return type == GgufType::iq4_nl || type == GgufType::iq4_xs; }
  /// What must be added to a level to make an unsigned byte of it.
  constexpr int unsigned_zero() const { return has_level_table() ? 128 : codes.zero; }

  static float half_at(const std::uint8_t* bytes) {
    return static_cast<float>(std::bit_cast<Float16>(static_cast<std::uint16_t>(bytes[0] | bytes[1] << 8)));
  }
  constexpr int level_of(const std::uint8_t* block, int i) const {
    return has_level_table() ? iq4_levels[codes.read(block, i)] : codes.read(block, i);
  }
  float scale_of(const std::uint8_t* block, int which) const {
    return half_at(block + scale_at) * static_cast<float>(group_scales.read(block, which));
  }
  float offset_of(const std::uint8_t* block, int which) const {
    if (offset_sign == 0) return 0;
    return half_at(block + offset_at) * static_cast<float>(offset_sign * group_offsets.read(block, which));
  }
};

// Q4_K and Q5_K pack eight 6-bit scales and eight 6-bit offsets into the 12 bytes from byte 4.
inline constexpr PackedIntegers six_bit_scales{{4, 4, 4, 0, 1, 8, 1}, {4, 2, 4, 4}};
inline constexpr PackedIntegers six_bit_offsets{{8, 4, 4, 0, 1, 4, 2}, {8, 2, 4, 4}};

// clang-format off
inline constexpr std::array<BlockLayout, 12> block_layouts{{
    {GgufType::q4_0,   "Q4_0",   32,  18,  32, 0,   {{2, 4, 16}, {}, 8}},
    {GgufType::q4_1,   "Q4_1",   32,  20,  32, 0,   {{4, 4, 16}}, {}, 1, 2},
    {GgufType::q5_0,   "Q5_0",   32,  22,  32, 0,   {{6, 4, 16}, {2, 1, 1}, 16}},
    {GgufType::q5_1,   "Q5_1",   32,  24,  32, 0,   {{8, 4, 16}, {4, 1, 1}}, {}, 1, 2},
    {GgufType::q8_0,   "Q8_0",   32,  34,  32, 0,   {{2, 8, 32}, {}, 128, 128}},
    {GgufType::q2_k,   "Q2_K",   256, 84,  16, 80,  {{16, 2, 32}}, {{0, 4, 16}}, -1, 82, {{0, 4, 16, 4}}},
    {GgufType::q3_k,   "Q3_K",   256, 110, 16, 108, {{32, 2, 32}, {0, 1, 32}, 4}, {{96, 4, 8}, {104, 2, 4}, 32}},
    {GgufType::q4_k,   "Q4_K",   256, 144, 32, 0,   {{16, 4, 32}}, six_bit_scales, -1, 2, six_bit_offsets},
    {GgufType::q5_k,   "Q5_K",   256, 176, 32, 0,   {{48, 4, 32}, {16, 1, 32}}, six_bit_scales, -1, 2, six_bit_offsets},
    {GgufType::q6_k,   "Q6_K",   256, 210, 16, 208, {{0, 4, 64}, {128, 2, 32}, 32}, {{192, 8, 16}, {}, 128, 128}},
    {GgufType::iq4_nl, "IQ4_NL", 32,  18,  32, 0,   {{2, 4, 16}}},
    {GgufType::iq4_xs, "IQ4_XS", 256, 136, 32, 0,   {{8, 4, 16}}, {{4, 4, 1}, {2, 2, 1}, 32}},
}};
// clang-format on

/// Null for floats.
constexpr const BlockLayout* find_block_layout(GgufType type) {
  for (const BlockLayout& layout : block_layouts) {
    if (layout.type == type) return &layout;
  }
  return nullptr;
}

inline const BlockLayout& block_layout(GgufType type) {
  const BlockLayout* layout = find_block_layout(type);
  if (layout == nullptr) fail("GGUF's type ", static_cast<int>(type), " is not one of quantized blocks");
  return *layout;
}

}  // namespace detail
}  // namespace quern
