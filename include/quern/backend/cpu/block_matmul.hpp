// The kernels for weights in GGUF's blocks. An output's sum is ordered by the shapes alone, on every path.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <utility>

#include "quern/backend/cpu/blocks/stream.hpp"
#include "quern/backend/cpu/quantized_matmul.hpp"

namespace QUERN_CPU_NAMESPACE {
namespace blocks {

/// All the code that is compiled for each layout.
struct LayoutKernels {
  decltype(&blocks::unpack<0>) unpack;
  decltype(&stream_row<0, 1>) stream_one, stream_two;
};

/// A matrix as plain addresses and sizes.
class BlockView {
 public:
  BlockView(const kernel::BlockWeights& weights, const LayoutKernels* all_kernels)
      : layout(weights.layout()),
        kernels(all_kernels[&layout - block_layouts.data()]),
        outputs(weights.outputs()),
        inputs(weights.inputs()),
        row_bytes(weights.blocks.shape[1]),
        bytes_(host_data<std::uint8_t>(weights.blocks)) {}

  const std::uint8_t* row(Index output) const { return bytes_ + output * row_bytes; }

  /// Calls visit(unpacked, first input, count) over the parts of a row that hold some inputs.
  template <std::invocable<const Unpacked&, Index, Index> Visit>
  void unpack(Index output, Range wanted, const Visit& visit) const {
    Unpacked unpacked;
    for (Index first = wanted.first / layout.size * layout.size; first < wanted.last; first += Unpacked::size) {
      const Index count = std::min(Unpacked::size, wanted.last - first);
      kernels.unpack(row(output) + first / layout.size * layout.bytes, count, unpacked);
      visit(unpacked, first, count);
    }
  }

  /// Writes some of a row's weights, which start and end at multiples of 32.
  void expand(Index output, Range wanted, float* target) const {
    const int shift = layout.group == 16 ? 4 : 5;
    const Ints zero = layout.unsigned_zero();
    unpack(output, wanted, [&](const Unpacked& part, Index first, Index count) {
      for (Index at = std::max<Index>(wanted.first - first, 0); at < count; at += lanes) {
        const quantized::Dequantizer dequantize{part.scales[at >> shift], part.offsets[at >> shift], zero};
        dequantize(quantized::widen_bytes(part.codes + at)).store_unaligned(target + (first + at - wanted.first));
      }
    });
  }

  const BlockLayout& layout;
  LayoutKernels kernels;
  Index outputs, inputs, row_bytes;

