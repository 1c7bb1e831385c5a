#include "quern/infer/generator.hpp"
#include "quern/infer/speculation/speculator.hpp"
#include "support/families.hpp"

namespace quern::test::speculation {

using Ids = std::vector<TokenId>;

Ids guesses_after(const Ids& text, Index count) {
  detail::NgramDrafter drafter;
  Ids ids;
  if (!drafter.prepare(text, 0)) return ids;
  ids.reserve(count);
  while (std::ssize(ids) < count) ids.push_back(drafter.next().value_or(detail::Guess{-1, 0}).id);
  return ids;
}

TEST_CASE("n-grams guess what followed the longest match, or the latest of equals") {
  CHECK(guesses_after({1, 2, 3, 4, 5, 9, 2, 7, 1, 2}, 3) == Ids{3, 4, 5});
  CHECK(guesses_after({2, 3, 2, 4, 8, 2}, 2) == Ids{4, 8});
  CHECK(guesses_after({5, 1, 2, 1}, 5) == Ids{2, 1, 2, 1, 2});
  CHECK(guesses_after({1, 2, 3}, 1).empty());
  CHECK(guesses_after({1}, 1).empty());
}

TEST_CASE("up to 8 tokens in one pass get the bits that they would one by one") {
  const Ids ids = random_ids(25, 11, 1);
  for (DecoderConfig config : every_family()) {
    config.width = 64;
    for (const int bits : {0, 4, 8}) {
      Decoder<Cpu> model = scrambled<Cpu>(config);
      if (bits > 0) model.apply_quantization({{.bits = bits, .group = 32}});
      KvCache<Cpu> cache(model.cache_layers(), {.page = 4});
      if (cache.is_recurrent()) continue;
      const auto read = [&](Index slot, Index first, Index count) {
        return model.logits(cache.feed(std::vector<CacheFeed>{{slot, std::span(ids).subspan(first, count), count}}))
            .to_vector();
      };
      read(0, 0, 17);
      cache.fork(0, 1);
      std::vector<float> singly;
      for (Index at = 17; at < 25; ++at) std::ranges::copy(read(0, at, 1), std::back_inserter(singly));
      INFO(name_of(config.family) << " at " << bits << " bits");
      CHECK(read(1, 17, 8) == singly);
    }
  }
}

/// Runs a text of this cycle on a clock of its own, where a pass takes 1 and each guess in it `row_cost` more. Every
/// `period`-th id is one that the text has not had. It gives the speed.
double speed_on(Index period, double row_cost) {
  detail::Speculator speculator(Draft::from_ngrams(), 10'000, 256);
  Ids text = random_ids(30, 11, 1);
  const auto next = [&] {
    return static_cast<TokenId>(text.size() % period == 0 ? 100 + text.size() : text.size() % 7);
  };
  speculator.select_request({});
  double seconds = 0;
  while (text.size() < 330) {
    const Ids guesses = speculator.guess(text, detail::Speculator::most_guesses);
    const std::size_t before = text.size();
    for (std::size_t i = 0; i == 0 || (i <= guesses.size() && text.back() == guesses[i - 1]); ++i)
      text.push_back(next());
    const double pass = 1 + row_cost * static_cast<double>(guesses.size());
    speculator.record(std::ssize(guesses), std::span(text).subspan(before), 0, pass);
    seconds += pass;
  }
  return static_cast<double>(text.size() - 30) / seconds;
}

TEST_CASE("speculation gains where guesses are right and cheap, and backs off elsewhere") {
  CHECK(speed_on(1000, 0.2) > 2.5);
  for (const Index period : {2, 3, 5, 8, 1000}) {
    for (const double row_cost : {0.2, 0.6, 1.0}) CHECK(speed_on(period, row_cost) > 0.95);
  }
}

TEST_CASE("a draft changes no text, greedy or sampled, whatever ends it") {
  Index drafted = 0, accepted = 0;
  const Decoder<Cpu> other = scrambled<Cpu>(every_family()[4]);
  for (DecoderConfig config : every_family()) {
    config.context = 120;
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    if (KvCache<Cpu>(model.cache_layers()).is_recurrent()) {
      CHECK_THROWS_WITH(Generator(model, {}, {.draft = Draft::from_ngrams()}), ContainsSubstring("recurrent"));
      CHECK_THROWS_WITH(Generator(other, {}, {.draft = Draft::from_model(model)}), ContainsSubstring("recurrent"));
      continue;
    }
    const Ids prompt = random_ids(12, 11, 1);
    const auto stop_late = [](std::span<const TokenId> drawn, std::span<float> logits) {
      logits[10] = drawn.size() == 41 ? 1e6F : detail::no_logit;
    };
    const std::vector<GenerateOptions> requests{{.max_tokens = 130, .temperature = 0},
                                                {.max_tokens = 40, .temperature = 0.3, .frequency_penalty = 0.01},
                                                {.temperature = 0, .stop_ids = {10}, .on_logits = stop_late}};
    Generator plain(model, {}, {.chunk = 16});
    std::vector<Generation> wanted;
    wanted.reserve(requests.size());
    const auto followed = [&](const Generation& reply) {
      Ids ids = prompt;
      ids.insert(ids.end(), reply.ids.begin(), reply.ids.begin() + std::min<Index>(std::ssize(reply.ids), 100));
      ids.push_back(1);
      return ids;
    };
    std::array<Index, 3> reused{};
    for (const GenerateOptions& options : requests) {
      wanted.push_back(plain.generate(prompt, options));
      reused[wanted.size() - 1] = plain.generate(followed(wanted.back()), {.max_tokens = 1}).reused_tokens;
    }
    for (const Draft& draft : {Draft::from_ngrams(), Draft::from_model(other)}) {
      Generator guessing(model, {}, {.chunk = 16, .draft = draft});
      for (std::size_t i = 0; i < requests.size(); ++i) {
        const Generation got = guessing.generate(prompt, requests[i]);
        CHECK((got.ids == wanted[i].ids && got.finish == wanted[i].finish));
        CHECK(guessing.generate(followed(got), {.max_tokens = 1}).reused_tokens == reused[i]);
        drafted += got.drafted_tokens;
        accepted += got.accepted_tokens;
      }
    }
  }
  CHECK((accepted > 0 && accepted < drafted));
}

TEST_CASE("a draft model guesses its own greedy text, if there is time, and from the end of a long prompt") {
  DecoderConfig config = every_family()[0];
  config.context = 80;
  const Decoder<Cpu> model = scrambled<Cpu>(config);
  detail::ModelDrafter drafter(detail::make_reader(model, {}, 8), 11, 80, 8);
  const Ids text = random_ids(30, 11, 1);
  const auto guessed = [&] {
    Ids ids(5);
    for (TokenId& id : ids) id = drafter.next().value_or(detail::Guess{-1, 0}).id;
    return ids;
  };
  const auto greedy = [&](std::span<const TokenId> prompt) {
    return Generator(model).generate(prompt, {.max_tokens = 5, .temperature = 0}).ids;
  };
  CHECK_FALSE(drafter.prepare(text, 0));
  REQUIRE(drafter.prepare(text, 1e6));
  CHECK(guessed() == greedy(text));
  const Ids longer = random_ids(81, 11, 2);
  REQUIRE(drafter.prepare(longer, 1e6));
  CHECK(guessed() == greedy(std::span(longer).last(40)));
  CHECK_FALSE(drafter.prepare(Ids{1, 11}, 1e6));
}

}  // namespace quern::test::speculation
