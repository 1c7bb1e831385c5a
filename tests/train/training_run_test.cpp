#include "quern/train/training_run.hpp"

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/train/stop_signals.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::training_run {

using Names = std::vector<std::string>;

/// Ten sequences, so that a run passes the ends of epochs.
AnySampleSource text(std::uint64_t seed = 1) {
  return TokenSource<MemoryShards>(random_ids(81, 11, seed), {.sequence_length = 8});
}

/// Like conversations: samples of differing length, in which from none to all of the labels count.
struct Masked {
  static Index size() { return 13; }
  static Index sequence_length() { return 8; }
  static Sample sample(Index index) {
    const Index length = 3 + index % 6;
    Sample made{random_ids(length, 11, index), random_ids(length, 11, 99 + index)};
    std::fill_n(made.labels.begin(), std::min(index * 5 % 9, length), ignored_label);
    return made;
  }
};

struct Job {
  RunOptions run{};
  Index steps = 15, stop_at = -1;
  int ranks = 1;
  AnySampleSource data = text();
  Index batch_size = 2;
};

struct Outcome {
  std::vector<float> weights{};
  StepMetrics last{};
  std::string notes{};
};

/// A fresh process each time, as far as the model and the optimizer know. It returns what the last rank ended with.
Outcome go(const Job& job) {
  std::string notes;
  const auto outcomes = ThreadRanks::run(job.ranks, [&](ThreadRanks& ranks, Cpu& backend) {
    RunOptions options = job.run;
    options.on_note = [&](const std::string& note) { notes += note + '\n'; };
    TrainingRun run(options, ranks);
    const Decoder<Cpu> model(tiny_decoder, {}, backend);
    ShardedOptimizer<ThreadRanks, Muon, AdamW> optimizer(ranks, model.parameters(),
                                                         {1, cosine_schedule({.steps = 20})});
    const auto should_stop = [&] { return ranks.rank() == job.ranks - 1 && optimizer.steps() == job.stop_at; };
    const StepMetrics last = run.train(model, optimizer, job.data,
                                       {.steps = job.steps,
                                        .batch_size = job.batch_size,
                                        .micro_batch = 2,
                                        .validation = job.data,
                                        .evaluate_first = true,
                                        .should_stop = should_stop});
    return Outcome{all_weights(model.parameters()), last};
  });
  CHECK((outcomes.front().weights == outcomes.back().weights));
  return {outcomes.back().weights, outcomes.back().last, notes};
}

Names checkpoints_in(const std::filesystem::path& run) {
  Names names;
  for (const auto& path : detail::list_folder(run / "checkpoints")) names.push_back(path.filename());
  return names;
}

/// The lines of metrics.jsonl without their times.
std::vector<detail::Json> metrics_in(const std::filesystem::path& run) {
  std::vector<detail::Json> steps;
  std::istringstream lines(read_file(run / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);)
    steps.emplace_back(detail::parse_json(line, "metrics")).erase("seconds");
  return steps;
}

TEST_CASE("a run that stops after every step, and twice at each, ends with the unbroken run's bits and metrics") {
  const TempDir folder;
  const Outcome unbroken = go({{folder / "unbroken"}});
  for (Index stop = 0; stop < 30; ++stop) CHECK(go({{folder / "broken", true}, 15, stop / 2}).last.step == stop / 2);
  CHECK((go({{folder / "broken", true}}).weights == unbroken.weights));
  CHECK((go({{folder / "broken", true}}).weights == unbroken.weights));
  const auto metrics = metrics_in(folder / "broken");
  CHECK((metrics == metrics_in(folder / "unbroken")));
  CHECK((metrics.size() == 15 && metrics[0].contains("initial_val_loss") && !metrics[1].contains("initial_val_loss")));
  CHECK(verify_checkpoint(folder / "broken/checkpoints/step-00000015").samples == 30);
}

TEST_CASE("a whole step 10 beside a cut-off step 20 is resumed from, and what a kill left is cleared") {
  const TempDir folder;
  const Outcome unbroken = go({{.folder = folder.path(), .save_every = 10}, 20});
  const auto metrics = metrics_in(folder.path());
  std::filesystem::resize_file(folder / "checkpoints/step-00000020/weights.safetensors", 100);
  std::ofstream(folder / "metrics.jsonl", std::ios::app) << R"({"step": 21, "lo)";
  folder.write("checkpoints/.step-00000030.77.quern-partial/weights.safetensors", "half");
  const auto partial = folder.write("model/.77-0.quern-partial", "half");

  const Outcome resumed = go({{folder.path(), true}, 20});
  CHECK_THAT(resumed.notes, ContainsSubstring("step-00000020 is damaged: weights.safetensors has 100 bytes") &&
                                ContainsSubstring("resuming after step 10"));
  CHECK((resumed.weights == unbroken.weights && metrics_in(folder.path()) == metrics));
  CHECK(checkpoints_in(folder.path()) == Names{"step-00000010", "step-00000020", "step-00000020.unused-1"});
  CHECK_FALSE(std::filesystem::exists(partial));
}