 private:
  const std::uint8_t* bytes_;
};

/// A template only so that a program that never reads blocks does not compile their kernels.
template <std::same_as<kernel::BlockWeights> Weights>
BlockView view_of(const Weights& weights) {
  static constexpr auto kernels = []<int... Layouts>(std::integer_sequence<int, Layouts...>) {
    return std::array{LayoutKernels{unpack<Layouts>, stream_row<Layouts, 1>, stream_row<Layouts, 2>}...};
  }(std::make_integer_sequence<int, block_layouts.size()>());
  return {weights, kernels.data()};
}

inline constexpr Index most_streamed_rows = most_exact_rows;

inline void multiply_streaming(Context& context, const BlockView& weights, const float* x, Index rows, float* out) {
  constexpr Index outputs_at_once = 16;
  const Index row_floats = RoundedRow::floats_for(weights.inputs);
  const WarmScratch scratch(context, rows * row_floats);
  const WorkerFloats space = scratch.floats();
  const Index items = ceil_div(weights.outputs, outputs_at_once);
  share_stream(context, items, outputs_at_once * weights.row_bytes, [=](StreamShare& share, int worker) {
    // Each worker rounds the inputs for itself, which is sooner than waiting for another to.
    std::array<RoundedRow, most_streamed_rows> rounded{};
    for (Index row = 0; row < rows; ++row) {
      rounded[row] = RoundedRow::of(x + row * weights.inputs, weights.inputs, weights.layout.group,
                                    space[worker] + row * row_floats);
    }
    for (Index item = 0; share.take(item);) {
      const Index last = std::min((item + 1) * outputs_at_once, weights.outputs);
      for (Index output = item * outputs_at_once; output < last; ++output) {
        for (Index row = 0; row < rows; row += 2) {
          (row + 1 < rows ? weights.kernels.stream_two : weights.kernels.stream_one)(
              weights.row(output), weights.inputs, &rounded[row], out + row * weights.outputs + output,
              weights.outputs);
        }
      }
    }
  });
}

inline void multiply_as_floats(Context& context, const BlockView& weights, const float* x, Index rows, float* out) {
  const Product product{{x, weights.inputs}, {}, {out, weights.outputs}, rows, weights.outputs, weights.inputs};
  multiply_expanded(context, product, [&](int, Range inputs, Range outputs, float* panels) {
    alignas(Floats) float wide[tile_columns * block_depth];
    for (Index column = 0; column < outputs.size(); column += tile_columns) {
      const Index width = std::min(tile_columns, outputs.size() - column);
      for (Index i = 0; i < width; ++i) weights.expand(outputs.first + column + i, inputs, wide + i * inputs.size());
      pack_columns(MatrixView{wide, inputs.size()}.transposed(), inputs.size(), width, panels + column * inputs.size());
    }
  });
}

/// The same weights in groups of 32 with f32 scales and offsets, which the integer kernels for many rows take.
inline kernel::QuantizedWeights regrouped(Context& context, const BlockView& weights) {
  const int bits = weights.layout.codes.bits() == 4 && !weights.layout.has_level_table() ? 4 : 8;
  const Shape groups{weights.outputs, weights.inputs / 32};
  kernel::QuantizedWeights result{context.temporary(DType::u8, groups.with(1, weights.inputs * bits / 8)),
                                  context.temporary(DType::f32, groups), context.temporary(DType::f32, groups), bits,
                                  32};
  const auto zero = static_cast<float>(weights.layout.unsigned_zero());
  for_each_range(context, weights.outputs, items_per_task(weights.inputs), [&](Index first_row, Index last_row, int) {
    auto* codes = host_data<std::uint8_t>(result.codes) + first_row * result.codes.shape[1];
    float* scales = host_data<float>(result.scales) + first_row * groups[1];
    float* offsets = host_data<float>(result.offsets) + first_row * groups[1];
    for (Index output = first_row; output < last_row; ++output) {
      weights.unpack(output, {0, weights.inputs}, [&](const Unpacked& part, Index /*first*/, Index count) {
        for (Index group = 0; group < count / 32; ++group, codes += 4 * Index{bits}) {
          *scales++ = part.scales[group];
          *offsets++ = part.offsets[group] - part.scales[group] * zero;
          if (bits == 8) {
            std::memcpy(codes, part.codes + 32 * group, 32);
            continue;
          }
          std::uint16_t pairs[16];
          std::memcpy(pairs, part.codes + 32 * group, 32);
          for (int i = 0; i < 16; ++i) codes[i] = static_cast<std::uint8_t>(pairs[i] | pairs[i] >> 4);
        }
      });
    }
  });
  return result;
}

}  // namespace blocks

template <std::same_as<kernel::ExpandBlocks> Work>
void execute(Context& context, const Work& work) {
  if (work.out.size() == 0) return;
  const blocks::BlockView weights = blocks::view_of(work.weights);
  for_each_range(context, weights.outputs, items_per_task(weights.inputs), [&](Index first, Index last, int) {
    for (Index output = first; output < last; ++output)
      weights.expand(output, {0, weights.inputs}, host_data<float>(work.out) + output * weights.inputs);
  });
}

template <std::same_as<kernel::BlockMatmul> Work>
void execute(Context& context, const Work& work) {
  if (work.out.size() == 0) return;
  const blocks::BlockView weights = blocks::view_of(work.weights);
  const Index rows = work.x.shape[0];
  const bool streams = work.int8_activations && rows <= blocks::most_streamed_rows;
  constexpr Index most_regrouped = Index{1} << 26;  // A copy of a larger matrix would count in the model's memory.
  if (work.int8_activations && !streams && weights.layout.group == 32 && weights.inputs > 0 &&
      weights.outputs * weights.inputs <= most_regrouped) {
    return execute(context, kernel::QuantizedMatmul{work.out, work.x, blocks::regrouped(context, weights), {}, true});
  }
  const WideInput x(context, work.x);
  const WideOutput out(context, work.out);
  if (weights.inputs == 0) {
    std::fill_n(out.data(), work.out.size(), 0.0F);
  } else {
    (streams ? blocks::multiply_streaming : blocks::multiply_as_floats)(context, weights, x.data(), rows, out.data());
  }
  out.finish();
}

}  // namespace QUERN_CPU_NAMESPACE
