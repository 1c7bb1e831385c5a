// Training and generation, against the Cpu backend, and what they compile.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "quern/backend/tpu.hpp"
#include "quern/infer/generator.hpp"
#include "quern/nn/divergence.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/objectives/dpo.hpp"
#include "quern/train/steps.hpp"
#include "support/cpu_twin.hpp"
#include "support/families.hpp"

namespace quern::test::tpu_models {

constexpr Index rows = 2, length = 40;
const DecoderConfig config{.vocab = 67, .layers = 1, .width = 32, .heads = 4, .kv_heads = 2, .ffn = 64, .context = 128};

/// Mostly a walk over a few ids, so that there is something to learn, in packed documents.
Batch batch_at(Index step) {
  Random random(step);
  Batch batch{rows, length};
  TokenId id = 0;
  for (Index at = 0; at < rows * length; ++at) {
    batch.inputs.push_back(id);
    id = static_cast<TokenId>(random.below(8) == 0 ? random.below(config.vocab) : (5 * id + 3) % 16);
    batch.labels.push_back(id);
    batch.positions.push_back(static_cast<std::int32_t>(at % length % (20 + step % 9)));
  }
  return batch;
}

const OptimizerOptions scheduled{1, cosine_schedule({.steps = 200, .warmup_steps = 3})};

struct Trainee {
  Trainee(Tpu& tpu, DType precision)
      : model(config, {.seed = 1, .precision = precision}, tpu), optimizer(model.parameters(), scheduled) {}

  double step() {
    model.loss(batch_at(optimizer.steps())).backward();
    return optimizer.step().loss.item();
  }

