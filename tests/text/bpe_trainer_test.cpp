// Training a tokenizer.
#include "quern/text/bpe_trainer.hpp"

#include <map>

#include "quern/text/bpe/merge_learner.hpp"
#include "support/catch.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::bpe_trainer {

std::vector<std::string> learned_tokens(const Tokenizer& tokenizer) {
  std::vector<std::string> tokens;
  for (std::int32_t id = 256; id < tokenizer.vocab(); ++id) tokens.emplace_back(tokenizer.token_bytes(id));
  return tokens;
}

TEST_CASE("the most frequent pair merges first, and the control tokens come last", "[text]") {
  const Tokenizer tokenizer = trained_on("hug\nhug\nhug\npug\npug\nhum\n", {.vocab = 262});
  CHECK(learned_tokens(tokenizer) ==
        std::vector<std::string>{"ug", "hug", "pug", "<|endoftext|>", "<|im_start|>", "<|im_end|>"});
  CHECK(tokenizer.end_of_text() == 259);
  CHECK(tokenizer.encode("hug hum") == Ids{257, ' ', 'h', 'u', 'm'});
}

TEST_CASE("the running counts equal counting afresh", "[text]") {
  Random random(5);
  std::vector<Ids> words(60);
  detail::MergeLearner learner;
  for (Index frequency = 0; Ids& word : words) {
    word.resize(1 + random.below(12));
    for (std::int32_t& letter : word) letter = 'a' + static_cast<int>(random.below(1 + random.below(3)));
    learner.add_word(std::string(word.begin(), word.end()), ++frequency);
  }
  for (std::int32_t id = 256;; ++id) {
    std::map<detail::MergeLearner::Pair, Index> counts;
    for (Index frequency = 0; const Ids& word : words) {
      ++frequency;
      for (std::size_t at = 1; at < word.size(); ++at) counts[{word[at - 1], word[at]}] += frequency;
    }
    const auto best = learner.take_best();
    REQUIRE(best.has_value() == !counts.empty());
    if (!best) break;
    const auto rarer = [](const auto& a, const auto& b) { return a.second < b.second; };
    REQUIRE(*best == std::max_element(counts.begin(), counts.end(), rarer)->first);
    learner.merge(*best, id);
    for (Ids& word : words) {
      for (std::size_t at = 1; at < word.size(); ++at) {
        if (std::pair(word[at - 1], word[at]) != *best) continue;
        word[at - 1] = id;
        word.erase(word.begin() + at);
      }
    }
  }
}

TEST_CASE("the result does not depend on the threads", "[text]") {
  const std::string text = mixed_text(4, 60000);
  const Tokenizer alone = trained_on(text, {.vocab = 800, .threads = 1});
  CHECK(alone.vocab() == 800);
  CHECK(learned_tokens(alone) == learned_tokens(trained_on(text, {.vocab = 800, .threads = 3})));
}

TEST_CASE("the sample is bounded, and drawn from the whole corpus", "[text]") {
  BpeTrainer trainer({.vocab = 2000, .control_tokens = {}, .sample_bytes = 20 << 14});
  const auto word_of = [](int part) {
    return std::string{static_cast<char>('a' + part / 10), static_cast<char>('A' + part % 10)};
  };
  for (int part = 0; part < 200; ++part) {
    std::string text = word_of(part);
    trainer.add(text.append((1 << 14) - 2, '1'));
  }
  const Tokenizer tokenizer = trainer.train();
  int early = 0, late = 0;
  for (int part = 0; part < 200; ++part) (part < 100 ? early : late) += tokenizer.find(word_of(part)).has_value();
  CHECK(early + late == 20);
  CHECK(early > 0);
  CHECK(late > 0);
}

TEST_CASE("odd corpora train", "[text]") {
  const Tokenizer one_word = trained_on(std::string(1 << 18, 'a'), {});
  CHECK(one_word.vocab() == 256 + 7 + 3);  // a token is at most 2^7 bytes
  CHECK(one_word.encode(std::string(1 << 18, 'a')).size() == 1 << 11);

  const Tokenizer reserved = trained_on("END END END", {.control_tokens = {"END"}});
  CHECK(reserved.end_of_text() == reserved.vocab() - 1);
  CHECK(reserved.encode("END").size() == 2);
}

TEST_CASE("impossible training is refused", "[text]") {
  CHECK_THROWS_WITH(BpeTrainer({.vocab = 258}), ContainsSubstring("between 259"));
  CHECK_THROWS_WITH(BpeTrainer({.control_tokens = {"<s>", "<s>"}}), ContainsSubstring("once"));
  CHECK_THROWS_AS(BpeTrainer({.sample_bytes = 0}), InputError);
  CHECK_THROWS_WITH(trained_on("", {}), ContainsSubstring("no text"));
}

}  // namespace quern::test::bpe_trainer
