// DPO, GRPO and distillation over the one loop: that they learn, and give the same run however it is cut up.
#include <catch2/generators/catch_generators.hpp>

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/eval/choices.hpp"
#include "quern/train/objectives/distillation.hpp"
#include "quern/train/objectives/dpo.hpp"
#include "quern/train/objectives/grpo.hpp"
#include "quern/train/run_models.hpp"
#include "quern/train/training_run.hpp"
#include "support/families.hpp"
#include "support/temp_dir.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::objectives {

using Net = Decoder<Cpu>;
using Any = AnyObjective<Net>;

/// Low ids are preferred to high ones.
ExampleSet<Preference> pairs(Index count, std::uint64_t seed = 0) {
  std::vector<Preference> all;
  for (Index i = 0; i < count; ++i, seed += 3) {
    const std::vector<TokenId> prompt = random_ids(9 + i % 4, 11, seed);
    std::vector<TokenId> worse = random_ids(3, 5, seed + 1);
    for (TokenId& id : worse) id += 6;
    all.push_back({reply_sample(prompt, random_ids(3, 5, seed + 2)), reply_sample(prompt, worse)});
  }
  return all;
}

ExampleSet<Prompt> prompts(Index count, std::uint64_t seed = 0) {
  std::vector<Prompt> all(count);
  for (Prompt& prompt : all) prompt = {.ids = random_ids(6, 11, seed++), .stop_ids = {10}};
  return all;
}

const Reward starts_low = reward_each("starts_low", [](const Completion& one) { return one.ids[0] < 2 ? 1.0 : 0.0; });

Grpo<Net> grpo(const Net& model, const Reward& reward = starts_low, Index iterations = 1, double beta = 0) {
  return {model,
          Tokenizer::bytes(),
          prompts(9),
          {reward},
          {.group = 4, .sampling = {.max_tokens = 4}, .beta = beta, .iterations = iterations}};
}

TokenSource<MemoryShards> text() { return {random_ids(200, 11, 1), {.sequence_length = 8}}; }

Net teacher_on(Cpu& cpu) {
  const Net teacher(tiny_decoder, {.seed = 7}, cpu);
  scramble(teacher.parameters());
  return teacher;
}

enum class Kind : std::uint8_t { dpo, grpo, distill };

Any objective_for(Kind kind, const Net& model) {
  if (kind == Kind::dpo) return Dpo(pairs(7));
  if (kind == Kind::grpo) return grpo(model, starts_low, 2, 0.1);
  return Distillation(teacher_on(model.backend()), text());
}

Net student(Cpu& cpu, bool adapts, const ModelOptions<Cpu>& options = {}) {
  Net model(tiny_decoder, options, cpu);
  if (adapts) model.add_adapter({.rank = 2});
  return model;
}

TEST_CASE("DPO raises the accuracy on held-out pairs, in every precision") {
  Cpu cpu;
  const bool adapts = GENERATE(false, true);
  const Net model = student(cpu, adapts,
                            GENERATE(ModelOptions<Cpu>{}, ModelOptions<Cpu>{.precision = DType::bf16},
                                     ModelOptions<Cpu>{.int8_training = true}));
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.02});
  std::vector<StepMetrics> steps;
  train(model, optimizer, Dpo(pairs(32), {.beta = 0.5}), Dpo(pairs(20, 999), {.beta = 0.5}),
        {.steps = 30, .evaluate_first = true, .on_step = [&](const StepMetrics& step) { steps.push_back(step); }});
  // The model starts as its reference, and the two are computed alike.
  CHECK_THAT(*steps[0].initial_val_loss, WithinRel(std::log(2.0), 1e-6));
  if (adapts) CHECK(steps[0].measures.at("reward_margin") == 0);
  CHECK(steps[0].tokens == 8 * 6);
  CHECK(steps.back().val_measures.at("reward_accuracy") >= 0.9);
  CHECK(evaluate_preferences(model, pairs(20, 999)).accuracy.mean >= 0.9);
}

TEST_CASE("GRPO raises the reward") {
  Cpu cpu;
  const Net model = student(cpu, false,
                            GENERATE(ModelOptions<Cpu>{}, ModelOptions<Cpu>{.precision = DType::bf16},
                                     ModelOptions<Cpu>{.int8_training = true}));
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.01});
  Grpo<Net> objective = grpo(model);
  Grpo<Net> held_out = objective.with_prompts(prompts(70, 100));
  CHECK(evaluate(model, held_out).measures.at("reward") < 0.35);
  const StepMetrics last = train(model, optimizer, objective, held_out, {.steps = 30});
  CHECK(last.val_measures.at("reward") > 0.7);
  CHECK_FALSE(last.val_loss);
}

