// Models with recurrences, experts or shared keys: what one sequence must never learn of another, and their caches.
#include "quern/dist/sharded_optimizer.hpp"
#include "quern/infer/generator.hpp"
#include "quern/optim/optimizer.hpp"
#include "support/families.hpp"
#include "support/recorder.hpp"
#include "support/thread_ranks.hpp"

namespace quern::test::hybrids {

using Ids = std::span<const TokenId>;
using Values = std::vector<float>;

std::vector<DecoderConfig> all() {
  return hybrid_families({.vocab = 11, .width = 32, .heads = 4, .kv_heads = 2, .ffn = 64, .context = 400});
}
DecoderConfig with_delta_rule() { return all()[1]; }
DecoderConfig with_experts() { return all()[2]; }

Values after(const Decoder<Cpu>& model, KvCache<Cpu>& cache, Index slot, Ids ids) {
  return model.logits(cache.feed(std::vector<CacheFeed>{{slot, ids}})).to_vector();
}

TEST_CASE("a long sequence has the same states alone, in a batch, packed, and in chunks of any size") {
  constexpr Index length = 150, before = 37;
  const std::vector<TokenId> ids = random_ids(length, 11, 1), other = random_ids(length, 11, 2);
  const Op<Cpu> op;
  for (const DecoderConfig& config : all()) {
    CAPTURE(name_of(config.family));
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    const Values alone = model.hidden_states({1, length, ids}).to_vector();

    Batch both{2, length, other};
    both.inputs.insert(both.inputs.end(), ids.begin(), ids.end());
    CHECK(same_within_rounding(op.slice(model.hidden_states(both), 0, 1, 1).to_vector(), alone));

    Batch packed{1, before + length, {other.begin(), other.begin() + before}};
    packed.inputs.insert(packed.inputs.end(), ids.begin(), ids.end());
    for (std::int32_t at = 0; at < packed.length; ++at) packed.positions.push_back(at < before ? at : at - before);
    CHECK(same_within_rounding(op.slice(model.hidden_states(packed), 1, before, length).to_vector(), alone));

    for (const Index chunk : {1, 2, 3, 4, 47, 48, 49, 100, 150}) {
      KvCache<Cpu> cache(model.cache_layers(), {.chunk = chunk});
      Values logits;
      for (Index first = 0; first < length; first += chunk) {
        const Ids part = Ids(ids).subspan(first, std::min(chunk, length - first));
        const auto feeds = std::vector<CacheFeed>{{0, part, std::ssize(part)}};
        for (const float logit : model.logits(cache.feed(feeds)).to_vector()) logits.push_back(logit);
      }
      CHECK(same_within_rounding(logits, model.logits(ids).to_vector()));
    }
  }
}

TEST_CASE("a slot whose states are not finite does not spoil the next sequence") {
  const std::vector<TokenId> ids = random_ids(9, 11, 1);
  for (const DecoderConfig& config : {all()[0], with_delta_rule()}) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    KvCache<Cpu> cache(model.cache_layers());
    for (const Index length : {1, 9}) {
      const CachedPass<Cpu> pass = cache.feed(std::vector<CacheFeed>{{0, Ids(ids).first(length)}, {1, ids}});
      const Index layer = config.recurrent_layers[0];
      for (Index state = 0; state < std::ssize(model.cache_layers()[layer].states); ++state)
        pass.keep(layer, state, pass.recall(layer, state, DType::f32) * std::nan(""));
      const Values first = Op<Cpu>().slice(model.logits(pass), 0, 0, 1).to_vector();
      CHECK(same_within_rounding(first, model.next_logits(Ids(ids).first(length)).to_vector()));
      for (const Index slot : {0, 1}) cache.rewind(slot, 0);
    }
  }
}

TEST_CASE("a fork and its source go on apart") {
  const std::vector<TokenId> first{1, 2, 3, 4, 5, 6, 7}, second{1, 2, 3, 4, 5, 9, 9};
  for (const DecoderConfig& config : every_family()) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    KvCache<Cpu> cache(model.cache_layers());
    after(model, cache, 1, Ids(first).first(5));
    cache.fork(1, 3);
    CHECK(cache.length(3) == 5);
    CHECK(same_within_rounding(after(model, cache, 3, Ids(second).last(2)), model.next_logits(second).to_vector()));
    CHECK(same_within_rounding(after(model, cache, 1, Ids(first).last(2)), model.next_logits(first).to_vector()));
  }
  CHECK_THROWS_WITH(KvCache<Cpu>({}).fork(0, -1), ContainsSubstring("cannot fork"));
}

