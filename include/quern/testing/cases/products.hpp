// Cases for the matrix products, plain and quantized.
#pragma once

#include "quern/tensor/ops/tiled.hpp"
#include "quern/testing/cases/table.hpp"

namespace quern::detail::conformance {

struct ProductSize {
  Index rows, columns, depth;
  bool quick = false;
};

[[gnu::cold]] inline void add_matmul_cases(Table& table, const ProductSize& size, DType dtype) {
  for (const int variant : {0, 1, 2, 3}) {
    const bool flip_a = variant / 2 == 1;
    const bool flip_b = variant % 2 == 1;
    const std::string name = message("matmul", when(flip_a, " transpose_a"), when(flip_b, " transpose_b"));
    const Shape a = flip_a ? Shape{size.depth, size.rows} : Shape{size.rows, size.depth};
    const Shape b = flip_b ? Shape{size.columns, size.depth} : Shape{size.depth, size.columns};
    const DType sums = accumulator_of(dtype);
    table.add(size.quick, name, {variable(a, dtype), variable(b, dtype)},
              [=](const AnyOp& op, Tensors& x) { return op.matmul(x[0], x[1], {flip_a, flip_b}); });
    table.add(
        size.quick && variant == 2, name + " over its addend",
        {normal(a, dtype), normal(b, dtype), normal({size.rows, size.columns}, sums)},
        [=](const AnyOp& op, Tensors& x) { return op.matmul(x[0], x[1], {flip_a, flip_b, std::move(x[2]), sums}); });
  }
}

[[gnu::cold]] inline void add_symmetric_cases(Table& table, Index side, Index depth, DType dtype) {
  for (const bool tall : {false, true}) {
    // The second product is symmetric too, and has a symmetric addend, as in Muon.
    table.add(side == 17, message("matmul symmetric", when(tall, " transpose_a")),
              {variable(tall ? Shape{depth, side} : Shape{side, depth}, dtype, 0.25)},
              [=](const AnyOp& op, Tensors& x) {
                const AnyTensor gram = op.matmul(x[0], x[0], {tall, !tall, {}, {}, true});
                const AnyTensor even = op.maximum(gram, op.transpose(gram));
                return op.matmul(even, even, {.addend = even * 2, .symmetric = true});
              });
  }
}

[[gnu::cold]] inline void add_product_cases(Table& table) {
  // Tiles are 6 rows by 16 or 64 columns, and the depth is cut into blocks of 384. Up to 24 rows of a
  // depth in whole vectors take another path.
  static constexpr std::array<ProductSize, 23> sizes{
      {{7, 17, 13, true}, {1, 1, 1, true}, {3, 5, 0, true}, {0, 5, 3},      {5, 0, 3},     {5, 15, 255},
       {6, 16, 256},      {7, 17, 257},    {11, 63, 383},   {12, 64, 384},  {13, 65, 385}, {1, 131, 67},
       {2, 257, 33},      {131, 1, 67},    {97, 33, 1},     {127, 129, 31}, {3, 5, 1031},  {293, 19, 23},
       {19, 1061, 7},     {49, 67, 769},   {1, 37, 96},     {4, 22, 1040},  {23, 70, 64}}};
  for (const ProductSize& size : sizes) {
    add_matmul_cases(table, size, f32);
    for (const DType dtype : {bf16, f16, f64, i8, i4}) {
      const bool first = size.depth == 13;
      if (first || size.depth == 0 || size.depth == 385 || size.rows == 1 || size.rows == 4) {
        add_matmul_cases(table, {size.rows, size.columns, size.depth, first}, dtype);
      }
    }
  }
  for (const Index side : {0, 1, 5, 17, 63, 65, 131}) add_symmetric_cases(table, side, side == 65 ? 385 : 37, f32);
  add_symmetric_cases(table, 17, 37, bf16);

  const auto product = [](const AnyOp& op, Tensors& x) { return op.matmul(x[0], x[1]); };
  for (const DType dtype : {f32, bf16, i8}) {
    table.add(true, "matmul", {variable({2, 3, 7, 5}, dtype), variable({2, 3, 5, 17}, dtype)}, product);
    table.add(false, "matmul", {variable({2, 1, 7, 5}, dtype), variable({3, 5, 17}, dtype)}, product);
    table.add(false, "matmul", {variable({0, 7, 5}, dtype), variable({5, 3}, dtype)}, product);
    table.add(false, "matmul", {variable({5, 33, 65}, dtype), variable({5, 65, 31}, dtype)}, product);
  }
  table.add(true, "matmul", {any_bits({7, 33}, i8), any_bits({33, 5}, i4)}, product);
  table.add(true, "matmul past the precision of f32",
            {listed({2, 2051}, i8, {-128, 127, 127}), listed({2051, 3}, i8, {-128, 127, 127}, 3)}, product);
  table.add(true, "matmul with NaN in one row", {listed({7, 1}, f32, {1, 2, nan, 4, 5, 6, 7}), normal({1, 17}, f32)},
            product);

  for (const DType dtype : float_types) {
    const Inputs inputs{variable({2, 7, 19}, dtype), variable({17, 19}, dtype), variable({2, 7, 17}, dtype)};
    table.add(true, "linear", inputs, [](const AnyOp& op, Tensors& x) { return op.linear(x[0], x[1], x[2]); });
    table.add(false, "linear twice, over its residual", inputs,
              [](const AnyOp& op, Tensors& x) { return op.linear(x[0], x[1], op.linear(x[0], x[1])) * x[2]; });
  }
}

struct QuantizedCase {
  ProductSize size;
  int bits;
  Index group;
  bool affine;
  DType dtype = f32, scale_dtype = f32;
};

[[gnu::cold]] inline void add_quantized_case(Table& table, const QuantizedCase& spec, bool int8_activations) {
  const auto [rows, outputs, depth, quick] = spec.size;
  const Index inputs = round_up(depth, spec.group);
  const bool has_bias = outputs % 2 == 1;
  const double step = std::ldexp(1, 1 - spec.bits);
  Inputs operands{normal({rows, inputs}, spec.dtype), any_bits({outputs, inputs * spec.bits / 8}, u8),
                  normal({outputs, inputs / spec.group}, spec.scale_dtype, step), normal({outputs}, spec.dtype),
                  normal({outputs, inputs / spec.group}, spec.scale_dtype)};
  operands[2].keeps_type = operands[4].keeps_type = true;
  operands[0].tracked = !int8_activations;
  operands[3].tracked = !int8_activations && has_bias;
  table.add(quick,
            message("quantized_matmul_batch ", spec.bits, " bits in groups of ", spec.group,
                    when(spec.affine, " affine"), when(int8_activations, " int8_activations")),
            operands, [=](const AnyOp& op, Tensors& x) {
              return op.quantized_matmul_batch(x[0],
                                               {x[1], x[2], spec.affine ? x[4] : AnyTensor(), spec.bits, spec.group},
                                               {has_bias ? x[3] : AnyTensor(), int8_activations});
            });
}

/// Two matrices in one pass, the first with an addend, and some of the second's rows.
[[gnu::cold]] inline void add_tiled_case(Table& table, const QuantizedCase& spec) {
  const auto [rows, outputs, depth, quick] = spec.size;
  const Index inputs = round_up(depth, spec.group), both = outputs + 5;
  Inputs operands{normal({rows, inputs}, spec.dtype), any_bits({both, inputs * spec.bits / 8}, u8),
                  normal({both, inputs / spec.group}, spec.scale_dtype, std::ldexp(1, 1 - spec.bits)),
                  normal({rows, outputs}, spec.dtype), normal({both, inputs / spec.group}, spec.scale_dtype)};
  operands[2].keeps_type = operands[4].keeps_type = true;
  table.add(quick, message("tiled_matmul ", spec.bits, " bits in groups of ", spec.group, when(spec.affine, " affine")),
            operands, [spec](const AnyOp& op, Tensors& x) {
              const auto part = [&](Index first, Index count) {
                const auto of = [&](const AnyTensor& whole) { return op.slice(whole, 0, first, count); };
                return TiledMatrix<AnyBackend>(
                    op, {of(x[1]), of(x[2]), spec.affine ? of(x[4]) : AnyTensor(), spec.bits, spec.group});
              };
              const TiledMatrix<AnyBackend> first = part(0, spec.size.columns), second = part(spec.size.columns, 5);
              expect_same(op, "tiled weights give their rows back", second.rows(op.iota({5}, 0)).codes,
                          op.slice(x[1], 0, spec.size.columns, 5));
              return op.concat(TiledMatrix<AnyBackend>::multiply_all(std::array{&first, &second}, x[0], x[3]), 1);
            });
}

[[gnu::cold]] inline void add_tiled_cases(Table& table, int bits, Index group, bool affine) {
  const bool quick = group == 64;
  for (const ProductSize& size : std::initializer_list<ProductSize>{
           {1, 33, 128, quick}, {7, 16, 192, quick && affine}, {2, 1, 32}, {14, 96, 1056}, {261, 19, 64}, {0, 5, 64}})
    add_tiled_case(table, {size, bits, group, affine});
  add_tiled_case(table, {{3, 33, 256}, bits, group, affine, bf16, f16});
  add_tiled_case(table, {{9, 33, 256}, bits, group, affine, f16, bf16});
  add_tiled_case(table, {{3, 8, 256}, bits, group, affine});
  table.cases.back().name += " with one NaN";
  table.cases.back().inputs[0].element = [](Random& random, Index at) { return at == 37 ? nan : random.normal(); };
  add_tiled_case(table, {{1, 16, 64, quick && affine}, bits, group, affine});
  table.cases.back().name += " with a large addend";
  table.cases.back().inputs[3] = uniform({1, 16}, f32, 1e5, 1e6);
  add_tiled_case(table, {{2, 16, 128, quick}, bits, group, affine});
  table.cases.back().name += " with the largest sums";
  table.cases.back().inputs[0].element = [](Random&, Index at) {
    return at < 128 ? 1.0 : at % 4 % 3 == 0 ? -63.5 : -63.501;
  };
  table.cases.back().inputs[1].element = [](Random&, Index) { return 255.0; };
}

[[gnu::cold]] inline void add_quantized_cases(Table& table, int bits, Index group, bool affine) {
  static constexpr std::array<ProductSize, 12> sizes{{{1, 33, 96, true},
                                                      {2, 4, 128, true},
                                                      {17, 33, 128, true},
                                                      {1, 1, 1},
                                                      {1, 96, 1056},
                                                      {3, 96, 288},
                                                      {5, 17, 416},
                                                      {17, 1, 64},
                                                      {67, 131, 160},
                                                      {0, 5, 64},
                                                      {3, 0, 64},
                                                      {3, 5, 0}}};
  for (ProductSize size : sizes) {
    size.quick = size.quick && (group == 32) == affine && group < 128;
    for (const bool int8_activations : {false, true})
      add_quantized_case(table, {size, bits, group, affine}, int8_activations);
  }
  for (const Index rows : {1, 19}) {
    add_quantized_case(table, {{rows, 33, 256, group == 128 && affine}, bits, group, affine, f32, f16}, false);
    add_quantized_case(table, {{rows, 33, 256}, bits, group, affine, bf16, bf16}, false);
    add_quantized_case(table, {{rows, 33, 256}, bits, group, affine, f16, f32}, true);
  }

  for (const Index rows : {1, 3, 19}) {
    add_quantized_case(table, {{rows, 8, 256}, bits, group, affine}, true);
    table.cases.back().name += " with one NaN";
    table.cases.back().inputs[0].element = [](Random& random, Index at) { return at == 37 ? nan : random.normal(); };
  }

  add_tiled_cases(table, bits, group, affine);

  const QuantizationFormat options{bits, group, affine ? QuantizationScheme::affine : QuantizationScheme::symmetric};
  table.add(group == 32, message("quantize_weights and dequantize_weights ", bits, " bits", when(affine, " affine")),
            {normal({7, 3 * group}, f32)}, [options](const AnyOp& op, Tensors& x) {
              AnyTensor restored = op.dequantize_weights(op.quantize_weights(x[0], options));
              // A quantizer may clip a group's extremes, but only to do better than rounding on a grid that spans it.
              const Shape groups{21, options.group};
              const AnyTensor errors = op.reshape(restored - x[0], groups);
              const AnyTensor half_steps =
                  op.max(op.abs(op.reshape(x[0], groups)), {.axis = 1}) / ((1 << options.bits) - 2);
              expect_same(op, "each group's root mean square error is within half a step",
                          op.less_equal(op.mean(errors * errors, {.axis = 1}), half_steps * half_steps),
                          op.full({21}, 1, boolean));
              return restored;
            });
}

/// Any bits, except that the block's 16-bit floats are between 2^-9 and 2^-5 in magnitude.
inline CaseInput random_blocks(const BlockLayout& layout, Index outputs, Index inputs) {
  return {{outputs, inputs / layout.size * layout.bytes}, u8, [&layout](Random& random, Index at) {
            const std::uint64_t byte = random.below(256);
            const Index place = at % layout.bytes - 1;
            const bool has_exponent =
                place == layout.scale_at || (layout.offset_sign != 0 && place == layout.offset_at);
            return static_cast<double>(has_exponent ? (byte & 0x8F) + 0x18 : byte);
          }};
}

[[gnu::cold]] inline void add_block_cases(Table& table) {
  // Up to 8 rows are streamed past the weights, two at a time.
  static constexpr std::array<ProductSize, 7> sizes{
      {{3, 5, 288, true}, {1, 33, 32, true}, {8, 17, 768}, {19, 35, 544}, {0, 5, 32}, {3, 0, 32}, {3, 5, 0}}};
  for (const BlockLayout& layout : block_layouts) {
    const GgufType type = layout.type;
    const bool is_common = type == GgufType::q4_k || type == GgufType::q6_k || type == GgufType::q5_0;  // in Q4_K_M
    table.add(true, message("dequantize_blocks ", layout.name), {random_blocks(layout, 3, 512)},
              [=](const AnyOp& op, Tensors& x) { return op.dequantize_blocks({x[0], type}); });
    const auto add = [&](const ProductSize& size, DType dtype, bool int8_activations) {
      const Index inputs = round_up(size.depth, layout.size);
      CaseInput rows = normal({size.rows, inputs}, dtype);
      rows.tracked = !int8_activations;
      table.add(size.quick && is_common,
                message("block_matmul ", layout.name, when(int8_activations, " int8_activations")),
                {rows, random_blocks(layout, size.columns, inputs)}, [=](const AnyOp& op, Tensors& x) {
                  return op.block_matmul(x[0], {x[1], type}, {.int8_activations = int8_activations});
                });
    };
    for (const ProductSize& size : sizes) {
      if (size.rows * size.columns * size.depth == 0 && !is_common) continue;
      for (const bool int8_activations : {false, true}) add(size, f32, int8_activations);
    }
    if (!is_common) continue;
    add({5, 9, 256}, bf16, false);
    for (const Index rows : {1, 19}) {
      add({rows, 8, 256}, f32, true);
      table.cases.back().name += " with one NaN";
      table.cases.back().inputs[0].element = [](Random& random, Index at) { return at == 37 ? nan : random.normal(); };
    }
  }
}

}  // namespace quern::detail::conformance