TEST_CASE("a group whose rewards are all equal changes nothing, but counts") {
  Cpu cpu;
  const Net model = student(cpu, false);
  const auto before = all_weights(model.parameters());
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.01, .weight_decay = 0});
  const StepMetrics last =
      train(model, optimizer, grpo(model, reward_each("same", [](const Completion&) { return 0.1; })), {.steps = 2});
  CHECK((all_weights(model.parameters()) == before));
  CHECK(last.tokens >= 8 * 4);
  CHECK(last.measures.at("reward_std") == 0);
}

TEST_CASE("distillation brings the student to the teacher, which may be quantized") {
  Net teacher = scrambled<Cpu>(every_family()[0]);
  if (GENERATE(false, true)) teacher.apply_quantization({{.bits = 8, .group = 32}});
  const Net model(tiny_decoder, {.int8_training = GENERATE(false, true)});
  Distillation objective(teacher, text(), {GENERATE(KlDirection::forward, KlDirection::reverse)});
  const double before = evaluate(model, objective).loss;
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.01});
  train(model, optimizer, objective, {.steps = 60});
  CHECK(evaluate(model, objective).loss < before / 2);
  CHECK_THROWS_WITH(require_same_vocabulary(Tokenizer::bytes().with_control_tokens({"<a>"}), Tokenizer::bytes()),
                    ContainsSubstring("id 256"));
}

TEST_CASE("an objective's steps do not depend on the micro-batches or the ranks") {
  const Kind kind = GENERATE(Kind::dpo, Kind::grpo, Kind::distill);
  const bool adapts = GENERATE(false, true);
  const auto run = [&](int size, Index micro_batch) {
    return ThreadRanks::run(size,
                            [&](ThreadRanks& ranks, Cpu& cpu) {
                              const Net model = student(cpu, adapts);
                              // With an epsilon this large an update is in proportion to its gradient, and magnifies no
                              // rounding.
                              ShardedOptimizer<ThreadRanks, AdamW> optimizer(ranks, model.parameters(), {},
                                                                             AdamW{.lr = 0.5, .eps = 1});
                              const StepMetrics last =
                                  train(model, optimizer, objective_for(kind, model), objective_for(kind, model),
                                        {.steps = 4, .batch_size = 4, .micro_batch = micro_batch});
                              std::vector<float> all = all_weights(model.parameters());
                              for (const auto* measures : {&last.measures, &last.val_measures}) {
                                for (const auto& [name, value] : *measures) all.push_back(static_cast<float>(value));
                              }
                              all.push_back(static_cast<float>(last.tokens) / 64);
                              return all;
                            })
        .back();
  };
  const std::vector<float> whole = run(1, 0);
  CHECK(same_within_rounding(run(1, 3), whole));
  CHECK(same_within_rounding(run(3, 1), whole));  // One rank has no example for the second pass,
  CHECK(same_within_rounding(run(5, 0), whole));  // and here one has none at all.
}

struct Attempt {
  Index steps = 6, stop_after = 100;
  Index* scored = nullptr;  // counts the calls that compute the reference
};

std::vector<float> run_in(const TempDir& folder, Kind kind, bool adapts, const Attempt& attempt) {
  Cpu cpu;
  const Net model = student(cpu, adapts);
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.01});
  TrainingRun run({.folder = folder.path(), .resume = true});
  run.train(model, optimizer, objective_for(kind, model), objective_for(kind, model),
            {.steps = attempt.steps,
             .batch_size = 3,
             .should_stop = [&] { return optimizer.steps() >= attempt.stop_after; },
             .on_reference = [&](Index, Index) { attempt.scored != nullptr ? ++*attempt.scored : 0; }});
  return all_weights(model.parameters());
}

TEST_CASE("every objective resumes exactly") {
  const Kind kind = GENERATE(Kind::dpo, Kind::grpo, Kind::distill);
  const bool adapts = GENERATE(false, true);
  const TempDir whole, parts;
  const std::vector<float> expected = run_in(whole, kind, adapts, {});
  Index first = 0, second = 0;
  run_in(parts, kind, adapts, {.stop_after = 3, .scored = &first});
  // GRPO takes two steps on each batch here, and stops only after the second.
  CHECK(verify_checkpoint(list_checkpoints(parts.path()).back()).step == (kind == Kind::grpo ? 4 : 3));
  CHECK((run_in(parts, kind, adapts, {.scored = &second}) == expected));
  CHECK((first > 0) == (kind == Kind::dpo && !adapts));
  CHECK(second == 0);
  CHECK_THAT(read_file(parts / "report.html"),
             ContainsSubstring(kind == Kind::dpo ? "<b>reward_margin</b>" : "<b>kl</b>"));
  CHECK_THROWS_WITH(run_in(parts, kind == Kind::dpo ? Kind::distill : Kind::dpo, adapts, {.steps = 8}),
                    ContainsSubstring("the objective was"));
}

