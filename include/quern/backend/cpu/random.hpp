// Random tensors and dropout. Each lane runs Threefry on a counter of its own.
#pragma once

#include <bit>
#include <cstdint>
#include <numbers>

#include "quern/backend/cpu/array/drivers.hpp"
#include "quern/backend/cpu/array/math.hpp"
#include "quern/core/threefry.hpp"
#include "quern/tensor/kernels/random.hpp"

namespace QUERN_CPU_NAMESPACE {

[[gnu::always_inline]] inline Floats as_uniform(arrays::Words words) {
  return xsimd::to_float(std::bit_cast<Ints>(words >> 8)) * 0x1p-24F;
}

/// Fills a block of a Map. `shape(even, odd)` may change the words of each pair of elements, and then each output
/// vector is result(its words, its byte offset).
template <std::invocable<arrays::Words&, arrays::Words&> Shaper, std::invocable<arrays::Words, Index> Result>
[[gnu::flatten]] void draw_block(const arrays::Map::Step& step, const Array& state, Shaper shape, Result result) {
  using arrays::Words;
  using WordLanes = arrays::Lanes<std::uint32_t>::Type;  // on which the compiler recognises a rotation
  const auto* words = host_data<std::uint32_t>(state);
  const std::uint32_t key0 = words[0], key1 = words[1], high = words[3];
  WordLanes counters{};
  for (Index lane = 0; lane < lanes; ++lane)
    counters[lane] = words[2] + static_cast<std::uint32_t>(step.first / 2 + lane);
  std::byte* output = step.output;
  constexpr Index width = sizeof(Words);
  for (Index at = 0, bytes = step.count * arrays::word_bytes; at < bytes; at += 2 * width) {
    WordLanes first = counters, second = WordLanes{} + high;
    threefry::encrypt(first, second, key0, key1);
    auto even = std::bit_cast<Words>(first), odd = std::bit_cast<Words>(second);
    shape(even, odd);
    arrays::store(output + at, result(xsimd::zip_lo(even, odd), at));
    if (at + width < bytes) arrays::store(output + at + width, result(xsimd::zip_hi(even, odd), at + width));
    counters += static_cast<std::uint32_t>(lanes);
  }
}

/// The Box-Muller transform. With a half turn taken off, the angle is within pi / 2.
[[gnu::always_inline]] inline void make_normal(arrays::Words& even, arrays::Words& odd) {
  const Floats radius = square_root(-2.0F * xsimd::log(1.0F - as_uniform(even)));
  const Floats turns = as_uniform(odd) - 0.5F;
  const auto is_far = xsimd::abs(turns) > Floats(0.25F);
  const Floats angle =
      xsimd::select(is_far, turns - (arrays::sign_of(turns) | Floats(0.5F)), turns) * (2 * std::numbers::pi_v<float>);
  const Floats square = angle * angle, scale = xsimd::select(is_far, -radius, radius);
  const Floats cos =
      arrays::polynomial(square, 1.0F / 479001600, -1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F);
  const Floats sin =
      angle * arrays::polynomial(square, -1.0F / 39916800, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6, 1.0F);
  even = std::bit_cast<arrays::Words>(scale * cos);
  odd = std::bit_cast<arrays::Words>(scale * sin);
}

inline constexpr auto unshaped = [](arrays::Words&, arrays::Words&) {};

inline void execute(Context& context, const kernel::RandomFill& work) {
  using arrays::Words;
  using Kind = kernel::RandomFill::Kind;
  arrays::Map(context, work.out, work.out.dtype, {})([&](const arrays::Map::Step* step) {
    const auto as_drawn = [](Words words, Index) { return words; };
    const auto as_flag = [probability = Floats(work.probability)](Words words, Index) {
      return xsimd::select(as_uniform(words) < probability, std::bit_cast<Floats>(Words(1U)), Floats(0.0F));
    };
    switch (work.kind) {
      case Kind::bits: return draw_block(*step, work.state, unshaped, as_drawn);
      case Kind::uniform:
        return draw_block(*step, work.state, unshaped, [](Words words, Index) { return as_uniform(words); });
      case Kind::normal:
        return draw_block(*step, work.state, [](Words& even, Words& odd) { make_normal(even, odd); }, as_drawn);
      default: return draw_block(*step, work.state, unshaped, as_flag);
    }
  });
}

inline void execute(Context& context, const kernel::Dropout& work) {
  const arrays::View inputs[]{arrays::View(work.x)};
  arrays::Map(context, work.out, work.out.dtype, inputs)([&](const arrays::Map::Step* step) {
    const auto dropped = [x = step->inputs[0], rate = work.rate, scale = static_cast<float>(work.scale)](
                             arrays::Words words, Index at) {
      return xsimd::select(as_uniform(words) < Floats(rate), Floats(0.0F), arrays::load_next<Floats>(x + at) * scale);
    };
    draw_block(*step, work.state, unshaped, dropped);
  });
}

}  // namespace QUERN_CPU_NAMESPACE
