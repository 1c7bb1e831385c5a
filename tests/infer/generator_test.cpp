#include "quern/infer/generator.hpp"

#include <map>
#include <set>

#include "quern/infer/generate.hpp"
#include "support/families.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::engine {

/// A decoder without its cache, as a user's own architecture is.
struct Uncached {
  Decoder<Cpu> model;
  Cpu& backend() const { return model.backend(); }
  std::vector<Parameter<Cpu>> parameters() const { return model.parameters(); }
  Loss<Cpu> loss(const Batch& batch) const { return model.loss(batch); }
  Index context() const { return model.context(); }
  Index vocab() const { return model.vocab(); }
  Tensor<Cpu> next_logits(std::span<const TokenId> ids) const { return model.next_logits(ids); }
};
static_assert(CachedModel<Decoder<Cpu>> && !CachedModel<Uncached>);

/// Always takes the id after the last.
struct Counter {
  static Cpu& backend() { return default_backend<Cpu>(); }
  static std::vector<Parameter<Cpu>> parameters() { return {}; }
  static Loss<Cpu> loss(const Batch&) { return {}; }
  static Index context() { return 50; }
  static Index vocab() { return 256; }
  static std::vector<TokenId> stop_ids() { return {'m'}; }
  static Tensor<Cpu> next_logits(std::span<const TokenId> ids) {
    const Op<Cpu> op;
    return op.cast(op.equal(op.iota({vocab()}, 0), ids.back() + 1), DType::f32) * 1000;
  }
};

Decoder<Cpu> small_model(std::size_t family = 0) { return scrambled<Cpu>(every_family()[family]); }

TEST_CASE("equal prompts are read once, and a later request copies a running one's start") {
  for (const DecoderConfig& config : every_family()) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    const Ids prompt = random_ids(22, 11, 1);
    Generator generator(model, {}, {.max_sequences = 4, .chunk = 8});
    const std::vector<Generation> together = generator.generate_batch({prompt, {3}, prompt, prompt}, {.max_tokens = 6});
    for (const std::uint64_t seed : {0, 2, 3}) {
      CHECK(together[seed].ids == Generator(model).generate(prompt, {.max_tokens = 6, .seed = seed}).ids);
      CHECK(together[seed].reused_tokens == (seed == 0 ? 0 : 22));
    }
  }
  const Decoder<Cpu> model = small_model();
  Ids prompt = random_ids(22, 11, 1);
  Generator generator(model);
  generator.submit(prompt, {.max_tokens = 9});
  generator.step();
  prompt[20] = (prompt[20] + 1) % 11;
  const Generation later = generator.generate(prompt, {.max_tokens = 4});
  CHECK(later.reused_tokens == 20);
  CHECK(later.ids == Generator(model).generate(prompt, {.max_tokens = 4}).ids);
}

TEST_CASE("prompts that arrive together read a long common start once") {
  DecoderConfig config = every_family()[0];
  config.context = 200;
  const Decoder<Cpu> model = scrambled<Cpu>(config);
  std::vector<Ids> prompts(3, random_ids(100, 11, 1));
  for (const TokenId i : {0, 1, 2}) prompts[i][90] = i;
  const std::vector<Generation> together =
      Generator(model, {}, {.chunk = 50}).generate_batch(prompts, {.max_tokens = 5});
  for (const std::uint64_t i : {0, 1, 2}) {
    CHECK(together[i].reused_tokens == (i == 0 ? 0 : 90));
    CHECK(together[i].ids == Generator(model).generate(prompts[i], {.max_tokens = 5, .seed = i}).ids);
  }
  CHECK(Generator(model).generate_batch(prompts, {.max_tokens = 1})[2].reused_tokens == 90);
}

TEST_CASE("a request that waits for another with its prompt goes on if that one is cancelled") {
  const Decoder<Cpu> model = small_model();
  const Ids prompt = random_ids(22, 11, 1);
  Generator generator(model, {}, {.chunk = 8});
  const Index first = generator.submit(prompt, {.max_tokens = 4});
  generator.submit(prompt, {.max_tokens = 4});
  generator.step();
  generator.cancel(first);
  Ids last;
  while (generator.busy()) {
    for (const Generation& result : generator.step()) last = result.ids;
  }
  CHECK(last == Generator(model).generate(prompt, {.max_tokens = 4}).ids);
}

