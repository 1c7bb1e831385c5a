#include "quern/nn/kv_cache.hpp"
#include "support/families.hpp"

namespace quern::test::tiled_weights {

TEST_CASE("weights in tiles are the same weights, and take no more memory than their padding") {
  for (const int bits : {4, 8}) {
    const DecoderConfig config{.vocab = 37, .layers = 1, .width = 128, .heads = 2, .kv_heads = 1, .ffn = 192};
    const ModelQuantization how{{.bits = bits}};
    Cpu tiling, other;
    const Decoder<Cpu> tiled(config, {.frozen = true, .quantization = how}, tiling);
    const Decoder<Cpu> plain(config, {.frozen = true, .quantization = how, .int8_activations = false}, other);
    CHECK(tiling.memory().in_use <= other.memory().in_use + Index{2} * 16 * 160);
    for (std::size_t i = 0; i < tiled.matrices().size(); ++i) {
      const WeightMatrix<Cpu>&a = tiled.matrices()[i], &b = plain.matrices()[i];
      const Op<Cpu> op_a(tiling), op_b(other);
      CHECK(a.dense().to_vector() == b.dense().to_vector());
      CHECK(op_a.download_bytes(a.quantized().codes) == op_b.download_bytes(b.quantized().codes));
      const std::vector<std::int32_t> ids{36, 0, 17, 17};
      CHECK(a.rows(op_a.upload(ids, {2, 2})).to_vector() == b.rows(op_b.upload(ids, {2, 2})).to_vector());
    }
  }
}

TEST_CASE("inputs that lose nothing to rounding give the product of floats") {
  const Op<Cpu> op;
  Random random(1);
  std::vector<float> values(Index{13} * 256);
  // Each run has a 127 beside zeros, and no pair sums to more, so its step is 1.
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] = at % 32 == 0 ? 127 : at % 32 < 3 ? 0 : static_cast<float>(random.below(127)) - 63;
  const Tensor<Cpu> x = op.upload(values, {13, 256});
  for (const int bits : {4, 8}) {
    for (const Index group : {32, 64, 128}) {
      for (const auto scheme : {QuantizationScheme::affine, QuantizationScheme::symmetric}) {
        const QuantizedMatrix<Cpu> matrix =
            op.quantize_weights(normal_tensor(op, {37, 256}, 1, 1), {bits, group, scheme});
        CHECK(same_within_rounding(detail::TiledMatrix<Cpu>(op, matrix).multiply(x, {}).to_vector(),
                                   op.linear(x, op.dequantize_weights(matrix)).to_vector()));
      }
    }
  }
}

TEST_CASE("a product with tiles has the gradients of a plain one") {
  const Op<Cpu> op;
  const QuantizedMatrix<Cpu> matrix = op.quantize_weights(normal_tensor(op, {21, 64}, 1, 1), {.bits = 4});
  const Tensor<Cpu> weights = normal_tensor(op, {2, 3, 21}, 2, 1);
  std::vector<std::vector<float>> gradients;
  for (const bool tiled : {true, false}) {
    const Parameter<Cpu> x("x", Role::bias, normal_tensor(op, {2, 3, 64}, 3, 1));
    const Parameter<Cpu> residual("residual", Role::bias, normal_tensor(op, {2, 3, 21}, 4, 1));
    const Tensor<Cpu> y = tiled ? detail::TiledMatrix<Cpu>(op, matrix).multiply(x.value(), residual.value())
                                : op.quantized_matmul_batch(x.value(), matrix) + residual.value();
    op.sum(y * weights).backward();
    gradients.push_back(all_gradients(std::vector{x, residual}));
  }
  CHECK(gradients[0] == gradients[1]);
}

TEST_CASE("projections in one pass get their biases and an adapter's updates") {
  Decoder<Cpu> model = scrambled<Cpu>(every_family()[1]);
  model.apply_quantization({{.bits = 8, .group = 32}});
  scramble(model.add_adapter().parameters());
  const Batch batch{1, 9, random_ids(9, 11, 1)};
  const std::vector<float> apart = model.hidden_states(batch).to_vector();  // On the tape, each has its own pass.
  const NoGradients no_gradients(model.backend());
  CHECK(model.hidden_states(batch).to_vector() == apart);
}

}  // namespace quern::test::tiled_weights
