#include "quern/train/train.hpp"

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/sources/mixture.hpp"
#include "quern/data/token_source.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/testing/primitives_only.hpp"
#include "support/recorder.hpp"
#include "support/tensors.hpp"

namespace quern::test::training {

using Source = TokenSource<MemoryShards>;

/// Each id is the last one plus 3, so there is everything to learn.
Source counting(Index length, Index vocab, Index count = 2000) {
  std::vector<TokenId> ids(count);
  for (Index i = 0; i < count; ++i) ids[i] = static_cast<TokenId>(3 * i % vocab);
  return {std::move(ids), {.sequence_length = length}};
}

template <Backend B>
struct Run {
  explicit Run(B& backend = default_backend<B>(), const DecoderConfig& config = tiny_decoder)
      : model(config, {}, backend), optimizer(model.parameters(), {.max_gradient_norm = 1}, AdamW{.lr = 0.02}) {}

  std::vector<StepMetrics> go(const Source& source, TrainOptions options) {
    std::vector<StepMetrics> history;
    options.on_step = [&, then = options.on_step](const StepMetrics& step) {
      history.push_back(step);
      if (then) then(step);
    };
    train(model, optimizer, source, options);
    return history;
  }
  std::vector<float> weights() const { return all_weights(model.parameters()); }