TEST_CASE("DPO's reference is computed again if its file is damaged, and never from a model that has trained") {
  const TempDir whole, parts;
  run_in(parts, Kind::dpo, false, {.stop_after = 3});
  std::string bytes = read_file(parts / "reference.safetensors");
  bytes.back() ^= 1;
  parts.write("reference.safetensors", bytes);
  Index scored = 0;
  CHECK((run_in(parts, Kind::dpo, false, {.scored = &scored}) == run_in(whole, Kind::dpo, false, {})));
  CHECK(scored > 0);

  Cpu cpu;
  const Net model = student(cpu, false);
  Optimizer<AdamW> optimizer(model.parameters());
  Dpo prepared(pairs(7));
  CHECK(score_reference(model, prepared));
  const std::filesystem::path last = list_checkpoints(parts.path()).back();
  load_checkpoint(last, optimizer, verify_checkpoint(last).settings.fixed);
  CHECK_THROWS_WITH(train(model, optimizer, Dpo(pairs(7)), {.steps = 7}), ContainsSubstring("from before it trained"));
  CHECK(train(model, optimizer, prepared, {.steps = 7}).measures.at("reward_margin") > 0);
}

TEST_CASE("version 1 of the reference's file is read") {
  ReferenceScores scores{.width = 2}, other{.width = 2};
  detail::read_reference_file(QUERN_SOURCE_DIR "/tests/fixtures/reference-v1.safetensors",
                              {{"training", "a run", &scores}, {"training", "another run", &other}});
  CHECK(scores.values == std::vector{-1.5F, -2.0F, -30.25F, -4.0F});
  CHECK(other.values.empty());
}

TEST_CASE("a reward that fails on one rank saves the last step and stops them all with the cause") {
  const TempDir folder;
  const auto causes = ThreadRanks::run(2, [&](ThreadRanks& ranks, Cpu& cpu) -> std::string {
    const Net model = student(cpu, false);
    ShardedOptimizer<ThreadRanks, AdamW> optimizer(ranks, model.parameters());
    const Reward fragile = reward_each("fragile", [&](const Completion& one) {
      return ranks.rank() == 1 && optimizer.steps() == 2 ? throw std::runtime_error("out of patience") : one.ids[0];
    });
    try {
      TrainingRun({.folder = folder.path()}, ranks)
          .train(model, optimizer, grpo(model, fragile), {.steps = 5, .batch_size = 2});
    } catch (const ObjectiveError& error) {
      on_any_rank(ranks, false);
      return error.what();
    }
    return {};
  });
  for (const std::string& cause : causes)
    CHECK(cause == "before step 3, on rank 1: the reward \"fragile\" failed: out of patience");
  CHECK(verify_checkpoint(list_checkpoints(folder.path()).at(0)).step == 2);
}

TEST_CASE("an evaluation waits for the end of a round, where the run can be saved") {
  Cpu cpu;
  const Net model = student(cpu, false);
  Optimizer<AdamW> optimizer(model.parameters());
  std::vector<Index> evaluated;
  train(
      model, optimizer, grpo(model, starts_low, 2), grpo(model),
      {.steps = 8, .batch_size = 1, .eval_every = 3, .on_validation = [&] { evaluated.push_back(optimizer.steps()); }});
  CHECK(evaluated == std::vector<Index>{4, 6, 8});
}

TEST_CASE("measures are keys of the metrics") {
  const StepMetrics step{.step = 1,
                         .measures = {{"reward", 0.5}},
                         .val_measures = {{"reward", 0.25}},
                         .initial_val_measures = {{"reward", 2}}};
  const std::string line = to_json_line(step);
  CHECK_THAT(line, ContainsSubstring(R"("reward": 0.5, "val_reward": 0.25, "initial_val_reward": 2)"));
  CHECK(to_json_line(detail::read_metrics(line, 1).at(0)) == line);
  CHECK_THROWS_WITH((detail::LossTotals{.measures = {{"tokens", {}}}}.measure_means()),
                    ContainsSubstring("cannot be called"));
}

TEST_CASE("a checkpoint of any family loads as the model that it holds") {
  for (const DecoderConfig& config : every_family()) {
    INFO(name_of(config.family));
    const TempDir folder;
    const Net model = scrambled<Cpu>(config);
    model.parameters()[1].freeze();
    Optimizer<AdamW> optimizer(model.parameters());
    TrainingRun run({.folder = folder.path()});
    run.add_to_checkpoints([&](const auto& checkpoint) { describe_model(model, checkpoint); });
    run.train(model, optimizer, text(), {.steps = 1, .batch_size = 1});
    const std::vector<TokenId> ids = random_ids(9, 11, 1);
    CHECK((load_pretrained<Cpu>(find_model(folder.path()).model).logits(ids).to_vector() ==
           model.logits(ids).to_vector()));
  }
}

}  // namespace quern::test::objectives
