#include "quern/train/objectives/sampled_softmax.hpp"

#include <numeric>

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/train.hpp"
#include "support/tensors.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::sampled_softmax {

const DecoderConfig sizes{.vocab = 512, .layers = 1, .width = 16};

TEST_CASE("a sampled loss is the cross-entropy among the candidates, and only their rows of the head learn") {
  const Decoder<Cpu> model(sizes, {.initialization = {.head = 20}});
  const Batch batch{1, 4, {5, 9, 300, 2}, {9, 300, ignored_label, 7}};
  const std::vector<TokenId> candidates{300, 11, 7, 9, 511};
  const std::vector<float> logits = model.logits(batch.inputs).to_vector();
  double expected = 0;
  for (const Index at : {0, 1, 3}) {
    double total = 0;
    for (const TokenId id : candidates) total += std::exp(double{logits[at * 512 + id]});
    expected += std::log(total) - logits[at * 512 + batch.labels[at]];
  }
  const Loss<Cpu> loss = model.sampled_loss(batch, candidates);
  CHECK(loss.count == 3);
  CHECK_THAT(loss.sum.item(), WithinRel(expected, 1e-5));
  loss.backward();
  const std::vector<float> gradient = model.parameters().back().gradient().to_vector();
  for (Index id = 0; id < 512; ++id) CHECK((gradient[id * 16] != 0) == (std::ranges::count(candidates, id) == 1));

  CHECK_THROWS_WITH(model.sampled_loss(batch, std::vector<TokenId>{300, 9}), ContainsSubstring("label 7 is not among"));
  CHECK_THROWS_WITH(model.sampled_loss(batch, std::vector<TokenId>{300, 9, 7, 9}), ContainsSubstring("twice"));
  CHECK_THROWS_WITH(model.sampled_loss(batch, std::vector<TokenId>{300, 9, 7, 512}), ContainsSubstring("outside"));
}

TEST_CASE("with every id a candidate, the gradients are the full loss's, in each precision and with a tied head") {
  const Batch batch{2, 8, random_ids(16, 512, 1), random_ids(16, 512, 2)};
  std::vector<TokenId> all(512);
  std::iota(all.begin(), all.end(), 0);
  for (const bool tied : {false, true}) {
    for (const ModelOptions<Cpu>& how : {ModelOptions<Cpu>{}, {.precision = DType::bf16}, {.int8_training = true}}) {
      DecoderConfig config = sizes;
      config.tie_embeddings = tied;
      const Decoder<Cpu> full(config, how), sampled(config, how);
      full.loss(batch).backward();
      sampled.sampled_loss(batch, all).backward();
      const std::vector<float> expected = all_gradients(full.parameters());
      // The gathered rows' gradient may be rounded to their type once more.
      const double roundoff = how.precision == DType::bf16 ? 0x1p-8 : 0x1p-23;
      CHECK(distance(all_gradients(sampled.parameters()), expected) <= roundoff * length(expected));
    }
  }
}

TEST_CASE("the softmax is sampled in the first steps only, and alike on any ranks and micro-batches") {
  const TokenSource<MemoryShards> tokens(random_ids(3000, 512, 1), {.sequence_length = 12});
  const auto history = [&](int size, Index micro_batch, Index batch = 5) {
    return ThreadRanks::run(size, [&](ThreadRanks& ranks, Cpu& backend) {
      const Decoder<Cpu> model(sizes, {.initialization = {.head = 20}}, backend);
      ShardedOptimizer<ThreadRanks, AdamW> optimizer(ranks, model.parameters());
      std::vector<StepMetrics> steps;
      train(model, optimizer, SampledSoftmax(tokens, 3),
            {.steps = 5, .batch_size = batch, .micro_batch = micro_batch, .on_step = [&](const StepMetrics& step) {
               steps.push_back(step);
             }});
      return steps;
    })[0];
  };
  const std::vector<StepMetrics> alone = history(1, 0);
  for (const StepMetrics& step : alone) {
    REQUIRE(step.measures.contains("softmax_ids") == (step.step <= 3));
    CHECK((step.loss < std::log(512)) == (step.step <= 3));
  }
  CHECK(alone[0].measures.at("softmax_ids") == 64 * std::ceil(alone[0].measures.at("softmax_ids") / 64));
  for (const auto& other : {history(1, 2), history(3, 1), history(8, 0)}) {
    for (std::size_t i = 0; i < alone.size(); ++i) {
      CHECK(other[i].measures == alone[i].measures);
      CHECK_THAT(other[i].loss, WithinRel(alone[i].loss, 1e-5));
    }
  }
  CHECK(history(1, 0, 60)[0].measures.empty());  // Its labels are most of the vocabulary.
}

}  // namespace quern::test::sampled_softmax
