// One thread trains while another generates. The thread sanitizer watches this; without it, the results must not
// change.
#include <barrier>
#include <future>

#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/infer/generate.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/train.hpp"
#include "support/tensors.hpp"

namespace quern::test::beside_training {

constexpr int rounds = 12;
const DecoderConfig config{.vocab = 256, .layers = 2, .width = 64};

/// Both kinds of work call `meet` before each round.
std::vector<double> losses(const Tokenizer& tokenizer, const std::function<void()>& meet) {
  Cpu backend({.threads = 2});
  const Decoder<Cpu> model(config, {}, backend);
  Optimizer<Muon, AdamW> optimizer(model.parameters());
  std::vector<double> all;
  for (int round = 0; round < rounds; ++round) {
    meet();
    const TokenSource<MemoryShards> tokens(
        tokenizer.encode("A quern grinds corn into flour, round " + std::to_string(round)), {.sequence_length = 16});
    const Sampler<FeistelPermutation> sampler(tokens.size(), {.seed = 1});
    auto loss = model.loss(training_batch(tokens, sampler, {.micro_step = 0, .batch_size = 2}));
    loss.backward();
    optimizer.step();
    all.push_back(loss.mean());
  }
  return all;
}

std::string samples(const Tokenizer& tokenizer, const std::function<void()>& meet) {
  Cpu backend({.threads = 2});
  const Decoder<Cpu> model(config, {}, backend);
  std::string text;
  for (std::uint64_t round = 0; round < rounds; ++round) {
    meet();
    text += tokenizer.decode(generate(model, tokenizer.encode("A quern"), {.max_tokens = 8, .seed = round}));
  }
  return text;
}

TEST_CASE("one thread trains while another generates, with a backend each and one tokenizer") {
  const Tokenizer tokenizer = Tokenizer::bytes();
  std::barrier barrier(2);
  const auto in_step = [&](const auto& work) {
    // One that ends early, by an exception, must not leave the other waiting.
    const std::shared_ptr<void> leave(nullptr, [&](void*) { barrier.arrive_and_drop(); });
    return work(tokenizer, [&] { barrier.arrive_and_wait(); });
  };
  auto training = std::async(std::launch::async, [&] { return in_step(losses); });
  const std::string text = in_step(samples);
  const std::vector<double> together = training.get();

  CHECK(together == losses(tokenizer, [] {}));
  CHECK(together.back() < together.front());
  CHECK(text == samples(tokenizer, [] {}));
  CHECK(text.size() == std::size_t{8} * rounds);
}

}  // namespace quern::test::beside_training
