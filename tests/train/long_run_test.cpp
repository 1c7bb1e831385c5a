// What goes wrong as a run goes on: a loss that blows up, checkpoints that pile up, and data that changes.
#include <fstream>

#include "quern/data/shards/mapped_shards.hpp"
#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/training_run.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"

namespace quern::test::long_run {

TokenSource<MemoryShards> text(std::uint64_t seed = 1) { return {random_ids(81, 11, seed), {.sequence_length = 8}}; }

/// The first step that is called diverging, or 0. A uniform guess has a loss of 5.55.
Index first_alarm(const std::vector<double>& losses, Index step = 0) {
  detail::LossMonitor monitor(256);
  for (const double loss : losses) {
    if (monitor.is_diverging({.step = ++step, .loss = loss})) return step;
  }
  return 0;
}

TEST_CASE("a loss that blows up is noticed, and noise is not") {
  CHECK(first_alarm({5.6, 5.5, 3e6}) == 3);
  CHECK(first_alarm({5.6, 20, 20, NAN, 20, 20, 20}) == 7);
  CHECK(first_alarm({3e6, 3e6}, 100) == 101);
  CHECK(first_alarm({0.01, 3, 0.001, 9, 9, 9, 9, 9, 9, 0.02}) == 0);
  CHECK(first_alarm({5.6, 2, 40, 30, 20, 12, 3, 40, 2}) == 0);
  CHECK(first_alarm({90, 100, 95, 80, 70, 60}) == 0);
  CHECK(first_alarm({30, 33, 30, 28, 25, 24}, 100) == 0);
  CHECK(detail::LossMonitor(256).is_diverging({.step = 1, .loss = 5.6, .val_loss = 3e6}));
}

TEST_CASE("the loop marks the steps of a run that is diverging") {
  for (const double lr : {0.02, 100.0}) {
    const Decoder<Cpu> model(tiny_decoder);
    Optimizer<AdamW> optimizer(model.parameters(), {.max_gradient_norm = 1}, AdamW{.lr = lr});
    bool was_told = false;
    const auto on_step = [&](const StepMetrics& step) { was_told = was_told || step.diverging; };
    const StepMetrics last = train(model, optimizer, text(), {.steps = 20, .batch_size = 1, .on_step = on_step});
    CHECK(was_told == (lr > 1));
    CHECK(last.diverging == (lr > 1));
  }
}

TEST_CASE("a run that is diverging saves, and keeps its earlier checkpoints") {
  const TempDir dir;
  const Decoder<Cpu> model(tiny_decoder);
  Optimizer<AdamW> optimizer(model.parameters(), {.max_gradient_norm = 1}, AdamW{.lr = 100});
  Index last_sound_step = 0;
  const auto on_step = [&](const StepMetrics& step) { last_sound_step = step.diverging ? last_sound_step : step.step; };
  TrainingRun run({.folder = dir.path(), .save_every = 1, .keep = 1});
  REQUIRE(run.train(model, optimizer, text(), {.steps = 20, .batch_size = 1, .on_step = on_step}).diverging);
  const auto checkpoints = list_checkpoints(dir.path());
  CHECK(detail::step_in_name(checkpoints.front()) == last_sound_step);
  CHECK(detail::step_in_name(checkpoints.back()) == 20);
}

TEST_CASE("the learning rate is not blamed for a model that was not finite to begin with") {
  const Decoder<Cpu> model(tiny_decoder);
  const auto gain = model.parameters()[1];
  const auto go = [&](double value) {
    gain.assign(Op<Cpu>().full(gain.shape(), value));
    Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{});
    train(model, optimizer, text(), {.steps = 20});
  };
  CHECK_THROWS_WITH(go(NAN), ContainsSubstring(gain.name()) && !ContainsSubstring("learning rate"));
  CHECK_THROWS_WITH(go(3e38), ContainsSubstring("overflows"));
}

TEST_CASE("pruning reads each checkpoint's record once, however many milestones there are") {
  const TempDir dir;
  detail::RunFolder folder(dir.path(), false);
  dir.write("whole/weights.safetensors", "");
  dir.write("whole/optimizer.safetensors", "");
  std::filesystem::create_directory(dir / "checkpoints");
  Index records_read = 0;
  for (Index step = 1; step <= 440; ++step) {
    std::filesystem::copy(dir / "whole", folder.path_of_step(step));
    detail::write_checkpoint_record(folder.path_of_step(step), {.step = step, .milestone = step % 11 != 0});
    if (step < 20) continue;  // These are an earlier job's.
    folder.add_checkpoint(step);
    records_read += folder.prune(3);
  }
  CHECK(records_read == 440 - 3);
  CHECK(list_checkpoints(dir.path()).size() == 400 + 1);
}

TEST_CASE("a run knows its checkpoint's data, and compares a newer setting only if that has it") {
  const TempDir dir;
  const auto go = [&](Index steps, const Settings& newer) {
    TrainingRun run({.folder = dir.path(), .resume = true});
    CHECK(run.will_resume() == (steps > 1));
    CHECK(run.will_resume_on(text()) == (steps > 1));
    CHECK_FALSE(run.will_resume_on(text(2)));
    const Decoder<Cpu> model(tiny_decoder);
    Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{});
    return run.train(model, optimizer, text(), {.steps = steps}, {.fixed_if_recorded = newer}).step;
  };
  CHECK(go(1, {}) == 1);
  CHECK(go(2, {{"the base", "a"}}) == 2);
  CHECK_THROWS_WITH(go(3, {{"the base", "b"}}), ContainsSubstring("the base was a, and is now b"));
}

/// A user's shard, which unlike a mapped one does not notice that it has changed.
struct RepeatedId {
  static Index count() { return 1; }
  static Index tokens(Index /*shard*/) { return 200; }
  static std::string name(Index /*shard*/) { return "the shard"; }
  void read(Index /*shard*/, Index /*first*/, std::span<TokenId> ids) const { std::ranges::fill(ids, *id); }

  const TokenId* id;
};

TEST_CASE("a run warns of data that was rewritten under it") {
  for (const bool rewrites : {false, true}) {
    const TempDir dir;
    TokenId id = 0;
    const TokenSource<RepeatedId> shard(RepeatedId{&id}, {.sequence_length = 8});
    const auto rewrite = [&](const StepMetrics&) { id = rewrites ? 1 : 0; };
    std::string notes;
    TrainingRun run({.folder = dir / "run", .on_note = [&](const std::string& note) { notes += note; }});
    const Decoder<Cpu> model(tiny_decoder);
    Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{});
    run.train(model, optimizer, shard, {.steps = 2, .on_step = rewrite});
    CHECK((notes.find("data changed during the run") != std::string::npos) == rewrites);
  }
}

}  // namespace quern::test::long_run