  Decoder<Tpu> model;
  Optimizer<Muon, AdamW, Tpu> optimizer;
};

TEST_CASE("the comparison with the Cpu backend notices a small fault in each part of a step", "[models]") {
  Tpu tpu({.block = 32});
  const auto second_step = [&](const auto& plant_fault) {
    Trainee actual(tpu, DType::f32);
    CpuTwin twin(config, {.seed = 1}, scheduled);
    plant_fault(actual);
    twin.step(actual.model, actual.optimizer, batch_at(0));
    plant_fault(actual);
    return twin.step(actual.model, actual.optimizer, batch_at(1));
  };
  CHECK(second_step([](Trainee&) {}).within_bounds());
  CHECK(second_step([](Trainee& actual) { actual.optimizer.group<AdamW>().eps = 2e-8; }).adamw_weights > 1);
  CHECK(second_step([](Trainee& actual) { actual.optimizer.group<Muon>().lr = 0.0202; }).loss > 1);
  const auto leave_stale_gradient = [](Trainee& actual) {
    const Parameter<Tpu> parameter = actual.model.parameters().back();
    parameter.set_gradient(parameter.master() * 0.01);
  };
  CHECK(second_step(leave_stale_gradient).gradients > 1);
}

TEST_CASE("ten steps match the Cpu backend, and a hundred more under a schedule compile nothing", "[models]") {
  const DType precision = GENERATE(DType::f32, DType::bf16);
  Tpu tpu({.block = 32});  // so that attention and the loss loop
  Trainee actual(tpu, precision);
  CpuTwin twin(config, {.seed = 1, .precision = precision}, scheduled);
  std::vector<double> losses;
  for (int step = 0; step < 10; ++step) {
    const StepErrors errors = twin.step(actual.model, actual.optimizer, batch_at(step));
    CAPTURE(precision, step, errors.loss, errors.gradients, errors.adamw_weights);
    CHECK(errors.within_bounds());
    losses.push_back(errors.cpu_loss);
  }
  CHECK(losses.back() < losses.front() - 0.5);  // Two models that learn nothing agree too.

  actual.step();  // A step that keeps no gradients is another program.
  const TpuStatistics warm = tpu.statistics();
  double loss = 0;
  for (int step = 0; step < 100; ++step) loss = actual.step();
  CHECK(loss < losses.back() - 0.5);
  CHECK(tpu.statistics().compilations == warm.compilations);
  CHECK(tpu.statistics().executions == warm.executions + 100);

  Index changed_bytes = 0;
  for (const auto& [name, state] : actual.optimizer.state()) changed_bytes += bytes_of(state.dtype(), state.size());
  for (const auto& parameter : actual.model.parameters()) {
    CHECK(parameter.master().dtype() == DType::f32);
    changed_bytes += parameter.shape().size() * (precision == DType::bf16 ? 4 + 2 : 4);
  }
  CHECK(tpu.statistics().donated_bytes == changed_bytes);
}

template <Backend B>
Decoder<B> scrambled_on(B& backend, const DecoderConfig& sizes) {
  Decoder<B> model(sizes, {.int8_activations = false}, backend);
  scramble(model.parameters());
  backend.end_step();
  return model;
}

template <Backend B>
std::vector<float> gradients_on(B& backend, const DecoderConfig& sizes, bool adapted) {
  Decoder<B> model = scrambled_on(backend, sizes);
  if (adapted) {
    model.apply_quantization({.layers = {.bits = 4, .group = 32}});
    scramble(model.add_adapter({.rank = 2}).parameters());
    model.recompute_activations(true);
  }
  return gradients_of(model, {random_batch(rows, length, sizes.vocab)});
}

TEST_CASE("the gradients of other families, and of an adapter on quantized weights, match the Cpu backend") {
  const auto family = GENERATE(range(std::size_t{0}, every_family().size()));
  const DecoderConfig sizes = every_family()[family];
  Cpu cpu({.threads = 1});
  Tpu tpu;
  const std::vector<float> expected = gradients_on(cpu, sizes, family == 0);
  CAPTURE(family);
  CHECK(distance(gradients_on(tpu, sizes, family == 0), expected) <=
        gradient_bound(DType::f32, sizes.layers, rows * length) * test::length(expected));
}

template <Backend B>
std::vector<float> objective_gradients_on(B& backend) {
  const auto model = scrambled_on(backend, config);
  const std::vector<TokenId> prompt = random_ids(37, config.vocab, 1);
  Dpo dpo(
      std::vector<Preference>{{reply_sample(prompt, std::vector{1, 2, 3}), reply_sample(prompt, std::vector{4, 5})}});
  score_reference(model, dpo);
  dpo.loss(model, dpo.batch({{0}})).backward();
  const Op<B> op(backend);
  const auto x = normal_tensor(op, {5, config.width}, 1);
  divergence<B>({model.head(), x}, {model.head(), x * 2}, op.iota({5}, 0), {.label_weight = 0.5}).loss.backward();
  return all_gradients(model.parameters());
}

TEST_CASE("the gradients of DPO, over a shared prompt, and of a divergence match the Cpu backend") {
  Cpu cpu({.threads = 1});
  Tpu tpu({.block = 32});
  const std::vector<float> expected = objective_gradients_on(cpu);
  CHECK(distance(objective_gradients_on(tpu), expected) <=
        gradient_bound(DType::f32, 1, rows * length) * test::length(expected));
}

TEST_CASE("ten steps of each hybrid match the Cpu backend, and so does its greedy text", "[models]") {
  DecoderConfig sizes =
      hybrid_families({.vocab = config.vocab, .width = 32, .heads = 2, .ffn = 32})[GENERATE(0, 1, 2, 3)];
  if (sizes.experts.count > 0) sizes.experts.balancing = 0.1;
  Tpu tpu;
  const Decoder<Tpu> model(sizes, {.seed = 1}, tpu);
  Optimizer<Muon, AdamW, Tpu> optimizer(model.parameters(), scheduled);
  CpuTwin twin(sizes, {.seed = 1}, scheduled);
  twin.measure_conditioning();
  for (int step = 0; step < 10; ++step) {
    const StepErrors errors = twin.step(model, optimizer, batch_at(step));
    CAPTURE(name_of(sizes.family), step, errors.loss, errors.gradients, errors.adamw_weights);
    CHECK(errors.within_bounds());
  }

  Cpu cpu({.threads = 1});
  const auto on_cpu = scrambled_on(cpu, sizes);
  const auto on_tpu = scrambled_on(tpu, sizes);
  const std::vector prompts{random_ids(5, sizes.vocab, 1), random_ids(7, sizes.vocab, 2)};
  const GenerateOptions options{.max_tokens = 12, .temperature = 0, .repetition_penalty = 2};
  const auto wanted = Generator(on_cpu).generate_batch(prompts, options),
             got = Generator(on_tpu).generate_batch(prompts, options);
  for (std::size_t i = 0; i < prompts.size(); ++i) CHECK(got[i].ids == wanted[i].ids);
}

TEST_CASE("greedy generation matches the Cpu backend, and compiles nothing for a token or a like prompt", "[models]") {
  DecoderConfig sizes = config;
  sizes.window = GENERATE(0, 6);
  Cpu cpu({.threads = 1});
  Tpu tpu({.block = 32});
  const auto on_cpu = scrambled_on(cpu, sizes);
  const auto on_tpu = scrambled_on(tpu, sizes);
  Generator expected(on_cpu, {}, {.chunk = 16});
  Generator actual(on_tpu, {}, {.chunk = 16});
  std::vector<TpuStatistics> at_token;
  const auto check = [&](const std::vector<std::vector<TokenId>>& prompts) {
    GenerateOptions options{.max_tokens = 40, .temperature = 0, .repetition_penalty = 2};
    const auto wanted = expected.generate_batch(prompts, options);
    at_token.clear();
    options.on_token = [&](TokenId) { at_token.push_back(tpu.statistics()); };
    const auto got = actual.generate_batch(prompts, options);
    for (std::size_t i = 0; i < prompts.size(); ++i) CHECK(got[i].ids == wanted[i].ids);
  };

  check({random_ids(13, sizes.vocab, 1)});
  REQUIRE(at_token.size() == 40);
  CHECK(at_token[39].compilations == at_token[1].compilations);
  CHECK(at_token[39].executions == at_token[1].executions + 38);
  CHECK(at_token[39].donated_bytes == actual.cache_bytes());

  check({random_ids(9, sizes.vocab, 2)});
  const Index warm = tpu.statistics().compilations;
  for (Index prompt = 10; prompt <= 16; ++prompt) check({random_ids(prompt, sizes.vocab, prompt)});
  CHECK(tpu.statistics().compilations == warm);

  if (sizes.window > 0) check({random_ids(21, sizes.vocab, 3), random_ids(3, sizes.vocab, 4)});
}

}  // namespace quern::test::tpu_models
