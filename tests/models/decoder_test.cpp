#include "quern/models/decoder.hpp"

#include "support/families.hpp"

namespace quern::test::decoder {

static_assert(GenerativeModel<Decoder<Cpu>>);

template <class BatchType>
concept Scored = requires(const Decoder<Cpu>& model, const BatchType& batch) { model.loss(batch); };
static_assert(Scored<Batch> && !Scored<UnshiftedBatch>);

TEST_CASE("the number of layers picks the other sizes") {
  const DecoderConfig small = DecoderConfig{.vocab = 8192, .layers = 6}.resolved();
  CHECK(small == DecoderConfig{8192, 6, 384, 6, 6, 64, 1024});
  CHECK(DecoderConfig{.vocab = 9, .layers = 1, .width = 200}.resolved().heads == 2);
  CHECK(DecoderConfig{49152, 30, 576, 9, 3, 0, 1536, 0, true}.weights() == 134515008);  // SmolLM2-135M
  CHECK(
      DecoderConfig{.vocab = 50257, .layers = 12, .tie_embeddings = true, .context = 1024, .family = ModelFamily::gpt2}
          .weights() == 124439808);
  for (const auto& config : every_family()) CHECK(count_weights(Decoder<Cpu>(config).parameters()) == config.weights());
}

TEST_CASE("a model has the tensors that its architecture lists, in their order") {
  for (const DecoderConfig& config : every_family()) {
    const Decoder<Cpu> model(config);
    const std::vector<TensorSpec> tensors = model.architecture().tensors();
    REQUIRE(model.parameters().size() == tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const Parameter<Cpu>& parameter = model.parameters()[i];
      CHECK(std::tuple(parameter.name(), parameter.shape(), parameter.role()) ==
            std::tuple(tensors[i].name, tensors[i].shape(), tensors[i].role));
    }
  }
}

TEST_CASE("a family is found by its name or its model_type, and can be laid out as it is published") {
  static constexpr DecoderConfig sizes{.vocab = 9, .layers = 8, .window = 4};
  CHECK(family_named("gpt2") == ModelFamily::gpt2);
  CHECK(family_named("mistral") == ModelFamily::llama);
  CHECK(name_of(family_named("granitemoehybrid")) == "granite4");
  CHECK_THROWS_WITH(family_named("mamba"), ContainsSubstring("\"mamba\"; quern has llama, qwen2"));
  const auto usual = [](const char* family) {
    DecoderConfig config = sizes;
    config.family = family_named(family);
    return config.usual();
  };
  CHECK(usual("llama") == sizes.resolved());
  CHECK(usual("gemma3").full_attention_layers == std::vector<Index>{5});
  CHECK(usual("olmo3").full_attention_layers == std::vector<Index>{3, 7});
  CHECK(usual("smollm3").unrotated_layers == std::vector<Index>{3, 7});
}

TEST_CASE("impossible sizes are refused") {
  const auto refusal = [](const DecoderConfig& config, const char* words) {
    CHECK_THROWS_WITH(Decoder<Cpu>(config), ContainsSubstring(words));
  };
  refusal({.layers = 2}, "vocabulary must be from 1");
  refusal({.vocab = 9, .layers = -1}, "layers must be from 1");
  refusal({.vocab = 9, .layers = 1, .width = 100, .heads = 3}, "width of 100 is not a multiple of its 3 heads");
  refusal({.vocab = 9, .layers = 1, .width = 12, .heads = 4}, "even head size");
  refusal({.vocab = 9, .layers = 1, .heads = 4, .kv_heads = 3}, "4 heads cannot be shared out evenly among 3");
  refusal({.vocab = 9, .layers = 1, .window = -1}, "window");
  refusal({.vocab = 9, .layers = 1, .window = 4, .family = ModelFamily::gpt2}, "gpt2 model cannot have a window");
  refusal({.vocab = 9, .layers = 1, .window = 4, .attention_bias = true}, "both biases and a window");
  refusal({.vocab = 9, .layers = 1, .rotary_size = 8}, "llama model cannot have RoPE on a part of each head");
  refusal({.vocab = 9, .layers = 1, .settings = {{"logits_scaling", 2}}}, "llama model cannot have logits_scaling");
  refusal({.vocab = 9, .layers = 1, .family = family_named("granite"), .settings = {{"logits_scaling", 0}}},
          "logits_scaling must be positive");
  refusal({.vocab = 9, .layers = 1, .rope_scaling = RopeScaling{.kind = RopeScalingKind::longrope}},
          "32 positive short and long factors");
  refusal({.vocab = 9, .layers = 1, .family = static_cast<ModelFamily>(200)}, "no family with the number 200");
}

TEST_CASE("a batch is checked against the vocabulary") {
  const Decoder<Cpu> model(tiny_decoder);
  CHECK_THROWS_WITH(model.loss(Batch{2, 2, {0, 1, 11, 3}, {0, 0, 0, 0}}),
                    ContainsSubstring("input at row 1, position 0 is 11"));
  CHECK_THROWS_WITH(model.loss(Batch{1, 2, {0, 1}, {0, -1}}), ContainsSubstring("label at row 0, position 1 is -1"));
  CHECK_THROWS_WITH(model.loss(Batch{1, 2, {0, 1}, {0}}), ContainsSubstring("cannot have 2 inputs, 1 labels"));
}

TEST_CASE("with grouped heads and a tied head, every tensor's gradient matches finite differences") {
  DecoderConfig config = tiny_decoder;
  config.tie_embeddings = true;
  config.window = 4;
  const Decoder<Reference> model(config, {.precision = DType::f64});
  const Op<Reference> op;
  const Batch batch = random_batch(2, 6, config.vocab);
  model.loss(batch).backward();
  const NoGradients no_gradients(op.backend());
  for (const auto& parameter : model.parameters()) {
    INFO(parameter.name());
    const auto original = op.cast(parameter.master(), DType::f64);
    const auto direction = op.cast(normal_tensor(op, parameter.shape(), 5), DType::f64);
    const auto loss_at = [&](double step) {
      parameter.assign(original + step * direction);
      return model.loss(batch).sum.item();
    };
    // Rounding adds about 30 * 2^-53 / 1e-7 to the quotient, and curvature (1e-7 / 0.02)^2 of it, for weights of 0.02.
    const double slope = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7;
    parameter.assign(original);
    CHECK(std::abs(slope) > 1e-4);
    CHECK_THAT(op.sum(parameter.gradient() * direction).item(), WithinAbs(slope, 2e-7));
  }
}

TEST_CASE("the Cpu backend's loss and gradients are the reference's, in f32 and in bf16") {
  const Batch batch = random_batch(3, 70, tiny_decoder.vocab);
  const Decoder<Reference> exact(tiny_decoder, {.precision = DType::f64});
  const auto expected = gradients_of(exact, {batch});
  for (const auto& [precision, unit] : {std::pair(DType::f32, 0x1p-24), std::pair(DType::bf16, 0x1p-8)}) {
    const Decoder<Cpu> model(tiny_decoder, {.precision = precision});
    // About 64 roundings lie between the input and a token's gradient, and the sum over the tokens adds one in f32 for
    // each. Independent errors add in squares.
    const double rounding = std::sqrt(64 * unit * unit + static_cast<double>(batch.inputs.size()) * 0x1p-48);
    CHECK(distance(gradients_of(model, {batch}), expected) < rounding * length(expected));
    CHECK_THAT(model.loss(batch).mean(), WithinAbs(exact.loss(batch).mean(), 8 * unit));
  }
}

TEST_CASE("packed documents equal separate runs") {
  const Decoder<Cpu> model(tiny_decoder);
  const Batch packed{1, 7, {3, 4, 5, 6, 7, 8, 9}, {4, 5, ignored_label, 7, 8, 9, ignored_label}, {0, 1, 2, 0, 1, 2, 3}};
  const Batch first{1, 2, {3, 4}, {4, 5}}, second{1, 3, {6, 7, 8}, {7, 8, 9}};
  CHECK(model.loss(packed).count == 5);
  CHECK_THAT(model.loss(packed).sum.item(),
             WithinRel(model.loss(first).sum.item() + model.loss(second).sum.item(), 0x1p-21));
  const auto apart = gradients_of(model, {first, second});
  CHECK(distance(gradients_of(model, {packed}), apart) < 8 * 0x1p-24 * length(apart));
}

TEST_CASE("padding and prompts that are skipped change neither the loss nor its gradient") {
  for (const DecoderConfig& config : every_family()) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    Batch batch = random_batch(4, 40, config.vocab);
    std::vector<Batch> rows;
    double sum = 0;
    for (const auto [row, first, last] : {std::array<Index, 3>{0, 30, 40}, {1, 5, 9}, {2, 0, 0}, {3, 20, 27}}) {
      const auto inputs = batch.inputs.begin() + row * 40, labels = batch.labels.begin() + row * 40;
      std::fill(labels, labels + first, ignored_label);
      std::fill(labels + last, labels + 40, ignored_label);
      if (last == 0) continue;
      rows.push_back({1, last, {inputs, inputs + last}, {labels, labels + last}});
      const Op<Cpu> op;
      const Tensor<Cpu> logits = model.logits(rows.back().inputs);
      for (Index at = first; at < last; ++at) {
        const Tensor<Cpu> scores = op.slice(logits, 0, at, 1);
        sum += detail::log_sum_exp(op, scores).item() - scores.to_vector()[labels[at]];
      }
    }
    CHECK(detail::without_padding<Cpu>(batch).length == 96);
    CHECK_THAT(model.loss(batch).sum.item(), WithinRel(sum, 64 * 0x1p-24));
    CHECK(same_within_rounding(gradients_of(model, {batch}), gradients_of(model, rows)));
  }
}