TEST_CASE("the last few checkpoints stay, and milestones for good; the clock saves and stops") {
  const TempDir folder;
  go({{.folder = folder / "run", .save_every = 2, .keep = 2, .keep_every = 5}, 9});
  CHECK(checkpoints_in(folder / "run") == Names{"step-00000005", "step-00000008", "step-00000009"});
  CHECK_THAT(go({{.folder = folder / "run", .resume = true, .keep = 1}, 11}).notes,
             ContainsSubstring("the number of steps was 9, and is now 11"));
  CHECK(checkpoints_in(folder / "run") == Names{"step-00000005", "step-00000011"});

  go({{.folder = folder / "clock", .save_seconds = 1e-9}, 3});
  CHECK(checkpoints_in(folder / "clock").size() == 3);
  for (const Index step : {1, 2})
    CHECK(go({{.folder = folder / "late", .resume = true, .max_seconds = 1e-9}}).last.step == step);
}

TEST_CASE("a run branches from a named checkpoint with its history, or goes back to one of its own") {
  const TempDir folder;
  const Outcome original = go({{.folder = folder / "run", .save_every = 5}});
  const auto metrics = metrics_in(folder / "run");
  const auto step_5 = folder / "run/checkpoints/step-00000005/";
  go({{folder / "branch", true, step_5}, 15, 7});
  const Outcome branch = go({{folder / "branch", true, step_5}});
  CHECK_THAT(branch.notes, ContainsSubstring("resuming after step 7"));
  CHECK((branch.weights == original.weights && metrics_in(folder / "branch") == metrics));
  CHECK_THROWS_WITH(go({{folder / "branch", false, step_5}}), ContainsSubstring("already holds a run"));
  CHECK_THROWS_WITH(go({{folder / "new", false, folder / "run"}}), ContainsSubstring("its newest is"));

  folder.write("branch/model/config.json", "finished");
  std::filesystem::remove_all(folder / "branch/checkpoints");
  go({{folder / "branch", true, step_5}, 15, 7});
  CHECK(read_file(folder / "branch/model.unused-1/config.json") == "finished");
  CHECK(metrics_in(folder / "branch").size() == 7);

  go({{folder / "run", false, step_5}, 15, 6});
  CHECK(checkpoints_in(folder / "run") ==
        Names{"step-00000005", "step-00000006", "step-00000010.unused-1", "step-00000015.unused-1"});
  CHECK(metrics_in(folder / "run").size() == 6);
}

TEST_CASE("other data, another batch size, fewer steps and a second live run are refused, and change nothing") {
  const TempDir folder;
  go({{folder.path()}, 3});
  const RunOptions resume{folder.path(), true};
  CHECK_THROWS_WITH(go({.run = resume, .data = text(2)}),
                    ContainsSubstring("the training data was 10 sequences with the fingerprint"));
  CHECK_THROWS_WITH(go({.run = resume, .ranks = 2, .batch_size = 4}),
                    ContainsSubstring("the batch size was 2, and is now 4"));
  CHECK_THROWS_WITH(go({resume, 2}), ContainsSubstring("it has taken 3 steps"));
  CHECK_THROWS_WITH(go({{folder.path()}}), ContainsSubstring("already holds a run"));
  const TrainingRun live(resume);
  CHECK_THROWS_WITH(TrainingRun(resume), ContainsSubstring("another run is using"));
  CHECK((metrics_in(folder.path()).size() == 3 && checkpoints_in(folder.path()) == Names{"step-00000003"}));
}

TEST_CASE("data that fails part way costs no step") {
  struct Failing : Masked {
    Sample sample(Index index) const {
      if (*gone && by_system) throw SystemError("the file has gone");
      detail::require(!*gone, "the file has gone");
      return Masked::sample(index);
    }
    const bool* gone;
    bool by_system;
  };
  for (const bool by_system : {false, true}) {
    for (const bool in_validation : {false, true}) {
      const TempDir folder;
      bool gone = false;
      const AnySampleSource failing = Failing{{}, &gone, by_system}, sound = Masked();
      const Decoder<Cpu> model(tiny_decoder);
      Optimizer<Muon, AdamW> optimizer(model.parameters());
      TrainingRun run({folder.path()});
      const TrainOptions loop{.steps = 9,
                              .validation = in_validation ? failing : sound,
                              .on_step = [&](const StepMetrics& step) { gone = step.step >= 4; }};
      CHECK_THROWS_WITH(run.train(model, optimizer, in_validation ? sound : failing, loop), "the file has gone");
      CHECK(checkpoints_in(folder.path()) == Names{in_validation ? "step-00000009" : "step-00000004"});
    }
  }
}

