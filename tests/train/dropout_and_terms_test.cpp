// Training a model that draws random numbers, and whose loss has extra terms.
#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/train/checkpoint.hpp"
#include "quern/train/report/page.hpp"
#include "quern/train/train.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::dropout_and_terms {

TokenSource<MemoryShards> source() { return {random_ids(999, 11, 1), {.sequence_length = 8}}; }

/// A decoder whose adapter has dropout, on a backend of its own.
struct AdapterRun {
  explicit AdapterRun(double dropout, int threads = 1) : cpu({.threads = threads}), model(tiny_decoder, {}, cpu) {
    model.add_adapter({.rank = 2, .dropout = dropout});
    optimizer.emplace(model.parameters(), OptimizerOptions{}, AdamW{.lr = 0.02});
  }

  std::vector<float> weights_after(Index steps) {
    train(model, *optimizer, source(), {.steps = steps, .batch_size = 4, .micro_batch = 2});
    return all_weights(model.parameters());
  }

  Cpu cpu;
  Decoder<Cpu> model;
  std::optional<Optimizer<AdamW>> optimizer;
};

TEST_CASE("dropout gives the same run with recomputation, on more threads, and after a resume") {
  AdapterRun run(0.5), recomputing(0.5, 3), stopped(0.5), resumed(0.5);
  const auto expected = run.weights_after(4);
  CHECK((AdapterRun(0).weights_after(4) != expected));
  AdapterRun evaluating(0.5);
  const EvaluationMode mode(evaluating.cpu);
  CHECK((evaluating.weights_after(4) == AdapterRun(0).weights_after(4)));
  recomputing.model.recompute_activations(true);
  CHECK((recomputing.weights_after(4) == expected));

  const TempDir folder;
  stopped.weights_after(2);
  save_checkpoint(folder / "checkpoint", *stopped.optimizer);
  load_checkpoint(folder / "checkpoint", *resumed.optimizer);
  CHECK((resumed.weights_after(4) == expected));
  CHECK(evaluate(run.model, source()).loss == evaluate(run.model, source()).loss);
}

TEST_CASE("a checkpoint keeps the place in the random stream of a loop of one's own") {
  const TempDir folder;
  AdapterRun first(0), second(0);
  Op(first.cpu).random_bits({3});
  save_checkpoint(folder / "checkpoint", *first.optimizer);
  load_checkpoint(folder / "checkpoint", *second.optimizer);
  CHECK(Op(second.cpu).random_uniform({4}).to_vector() == Op(first.cpu).random_uniform({4}).to_vector());
}

/// Its loss for a token is w, its penalty 3w, and a term that is only logged is the token's id.
class Penalised : public Module<Cpu> {
 public:
  explicit Penalised(Cpu& backend) : Module({}, backend), weight_(make().constant("w", Role::gain, {}, 2)) {}

  static Index vocab() { return 11; }
  Loss<Cpu> loss(const Batch& batch) const {
    const Op op(backend());
    const Tensor<Cpu> sum = weight_.value() * batch.supervised();
    const Tensor<Cpu> ids = op.sum(op.upload(batch.inputs, {std::ssize(batch.inputs)}));
    return {sum, batch.supervised(), {{"penalty <1>", 3 * sum, 0.5}, {"id", ids, 0}}};
  }

 private:
  Parameter<Cpu> weight_;
};

TEST_CASE("a loss's terms train by their weights, and are logged apart over all micro-batches and ranks") {
  const Penalised model(default_backend<Cpu>());
  Optimizer<AdamW> optimizer(model.parameters());
  const StepMetrics whole = train(model, optimizer, source(), {.steps = 1, .batch_size = 4});
  CHECK(whole.loss == 2);
  CHECK(whole.grad_norm == 2.5);
  CHECK(whole.terms.at("penalty <1>") == 6);
  CHECK(whole.terms.at("id") > 0);

  const auto steps = ThreadRanks::run(2, [](ThreadRanks& ranks, Cpu& backend) {
    const Penalised own(backend);
    ShardedOptimizer<ThreadRanks, AdamW> sharded(ranks, own.parameters());
    return train(own, sharded, source(), {.steps = 1, .batch_size = 4, .micro_batch = 1});
  });
  for (const StepMetrics& step : steps) CHECK(step.terms == whole.terms);

  CHECK(detail::read_metrics(to_json_line(whole), 1).at(0).terms == whole.terms);
  detail::report::Page page;
  page.add(whole);
  CHECK_THAT(page.html(), ContainsSubstring("<b>penalty &#60;1&#62;</b>"));
}

}  // namespace quern::test::dropout_and_terms