  Decoder<B> model;
  Optimizer<Muon, AdamW, B> optimizer;
};

TEST_CASE("the loop learns, and evaluates on schedule and after the last step") {
  const auto split = split_validation(counting(8, 11), 0.1);
  Run<Cpu> run;
  const auto history =
      run.go(counting(8, 11), {.steps = 50, .batch_size = 4, .validation = split.validation, .eval_every = 20});
  REQUIRE(history.size() == 50);
  for (const StepMetrics& step : history) {
    CHECK(step.val_loss.has_value() == (step.step % 20 == 0 || step.step == 50));
    CHECK(step.tokens == 32);
  }
  CHECK_THAT(history[0].loss, WithinAbs(std::log(11), 0.1));
  CHECK(history.back().val_loss < 0.05);
  CHECK(history.back().val_loss == evaluate(run.model, split.validation, {.batch_size = 4}).loss);
}

TEST_CASE("a backend with only the primitives trains the decoder as the Cpu backend does") {
  const auto expected = Run<Cpu>().go(counting(8, 11), {.steps = 10, .batch_size = 2});
  const auto history = Run<PrimitivesOnly<Reference>>().go(counting(8, 11), {.steps = 10, .batch_size = 2});
  for (std::size_t i = 0; i < 10; ++i) CHECK_THAT(history[i].loss, WithinAbs(expected[i].loss, 1e-4));
  CHECK(history.back().loss < history[0].loss / 2);
}

TEST_CASE("the micro-batch size changes only the rounding") {
  const Source source(random_ids(999, 11, 1), {.sequence_length = 8});
  const auto whole = Run<Cpu>().go(source, {.steps = 3, .batch_size = 5});
  for (const Index rows : {1, 2, 9}) {
    const auto parts = Run<Cpu>().go(source, {.steps = 3, .batch_size = 5, .micro_batch = rows, .prefetch = rows == 2});
    CHECK_THAT(parts[0].grad_norm, WithinRel(whole[0].grad_norm, 1e-6));
    CHECK_THAT(parts[2].loss, WithinAbs(whole[2].loss, 1e-4));
    CHECK(parts[2].tokens == 40);
  }
  const Decoder<Cpu> model(tiny_decoder);
  CHECK_THAT(evaluate(model, source, {.batch_size = 7}).loss,
             WithinRel(evaluate(model, source, {.batch_size = 1}).loss, 1e-6));
  CHECK(evaluate(model, source, {.batch_size = 7}).tokens == 992);
}

TEST_CASE("a stopped run goes on as if it had not stopped") {
  const Source source(random_ids(99, 11, 1), {.sequence_length = 8});
  Run<Cpu> unbroken, stopped;
  unbroken.go(source, {.steps = 6, .batch_size = 5});
  CHECK(stopped.go(source, {.steps = 6, .batch_size = 5, .should_stop = [&] { return stopped.optimizer.steps() == 2; }})
            .size() == 2);
  CHECK(stopped.go(source, {.steps = 6, .batch_size = 5, .prefetch = true}).size() == 4);
  CHECK((stopped.weights() == unbroken.weights()));
}

// Large enough that every kernel is cut into several tasks.
constexpr DecoderConfig threaded_decoder{
    .vocab = 601, .layers = 2, .width = 136, .heads = 4, .kv_heads = 2, .ffn = 420};

TEST_CASE("any thread count gives the same bits, also with two backends at once") {
  const Source source(random_ids(9999, 601, 1), {.sequence_length = 150});
  const auto weights_with = [&](int threads) {
    Cpu backend({.threads = threads});
    Run<Cpu> run(backend, threaded_decoder);
    run.go(source, {.steps = 3, .batch_size = 4});
    return run.weights();
  };
  std::vector<float> two;
  std::thread beside([&] { two = weights_with(2); });
  const auto one = weights_with(1);
  beside.join();
  CHECK((two == one));
  CHECK((weights_with(17) == one));
}

TEST_CASE("a steady step takes no new memory") {
  Cpu backend({.threads = 2});
  std::vector<MemoryUsage> usage;
  const auto measure = [&](const StepMetrics&) { usage.push_back(backend.memory()); };
  Run<Cpu>(backend, threaded_decoder)
      .go({random_ids(9999, 601, 1), {.sequence_length = 150}},
          {.steps = 8, .batch_size = 7, .micro_batch = 4, .on_step = measure});
  CHECK(usage.back().reserved == usage[0].reserved);
  CHECK(usage.back().peak == usage[0].peak);
  CHECK(usage.back().in_use == usage[0].in_use);
}

TEST_CASE("every step of a scheduled run is the same program, and reads nothing back") {
  Recorder backend;
  const Decoder<Recorder> model(tiny_decoder, {.precision = DType::bf16}, backend);
  Optimizer<Muon, AdamW, Recorder> optimizer(model.parameters(), {1, cosine_schedule({.steps = 6, .warmup_steps = 2})});
  backend.steps.clear();
  for (int step = 0; step < 6; ++step) {
    for (const int part : {0, 1}) {
      Batch batch = random_batch(2, 8, tiny_decoder.vocab, 2 * step + part);
      std::fill_n(batch.labels.begin(), step, ignored_label);
      model.loss(batch).backward();
    }
    optimizer.group<Muon>().momentum = 0.85 + 0.02 * step;
    optimizer.options().max_gradient_norm = step;
    optimizer.step();
  }
  REQUIRE(backend.steps.size() == 6);
  CHECK(std::count(backend.steps.begin(), backend.steps.end(), backend.steps[1]) == 6);
  CHECK((backend.steps[1].find("matmul") != std::string::npos));
  CHECK_THROWS_WITH(model.loss(random_batch(1, 2, 11)).mean(), ContainsSubstring("no memory to read"));
}

TEST_CASE("a run of steps that are not finite stops training, and spoils no weight") {
  Run<Cpu> run;
  const auto& gain = run.model.parameters()[1];
  gain.assign(Op<Cpu>().full(gain.shape(), 3e38));
  const auto before = run.weights();
  std::vector<std::string> lines;
  const TrainOptions options{.steps = 9, .max_skipped_steps = 3, .on_step = [&](const StepMetrics& step) {
                               lines.push_back(to_json_line(step));
                             }};
  CHECK_THROWS_AS(run.go(counting(8, 11), options), DivergenceError);
  CHECK((run.weights() == before));
  REQUIRE(lines.size() == 3);
  CHECK_THAT(lines[2], ContainsSubstring(R"({"step": 3, "loss": null,)") && ContainsSubstring(R"("skipped": true,)"));
}

TEST_CASE("the validation sample of a mixture has each part in its share") {
  const auto all = [](TokenId id) { return Source(std::vector<TokenId>(513, id), {.sequence_length = 1}); };
  const auto sample =
      detail::validation_sample({.validation = Mixture({{all(0), 1}, {all(1), 1}}), .eval_tokens = 256});
  const AnySampleSource chosen = sample.value();
  REQUIRE(chosen.size() == 256);
  Index ones = 0;
  for (Index index = 0; index < 256; ++index) ones += chosen.sample(index).inputs.at(0);
  CHECK(std::abs(ones - 128) <= 4 * 8);  // four standard deviations of 256 tosses
}

TEST_CASE("an id outside the vocabulary is refused before the first step") {
  std::vector<TokenId> ids(500);
  ids[444] = 11;
  const Source bad(ids, {.sequence_length = 8});
  Run<Cpu> run;
  CHECK_THROWS_WITH(run.go(bad, {.steps = 1, .batch_size = 1}), ContainsSubstring("position 444: id 11 is outside"));
  CHECK_THROWS_WITH(run.go(counting(8, 11), {.steps = 1, .validation = bad}), ContainsSubstring("position 444"));
  CHECK_THROWS_WITH(run.go(counting(8, 11), {}), ContainsSubstring("number of steps must be at least 1"));
  CHECK(run.optimizer.steps() == 0);
}

}  // namespace quern::test::training