TEST_CASE("a recurrence rewinds only to its latest snapshots") {
  const std::vector<TokenId> ids = random_ids(12, 11, 1);
  for (const DecoderConfig& config : {all()[0], with_delta_rule()}) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    KvCache<Cpu> cache(model.cache_layers());
    cache.reserve(3, 12);
    const Index without_snapshots = cache.bytes();
    for (const Index first : {0, 3, 6, 9}) {
      cache.snapshot(2);
      after(model, cache, 2, Ids(ids).subspan(first, 3));
    }
    CHECK(cache.bytes() > without_snapshots);
    CHECK_THROWS_WITH(cache.rewind(2, 11), ContainsSubstring("cannot rewind"));
    CHECK((std::array{cache.rewindable(2, 12), cache.rewindable(2, 11), cache.rewindable(2, 8),
                      cache.rewindable(2, 5)} == std::array<Index, 4>{12, 9, 6, 0}));
    cache.fork(2, 0);
    const std::vector<TokenId> changed{ids[0], ids[1], ids[2], ids[3], ids[4], ids[5], 7, 7, 7, 7};
    for (const Index slot : {2, 2, 0}) {
      cache.rewind(slot, 6);
      CHECK(same_within_rounding(after(model, cache, slot, Ids(changed).last(4)),
                                 model.next_logits(changed).to_vector()));
      CHECK_FALSE(cache.can_rewind(slot, 9));
    }
  }
}

TEST_CASE("a chat's next turn reads only what is new, also if the template rewrites the last one's end") {
  const Decoder<Cpu> model = scrambled<Cpu>(with_delta_rule());
  const GenerateOptions options{.max_tokens = 20, .temperature = 0};
  Generator generator(model);
  std::vector<TokenId> prompt = random_ids(100, 11, 1);
  const auto next_turn = [&] {
    for (const TokenId id : random_ids(40, 11, prompt.size())) prompt.push_back(id);
    Generation result = generator.generate(prompt, options);
    CHECK(result.ids == Generator(model).generate(prompt, options).ids);
    return result;
  };
  for (const TokenId id : generator.generate(prompt, options).ids) prompt.push_back(id);
  CHECK(next_turn().reused_tokens == 119);
  prompt[160 - 4] = (prompt[160 - 4] + 1) % 11;
  CHECK(next_turn().reused_tokens == 160 - 16);
  CHECK(generator.generate(prompt, options).reused_tokens == 200 - 16);
}

TEST_CASE("the delta rule's backward pass holds a state for each chunk, not for each token") {
  constexpr Index length = 2000, size = 64;
  Cpu backend({.threads = 1});
  const Op op(backend);
  const auto qkv = op.random_normal({1, length, 3 * size}).tracked(), halves = op.full({1, length, 1}, 0.5);
  op.sum(op.gated_delta_rule(qkv, -halves, halves, {1, size})).backward();
  CHECK(backend.memory().peak < length * size * size * 4 / 4);
}

TEST_CASE("computing the layers again changes no gradient, with the balancing loss too") {
  for (DecoderConfig config : all()) {
    if (config.experts.count > 0) config.experts.balancing = 0.5;
    Decoder<Cpu> model = scrambled<Cpu>(config);
    Batch batch = random_batch(2, 60, 11);
    std::fill_n(batch.labels.begin(), 50, ignored_label);
    const Values kept = gradients_of(model, {batch});
    model.recompute_activations(true);
    CHECK(same_within_rounding(gradients_of(model, {batch}), kept));
    if (config.experts.count == 0) continue;
    model.balance_experts(0);
    CHECK_FALSE(same_within_rounding(gradients_of(model, {batch}), kept));
  }
}

TEST_CASE("padding does not count toward the load of the experts") {
  const Decoder<Cpu> model = scrambled<Cpu>(with_experts());
  const Batch plain = random_batch(1, 30, 11);
  const double expected = model.loss(plain).terms.at(0).sum.item();
  CHECK(expected > 30 * 2 * 0.9);         // An even load gives 2 for each token.
  for (const Index length : {31, 200}) {  // The second is packed.
    Batch padded = plain;
    padded.length = length;
    padded.inputs.resize(length, 3);
    padded.labels.resize(length, ignored_label);
    CHECK(std::abs(model.loss(padded).terms.at(0).sum.item() - expected) <= 64 * 0x1p-24 * expected);
  }
  CHECK_THROWS_WITH(Decoder<Cpu>(tiny_decoder).balance_experts(1), ContainsSubstring("no experts"));
}

TEST_CASE("Muon takes each expert by itself, and leaves one that got no token as it is") {
  DecoderConfig config = with_experts();
  config.experts.count = 40;
  const Decoder<Cpu> model(config);
  const Parameter<Cpu> stack = *model.find_matrix("model.layers.0.mlp.experts.down_proj")->parameter();
  const Op<Cpu> op;
  Optimizer<Muon, AdamW> optimizer(model.parameters());
  model.loss(random_batch(1, 3, 11)).backward();
  const auto before = op.cast(stack.master(), DType::f32), gradient = op.cast(stack.gradient(), DType::f32);
  CHECK(std::isfinite(optimizer.step().gradient_norm.item()));

  Index idle = 0;
  for (Index expert = 0; expert < 40; ++expert) {
    const auto own = [&](const Tensor<Cpu>& all_rows) { return op.slice(all_rows, 0, expert * 32, 32); };
    const Parameter<Cpu> single("single", Role::hidden_matrix, own(before));
    single.set_gradient(own(gradient) / 3);
    Optimizer<Muon>({single}).step();
    if (length(own(gradient).to_vector()) == 0) {
      ++idle;
      CHECK(own(stack.master()).to_vector() == own(before).to_vector());
    }
    // The gradient's rank is at most 3, and Muon raises the rounding in its other directions up to a thousandfold.
    const Values step = (single.master() - own(before)).to_vector();
    CHECK(distance((own(stack.master()) - own(before)).to_vector(), step) <= 1000 * 64 * 0x1p-24 * length(step));
  }
  CHECK((idle >= 34 && idle <= 38));
}

