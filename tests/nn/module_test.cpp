#include "quern/nn/module.hpp"

#include "support/families.hpp"

namespace quern::test::modules {

const std::vector<TokenId> ids{3, 1, 4, 1, 5, 9, 2, 6};

TEST_CASE("a new adapter changes nothing, and is all that trains") {
  for (const DecoderConfig& config : every_family()) {
    Decoder<Cpu> model = scrambled<Cpu>(config);
    const std::vector<float> before = model.logits(ids).to_vector();
    const Adapter<Cpu> adapter = model.add_adapter();
    CHECK(std::ssize(adapter.updates) ==
          std::ranges::count(model.matrices(), Role::hidden_matrix, &WeightMatrix<Cpu>::role));
    CHECK(model.logits(ids).to_vector() == before);
    model.loss(random_batch(2, 5, config.vocab)).backward();
    for (const auto& parameter : model.parameters()) {
      INFO(parameter.name());
      CHECK(static_cast<bool>(parameter.gradient()) == (parameter.name().find(".lora_") != std::string::npos));
    }
  }
}

TEST_CASE("adapters swap over one base, and merge into it") {
  for (const bool quantized : {false, true}) {
    Decoder<Cpu> model = scrambled<Cpu>(every_family()[1], {.int8_activations = false});
    if (quantized) model.apply_quantization({{4, 32}});
    const std::vector<float> plain = model.logits(ids).to_vector();
    const std::size_t count = model.parameters().size();
    const Adapter<Cpu> first = model.add_adapter({.targets = {"v_proj", "lm_head"}});
    scramble(first.parameters());
    const std::vector<float> with_first = model.logits(ids).to_vector();
    scramble(model.add_adapter({.rank = 2}).parameters());
    CHECK(distance(model.logits(ids).to_vector(), with_first) > 0.1);

    const std::uint64_t revision = model.revision();
    model.detach();
    CHECK(model.revision() != revision);
    CHECK(model.parameters().size() == count);
    CHECK(model.logits(ids).to_vector() == plain);
    model.attach(first);
    CHECK(model.logits(ids).to_vector() == with_first);
    model.merge_adapter();
    CHECK_FALSE(model.has_adapter());
    CHECK(model.find_matrix("lm_head")->parameter());
    CHECK(same_within_rounding(model.logits(ids).to_vector(), with_first));
  }
}

TEST_CASE("an adapter over a quantized base gets the gradients that it would over those weights as floats") {
  for (const DecoderConfig& config : {every_family()[0], every_family().back()}) {
    Decoder<Cpu> quantized = scrambled<Cpu>(config, {.int8_activations = false}), floats = scrambled<Cpu>(config);
    quantized.apply_quantization({{4, 32, QuantizationScheme::affine}});
    for (const auto& matrix : floats.matrices())
      matrix.parameter().value().assign(quantized.find_matrix(matrix.name())->dense());
    for (auto* model : {&quantized, &floats}) scramble(model->add_adapter().parameters());
    Batch batch = random_batch(20, 30, config.vocab);  // more than one chunk of the head
    batch.labels[7] = ignored_label;
    CHECK(same_within_rounding(quantized.loss(batch).sum.to_vector(), floats.loss(batch).sum.to_vector()));
    CHECK(same_within_rounding(gradients_of(quantized, {batch}), gradients_of(floats, {batch})));
  }
}

TEST_CASE("targets and adapters that do not fit are refused, and change nothing") {
  Decoder<Cpu> model(tiny_decoder), other(every_family()[0]);
  CHECK_THROWS_WITH(model.add_adapter({.targets = {"q_proj", "proj"}}),
                    ContainsSubstring("\"proj\"") && ContainsSubstring("down_proj, gate_proj"));
  CHECK_THROWS_WITH(model.add_adapter({.rank = 0}), ContainsSubstring("rank"));
  CHECK_FALSE(model.parameters()[0].frozen());
  CHECK_THROWS_WITH(model.attach(other.add_adapter()), ContainsSubstring("does not fit model.layers.0.mlp.down_proj"));
  CHECK_FALSE(model.has_adapter());
}

TEST_CASE("a parameter's callback comes once a pass, when its gradient is whole") {
  for (const bool recompute : {false, true}) {
    Decoder<Cpu> model(every_family()[2]);
    model.recompute_activations(recompute);
    std::vector<std::pair<Parameter<Cpu>, std::vector<float>>> seen;
    for (const auto& each : model.parameters())
      each.on_gradient([&] { seen.emplace_back(each, each.gradient().to_vector()); });
    model.loss(random_batch(2, 5, 11)).backward();
    REQUIRE(seen.size() == model.parameters().size());
    CHECK(seen.front().first.name() == "model.norm.weight");
    CHECK(seen.back().first.name() == "model.embed_tokens.weight");
    for (const auto& [parameter, gradient] : seen) CHECK(parameter.gradient().to_vector() == gradient);
  }
}

TEST_CASE("recomputing with changed parameters is refused") {
  for (const bool detach : {false, true}) {
    Decoder<Cpu> model(tiny_decoder);
    model.recompute_activations(true);
    const Adapter<Cpu> adapter = model.add_adapter();
    const Loss<Cpu> loss = model.loss(random_batch(2, 5, 11));
    if (detach) model.detach();
    if (!detach) scramble(adapter.parameters());
    CHECK_THROWS_WITH(loss.backward(), ContainsSubstring("parameters were changed"));
  }
}

TEST_CASE("a recomputed function may not use a tracked result from outside") {
  const Tensor<Cpu> x = Op<Cpu>().full({2}, 3).tracked(), outer = x * x;
  CHECK_THROWS_WITH(recomputed(x, [outer](const Tensor<Cpu>& y) { return y + outer; }),
                    ContainsSubstring("multiply that was made outside"));
}

}  // namespace quern::test::modules