TEST_CASE("a run goes on with its optimizer, and refuses a new one") {
  const TempDir folder;
  const Decoder<Cpu> model(tiny_decoder);
  Optimizer<Muon, AdamW> optimizer(model.parameters()), another(model.parameters());
  TrainingRun run({folder.path()});
  run.train(model, optimizer, text(), {.steps = 2});
  run.train(model, optimizer, text(), {.steps = 3});
  CHECK_THROWS_WITH(run.train(model, another, text(), {.steps = 3}), ContainsSubstring("a folder of its own"));
  CHECK(checkpoints_in(folder.path()) == Names{"step-00000002", "step-00000003"});
}

TEST_CASE("any number of ranks trains alike, also on uneven masks, and takes over from any other") {
  const std::vector<float> start = all_weights(Decoder<Cpu>(tiny_decoder).parameters());
  for (const AnySampleSource& data : {text(), AnySampleSource(Masked())}) {
    const TempDir folder;
    const auto job = [&](const std::string& name, int ranks, Index stop_at = -1) {
      return go({{folder / name, true}, 6, stop_at, ranks, data, 5});
    };
    const Outcome alone = job("alone", 1);
    // The sums differ by about 1e-6 of their size, and Muon's five iterations multiply a small direction by up to 990.
    const double rounding = 1e-3 * distance(alone.weights, start);
    const auto agrees = [&](const Outcome& outcome) {
      CHECK(distance(outcome.weights, alone.weights) < rounding);
      CHECK(outcome.last.tokens == alone.last.tokens);
      CHECK_THAT(*outcome.last.val_loss, WithinRel(*alone.last.val_loss, 1e-3));
    };
    for (const int ranks : {2, 3, 4, 12}) agrees(job(std::to_string(ranks), ranks));
    CHECK(job("changing", 2, 2).last.step == 2);
    CHECK(job("changing", 3, 4).last.step == 4);
    agrees(job("changing", 1));
  }
}

TEST_CASE("validation losses of 1 to 5 average to 3 on 1, 2 and 12 ranks") {
  struct Echo {
    Loss<Cpu> loss(const Batch& batch) const {
      double sum = 0;
      for (const TokenId label : batch.labels) sum += std::max(label, 0);
      return {Op<Cpu>(*cpu).full({}, sum), batch.supervised()};
    }
    static std::vector<Parameter<Cpu>> parameters() { return {}; }
    static Index vocab() { return 6; }
    Cpu& backend() const { return *cpu; }
    Cpu* cpu;
  };
  const TokenSource<MemoryShards> source(std::vector<TokenId>{0, 1, 2, 3, 4, 5}, {.sequence_length = 1});
  for (const int size : {1, 2, 12}) {
    const auto on_rank = [&](ThreadRanks& ranks, Cpu& backend) {
      return evaluate(Echo{&backend}, source, {.batch_size = 2}, ranks).loss;
    };
    CHECK(ThreadRanks::run(size, on_rank) == std::vector<double>(size, 3));
  }
}

TEST_CASE("ranks that would share out the data differently, or evaluate at different times, are refused") {
  const TokenSource<MemoryShards> source(random_ids(200, tiny_decoder.vocab, 1), {.sequence_length = 4});
  const auto refused = [&](const std::string& name, const std::function<void(TrainOptions&)>& change) {
    const auto on_rank = [&](ThreadRanks& ranks, Cpu& backend) {
      const Decoder<Cpu> model(tiny_decoder, {}, backend);
      ShardedOptimizer<ThreadRanks, Muon, AdamW> optimizer(ranks, model.parameters());
      TrainOptions options{.steps = 2, .batch_size = 16, .validation = source};
      if (ranks.rank() == 1) change(options);
      return quern::train(model, optimizer, source, options).step;
    };
    CHECK_THROWS_WITH(ThreadRanks::run(2, on_rank), name + " is not the same on rank 1 as on rank 0");
  };
  refused("the micro-batch size", [](TrainOptions& options) { options.micro_batch = 2; });
  refused("the batch size", [](TrainOptions& options) { options.batch_size = 15; });
  refused("the seed", [](TrainOptions& options) { options.seed = 1; });
  refused("the number of steps between evaluations", [](TrainOptions& options) { options.eval_every = 1; });
  refused("the number of sequences to evaluate", [](TrainOptions& options) { options.eval_tokens = 8; });

  const auto evaluates = [&](ThreadRanks& ranks, Cpu& backend) {
    return evaluate(Decoder<Cpu>(tiny_decoder, {}, backend), source, {.batch_size = 1 + ranks.rank()}, ranks).loss;
  };
  CHECK_THROWS_WITH(ThreadRanks::run(2, evaluates), ContainsSubstring("batch size of an evaluation is not the same"));
}

TEST_CASE("each stop signal sets the flag, and the earlier handlers come back") {
  const auto handler = std::signal(SIGUSR1, SIG_IGN);
  {
    const StopSignals signals;
    CHECK(signals.received() == 0);
    for (const int number : {SIGINT, SIGINT, SIGTERM, SIGUSR1}) {
      std::raise(number);
      CHECK(signals.received() == number);
    }
  }
  CHECK((std::signal(SIGUSR1, handler) == SIG_IGN));
}

}  // namespace quern::test::training_run