TEST_CASE("texts are the same in a batch, alone, and without a cache") {
  std::vector<Ids> prompts;
  for (const Index length : {1, 19, 3, 2, 3, 7, 8}) prompts.push_back(random_ids(length, 11, prompts.size()));
  for (const DecoderConfig& config : every_family()) {
    const Uncached plain{scrambled<Cpu>(config)};
    // Drawn ids vary more than the likeliest ones, and the stop id makes sequences leave at different steps.
    GenerateOptions options{.max_tokens = 20, .seed = 5, .stop_ids = {4}};
    Generator generator(plain.model, {}, {.max_sequences = 3, .chunk = 8});
    const std::vector<Generation> batch = generator.generate_batch(prompts, options);
    for (std::size_t i = 0; i < prompts.size(); ++i, ++options.seed) {
      CHECK(batch[i].ids == generate(plain, prompts[i], options));
      CHECK(batch[i].ids == generate(plain.model, prompts[i], options));
      CHECK(batch[i].finish == (batch[i].ids.size() == 20 ? FinishReason::max_tokens : FinishReason::stop_id));
    }
  }
}

TEST_CASE("under LongRoPE, a text that outgrows the original context is read again") {
  DecoderConfig config = every_family()[0];
  config.rope_scaling = {.original_context = 8,
                         .kind = RopeScalingKind::longrope,
                         .short_divisors = {1, 1, 2, 2},
                         .long_divisors = {5, 4, 3, 9}};
  const Uncached plain{scrambled<Cpu>(config)};
  Generator generator(plain.model, {}, {.max_sequences = 2, .chunk = 4});
  const Ids text = random_ids(13, 11, 1), start(text.begin(), text.begin() + 5);
  // In the second round, each prompt finds its start in a slot that was read for another length.
  for (const std::vector<Ids>& prompts : {std::vector{text, start}, std::vector{start, text}}) {
    GenerateOptions options{.max_tokens = 20, .temperature = 0.3};
    const std::vector<Generation> batch = generator.generate_batch(prompts, options);
    for (std::size_t i = 0; i < prompts.size(); ++i, ++options.seed)
      CHECK(batch[i].ids == generate(plain, prompts[i], options));
  }
}

TEST_CASE("requests join while others run, wait for a slot, and can be cancelled") {
  const Decoder<Cpu> model = small_model();
  Generator generator(model, {}, {.max_sequences = 2, .chunk = 4});
  const Ids early{1, 2}, late = random_ids(13, 11, 1);
  std::map<Index, Generation> results;
  const auto step = [&] {
    for (const Generation& result : generator.step()) results[result.request] = result;
  };
  Index streamed = 0;
  const Index first = generator.submit(early, {.max_tokens = 30, .on_token = [&](TokenId) { ++streamed; }});
  step();
  const Index second = generator.submit(late, {.max_tokens = 9});
  const Index third = generator.submit(early, {.max_tokens = 3});
  const Index never = generator.submit(late);
  const Index before = streamed;
  for (int i = 0; i < 6; ++i) step();
  CHECK(streamed == before + 6);  // The long prompt has not held it up.
  CHECK(results.empty());
  generator.cancel(first);
  generator.cancel(never);
  while (generator.busy()) step();
  CHECK(results.at(first).finish == FinishReason::cancelled);
  CHECK(results.at(first).ids == generate(model, early, {.max_tokens = before + 6}));
  CHECK(results.at(second).ids == generate(model, late, {.max_tokens = 9}));
  CHECK(results.at(third).ids == generate(model, early, {.max_tokens = 3}));
  CHECK(results.at(never).ids.empty());
}

TEST_CASE("a prompt reuses the cache where it can, but never across a change of adapter") {
  Decoder<Cpu> model = small_model();
  Generator generator(model);
  const Ids prompt = random_ids(10, 11, 1);
  const GenerateOptions options{.max_tokens = 25};
  const Generation base = generator.generate(prompt, options);
  const Generation again = generator.generate(prompt, options);
  CHECK((base.reused_tokens == 0 && again.reused_tokens == 9 && again.ids == base.ids));

  const Adapter<Cpu> adapter = model.add_adapter({.rank = 4});
  scramble(std::vector(model.parameters().end() - 2 * std::ssize(adapter.updates), model.parameters().end()));
  const Generation adapted = generator.generate(prompt, options);
  CHECK((adapted.reused_tokens == 0 && adapted.ids != base.ids && adapted.ids == generate(model, prompt, options)));
  model.detach();
  CHECK(generator.generate(prompt, options).ids == base.ids);

  const Decoder<Cpu> windowed = small_model(2);
  Generator ring(windowed, {}, {.chunk = 2});
  const Ids once = ring.generate(prompt, options).ids;
  const Generation overwritten = ring.generate(prompt, options);
  CHECK((overwritten.reused_tokens == 0 && overwritten.ids == once));
}

TEST_CASE("a quantized model generates as it does without a cache, and keeps 16-bit keys by default") {
  Uncached plain{scrambled<Cpu>(every_family()[0], {.int8_activations = false})};
  plain.model.apply_quantization({{.bits = 4, .group = 32}});
  Generator wide(plain.model, {}, {.cache_dtype = DType::f32}), narrow(plain.model);
  const Ids prompt = random_ids(10, 11, 1);
  CHECK(wide.generate(prompt, {.max_tokens = 25}).ids == generate(plain, prompt, {.max_tokens = 25}));
  narrow.generate(prompt, {.max_tokens = 25});
  CHECK(2 * narrow.cache_bytes() == wide.cache_bytes());
}

