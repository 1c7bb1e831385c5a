#include "quern/train/pretraining/budget.hpp"

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/pretraining/recipe.hpp"
#include "quern/train/training_bytes.hpp"
#include "support/tensors.hpp"

namespace quern::test::budgets {

/// A machine whose times are known, and whose small models waste most of it.
struct Machine {
  Pace pace_of(const DecoderConfig& model, Index batch) const {
    const double token = (detail::DecoderCounts(model, {.rank = 0}).hidden + 2e6) / speed;
    return {token * static_cast<double>(batch * 128), token / 2};
  }

  Budget budget(double seconds, Index data = Index{1} << 40) {
    spent = seconds / 20;
    return {.seconds = seconds,
            .length = 128,
            .training_tokens = data,
            .validation_tokens = 1 << 20,
            .model = model,
            .measure =
                [this](const DecoderConfig& sizes, Index batch, double time) {
                  spent += time + pace_of(sizes, batch).step;
                  return pace_of(sizes, batch);
                },
            .spent = [this] { return spent; }};
  }

  static DecoderConfig model(Index layers) { return Recipe::fast().config({.vocab = 4096, .layers = layers}); }

  double end_of(const BudgetPlan& plan) const {
    const Pace pace = pace_of(model(plan.layers), plan.batch);
    const Index evaluations = plan.eval_every > 0 ? detail::ceil_div(plan.steps, plan.eval_every) : 1;
    const Index scored = evaluations * (plan.eval_tokens > 0 ? plan.eval_tokens : 1 << 20);
    return spent + static_cast<double>(plan.steps) * pace.step + static_cast<double>(scored) * pace.validated_token;
  }

  double speed = 3e10, spent = 0;
};

TEST_CASE("a plan fills its time, with a larger model and batch the more there is") {
  Machine machine;
  BudgetPlan before;
  for (const double seconds : {60.0, 3600.0, 86400.0 * 7}) {
    const BudgetPlan plan = plan_budget(machine.budget(seconds));
    CHECK_THAT(machine.end_of(plan), WithinRel(seconds, 0.005));  // Only a part of a step is left over.
    CHECK(machine.spent < 0.09 * seconds);
    CHECK((plan.layers > before.layers && plan.batch > before.batch && plan.steps > before.steps));
    before = plan;
  }
}

TEST_CASE("a plan keeps what is given, and heeds the data, the memory and the ranks") {
  Machine machine;
  Budget given = machine.budget(3600);
  given.layers = 2;
  given.batch = 7;
  given.eval_every = 500;
  given.eval_tokens = 0;
  const BudgetPlan kept = plan_budget(given);
  CHECK((kept.layers == 2 && kept.batch == 7 && kept.eval_every == 500 && kept.eval_tokens == 0));
  const Pace pace = machine.pace_of(Machine::model(2), 7);
  const double evaluation = pace.validated_token * (1 << 20);
  CHECK(machine.end_of(kept) <= 3600);
  CHECK(machine.end_of(kept) > 3600 - pace.step - evaluation);  // One more step may bring one more evaluation.

  const BudgetPlan usual = plan_budget(machine.budget(3600));
  CHECK(plan_budget(machine.budget(3600, 500000)).layers > usual.layers);
  Budget cramped = machine.budget(3600);
  cramped.fits = [](const DecoderConfig& model) { return model.layers <= 2; };
  cramped.ranks = 3;
  const BudgetPlan small = plan_budget(cramped);
  CHECK((usual.layers > 2 && small.layers == 2 && small.batch % 3 == 0));

  CHECK(plan_budget(machine.budget(0.001)).steps == 1);
  CHECK_THROWS_WITH(plan_budget(machine.budget(0)), ContainsSubstring("positive time"));
}

TEST_CASE("a plan counts the steps that have a sampled softmax, and a pace leaves out a compilation") {
  Budget budget = Machine().budget(100);
  budget.layers = 1;
  budget.spent = [] { return 0.0; };
  budget.measure = [](const DecoderConfig&, Index, double) { return Pace{1, 0, 0.25}; };
  budget.sampled_steps = [](Index steps) { return std::max<Index>(steps - 80, 0); };
  CHECK(plan_budget(budget).steps == 80 + 20 * 4);
  CHECK(detail::usual_time({1, 30, 2, 1.5}) == 1.5);
}

TEST_CASE("timing takes a step more than it counts, and times validation if there is any") {
  const TokenSource<MemoryShards> tokens(random_ids(500, 20, 1), {.sequence_length = 8});
  const Decoder<Cpu> model({.vocab = 20, .layers = 1, .width = 16});
  Optimizer<AdamW> optimizer(model.parameters());
  const Pace bare = time_steps(model, optimizer, NextToken(tokens), {.batch_size = 2}, 0);
  CHECK((optimizer.steps() == 2 && bare.step > 0 && bare.validated_token == 0));
  CHECK(time_steps(model, optimizer, NextToken(tokens), {.batch_size = 2, .validation = tokens}, 0).validated_token >
        0);
}

}  // namespace quern::test::budgets