TEST_CASE("every step of a hybrid is the same program, and reads nothing back") {
  for (DecoderConfig config : all()) {
    if (config.experts.count > 0) config.experts.balancing = 0.5;
    Recorder backend;
    const Decoder<Recorder> model(config, {.precision = DType::bf16}, backend);
    Optimizer<Muon, AdamW, Recorder> optimizer(model.parameters());
    backend.steps.clear();
    for (int step = 0; step < 3; ++step) {
      Batch batch = random_batch(2, 8, 11, step);
      std::fill_n(batch.labels.begin(), step, ignored_label);
      model.loss(batch).backward();
      optimizer.step();
    }
    REQUIRE(backend.steps.size() == 3);
    CHECK(backend.steps[1] == backend.steps[2]);
  }
}

TEST_CASE("a hybrid's gradients and steps are the same on any number of threads and ranks") {
  for (const DecoderConfig& config : all()) {
    const auto gradients_on = [&](int threads) {
      Cpu backend({.threads = threads});
      return gradients_of(Decoder<Cpu>(config, {}, backend), {random_batch(3, 70, 11)});
    };
    CHECK(gradients_on(1) == gradients_on(3));

    // A sum of two gradients is the same in either order.
    const Decoder<Cpu> alone(config);
    Optimizer<Muon, AdamW> plain(alone.parameters());
    const auto ranked = ThreadRanks::run(2, [&](ThreadRanks& ranks, Cpu& backend) {
      const Decoder<Cpu> model(config, {}, backend);
      ShardedOptimizer<ThreadRanks, Muon, AdamW> optimizer(ranks, model.parameters());
      model.loss(random_batch(2, 40, 11, ranks.rank())).backward();
      optimizer.step();
      return all_weights(model.parameters());
    });
    std::vector<Tensor<Cpu>> firsts;
    alone.loss(random_batch(2, 40, 11, 0)).backward();
    for (const auto& parameter : alone.parameters()) {
      firsts.push_back(parameter.gradient());
      if (!parameter.frozen()) parameter.set_gradient(Op<Cpu>().zeros(parameter.shape()));
    }
    alone.loss(random_batch(2, 40, 11, 1)).backward();
    for (std::size_t i = 0; const auto& parameter : alone.parameters()) {
      if (const Tensor<Cpu>& first = firsts[i++]) parameter.set_gradient(first + parameter.gradient());
    }
    plain.step();
    for (const Values& weights : ranked) CHECK(weights == all_weights(alone.parameters()));
  }
}

TEST_CASE("the usual targets of LoRA choose experts that replace a feed-forward layer, and not those beside one") {
  const auto adapted_stacks = [](const DecoderConfig& config, const std::vector<std::string>& targets) {
    const Adapter<Cpu> adapter = Decoder<Cpu>(config).add_adapter({.targets = targets});
    return std::ranges::count_if(adapter.updates, [](const auto& entry) { return entry.second.groups > 1; });
  };
  CHECK(adapted_stacks(with_experts(), {"gate_proj", "up_proj", "down_proj"}) == 2 * 2);
  CHECK(adapted_stacks(all()[3], {"gate_proj", "up_proj", "down_proj"}) == 0);
  CHECK(adapted_stacks(all()[3], {"experts.down_proj"}) == 4);
}

TEST_CASE("sizes that a hybrid cannot have are refused") {
  const auto refuses = [](DecoderConfig config, const auto& change, const char* cause) {
    change(config);
    CHECK_THROWS_WITH(config.resolved(), ContainsSubstring(cause));
  };
  refuses(
      tiny_decoder, [](auto& config) { config.recurrent_layers = {0}; }, "llama model cannot have recurrent_layers");
  refuses(tiny_decoder, [](auto& config) { config.experts.count = 4; }, "llama model cannot have experts");
  refuses(with_experts(), [](auto& config) { config.experts.per_token = 6; }, "6 of 5 experts");
  refuses(with_experts(), [](auto& config) { config.experts.dense_layers = {0, 1}; }, "in no layer");
  refuses(with_delta_rule(), [](auto& config) { config.recurrent_layers = {2}; }, "no layer 2");
  refuses(with_delta_rule(), [](auto& config) { config.settings["linear_num_value_heads"] = 3; }, "not a multiple");
  refuses(with_delta_rule(), [](auto& config) { config.settings["linear_conv_kernel_dim"] = 1.5; }, "whole number");
  refuses(all()[3], [](auto& config) { config.settings["num_kv_shared_layers"] = 3; }, "no earlier layer");
}

}  // namespace quern::test::hybrids