TEST_CASE("a text that fills the context ends, or goes on from its later half") {
  const Decoder<Cpu> model = small_model(5);  // GPT-2, which has no position past its 40
  Generator generator(model);
  Ids ids = random_ids(38, 11, 1);
  const Generation stopped = generator.generate(ids, {.temperature = 0, .stop_at_context = true});
  CHECK((stopped.finish == FinishReason::context && stopped.ids.size() == 3));
  const Generation longer = generator.generate(ids, {.max_tokens = 10, .temperature = 0});
  CHECK(longer.forgotten_tokens == 21);
  ids.insert(ids.end(), stopped.ids.begin(), stopped.ids.end());
  CHECK(Ids(longer.ids.begin() + 3, longer.ids.end()) ==
        generate(model, std::span(ids).last(20), {.max_tokens = 7, .temperature = 0}));
  CHECK_THROWS_WITH(generator.generate(ids), ContainsSubstring("41 tokens, but the context is 40"));
  CHECK_THROWS_WITH(Generator(model, {}, {.context = 41}), ContainsSubstring("the model's is 40"));
}

TEST_CASE("a text ends at the model's stop id, a stop string, its limit or on request") {
  const Counter model;
  Generator generator(model, Tokenizer::bytes());
  std::string shown;
  const auto ends = [&](GenerateOptions options, const char* text, FinishReason reason) {
    shown.clear();
    options.on_text = [&](std::string_view piece) { shown += piece; };
    const Generation result = generator.generate("abc", options);
    return result.text == text && shown == text && result.finish == reason;
  };
  CHECK(ends({}, "defghijkl", FinishReason::stop_id));
  CHECK(ends({.max_tokens = 11, .ignore_eos = true}, "defghijklmn", FinishReason::max_tokens));
  CHECK(ends({.max_tokens = 0}, "", FinishReason::max_tokens));
  CHECK(ends({.stop_strings = {"cd", "ghi"}}, "def", FinishReason::stop_string));
  CHECK(ends({.max_tokens = 5, .stop_strings = {"ghi"}}, "defgh", FinishReason::max_tokens));
  CHECK(ends({.should_stop = [&] { return shown.size() >= 4; }}, "defg", FinishReason::cancelled));
}

TEST_CASE("ids that the tokenizer lacks are never drawn") {
  detail::Json file = tiny_json();
  file["model"]["vocab"]["ab"] = 5;
  const Decoder<Cpu> model = small_model();
  const Ids ids = Generator(model, tokenizer_from(file)).generate("a", {.temperature = 100}).ids;
  CHECK(std::set(ids.begin(), ids.end()) == std::set{0, 1, 5});
}

TEST_CASE("a callback that throws cancels its own request and no other") {
  const Decoder<Cpu> model = small_model();
  Generator generator(model);
  const Ids prompt{1, 2, 3};
  int calls = 0;
  generator.submit(prompt, {.on_token = [&](TokenId) { detail::require(++calls < 4, "the reader has left"); }});
  const Index other = generator.submit(prompt, {.max_tokens = 20});
  std::map<Index, Generation> results;
  const auto finish = [&] {
    while (generator.busy()) {
      for (const Generation& result : generator.step()) results[result.request] = result;
    }
  };
  CHECK_THROWS_WITH(finish(), "the reader has left");
  finish();
  CHECK(results.at(0).finish == FinishReason::cancelled);
  CHECK(results.at(other).ids == generate(model, prompt, {.max_tokens = 20}));

  CHECK_THROWS_WITH(generator.generate(prompt, {.on_token = [&](TokenId) { generator.step(); }}),
                    ContainsSubstring("only submit and cancel"));
  CHECK_THROWS_WITH(generator.generate_batch({prompt, {}}), ContainsSubstring("prompt is empty"));
  CHECK_FALSE(generator.busy());
}

TEST_CASE("decoding takes no new memory, and gives the same ids on any number of threads") {
  std::vector<Ids> texts;
  for (const int threads : {1, 3}) {
    Cpu backend({.threads = threads});
    const Decoder<Cpu> model({.vocab = 500, .layers = 2, .width = 192, .heads = 3, .kv_heads = 1},
                             {.frozen = true, .quantization = ModelQuantization{{.bits = 4}}}, backend);
    std::vector<Index> used;
    const auto note = [&](TokenId) { used.push_back(backend.memory().in_use); };
    texts.push_back(generate(model, random_ids(50, 500, 1), {.max_tokens = 100, .on_token = note}));
    CHECK(used[2] == used.back());
  }
  CHECK(texts[0] == texts[1]);
}

}  // namespace quern::test::engine