TEST_CASE("learned positions end at the context") {
  const Decoder<Cpu> model(every_family().back());
  CHECK_THROWS_WITH(model.logits(std::vector<TokenId>(41)),
                    ContainsSubstring("40 positions") && ContainsSubstring("of 41"));
}

TEST_CASE("recomputing activations keeps less, and gives the same bits") {
  for (const bool adapted : {false, true}) {
    for (DecoderConfig config : every_family()) {
      config.layers = 6;
      Decoder<Cpu> model = scrambled<Cpu>(config);
      if (adapted) scramble(model.add_adapter().parameters());
      const Batch batch = random_batch(4, 40, config.vocab);
      const auto bytes_kept = [&] {
        const Index before = model.backend().memory().in_use;
        const Loss<Cpu> loss = model.loss(batch);
        return model.backend().memory().in_use - before;
      };
      const Index kept = bytes_kept();
      const std::vector<float> gradients = gradients_of(model, {batch, batch});
      model.recompute_activations(true);
      CHECK(5 * bytes_kept() < kept);
      CHECK((gradients_of(model, {batch, batch}) == gradients));
    }
  }
}

TEST_CASE("a batch with nothing supervised gives a zero gradient") {
  const Decoder<Cpu> model(tiny_decoder);
  const Batch batch{1, 2, {3, 4}, {ignored_label, ignored_label}};
  CHECK(model.loss(batch).mean() == 0);
  CHECK(length(gradients_of(model, {batch})) == 0);
}

TEST_CASE("frozen weights get no gradient, and leave the others' unchanged") {
  const Decoder<Cpu> model(tiny_decoder), partly_frozen(tiny_decoder);
  for (std::size_t i = 0; i < model.parameters().size(); i += 2) partly_frozen.parameters()[i].freeze();
  for (const auto* each : {&model, &partly_frozen}) each->loss(random_batch(2, 5, tiny_decoder.vocab)).backward();
  for (std::size_t i = 0; i < model.parameters().size(); ++i) {
    const auto gradient = partly_frozen.parameters()[i].gradient();
    CHECK((i % 2 == 0 ? !gradient : gradient.to_vector() == model.parameters()[i].gradient().to_vector()));
  }
}

}  // namespace quern::test::decoder
