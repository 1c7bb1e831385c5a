// Merging in windows against the definition of BPE, and the cache of words when it overflows.
#include "quern/text/bpe/merger.hpp"

#include "quern/text/tokenizer/word_cache.hpp"
#include "support/catch.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::merger {

Ids merged_plainly(Ids tokens, const std::vector<detail::Merge>& merges) {
  for (auto merge = merges.begin(); merge != merges.end();) {
    const auto at = std::adjacent_find(tokens.begin(), tokens.end(), [&](int left, int right) {
      return left == merge->left && right == merge->right;
    });
    if (at == tokens.end()) {
      ++merge;
    } else {
      *at = merge->result;
      tokens.erase(at + 1);
      merge = merges.begin();
    }
  }
  return tokens;
}

TEST_CASE("merges in any order give what the definition gives", "[text]") {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const auto letters = static_cast<std::int32_t>(1 + random.below(3));
    std::vector<detail::Merge> merges;
    for (std::int32_t id = letters; id < 30;) {
      const auto earlier = [&] { return static_cast<std::int32_t>(random.below(1 + random.below(id))); };
      const detail::Merge merge{earlier(), earlier(), id};
      if (detail::MergeTable(merges).find(merge.left, merge.right).rank != detail::MergeTable::no_rank) continue;
      merges.insert(seed % 2 == 0 ? merges.end() : merges.begin() + random.below(merges.size() + 1), merge);
      ++id;
    }
    Ids word(1 + random.below(400));
    for (std::int32_t& symbol : word) symbol = static_cast<std::int32_t>(random.below(letters));
    detail::Merger merger;
    const auto tokens = merger.merge(detail::MergeTable(merges), word);
    REQUIRE(Ids(tokens.begin(), tokens.end()) == merged_plainly(word, merges));
  }
}

TEST_CASE("a word's last symbol can change tokens many windows before it", "[text]") {
  std::vector<detail::Merge> merges;
  for (std::int32_t right = 500; right > 0; --right) merges.push_back({right - 1, right, 1000 + right});
  Ids word;
  detail::Merger merger;
  for (std::int32_t symbol = 0; symbol <= 500; ++symbol) {
    word.push_back(symbol);
    if (symbol < 499) continue;
    const auto tokens = merger.merge(detail::MergeTable(merges), word);
    CHECK(tokens.front() == (symbol == 499 ? 1001 : 0));
    CHECK(tokens.size() == (word.size() + 1) / 2);
  }
}

TEST_CASE("of two merges of one pair, the later counts", "[text]") {
  const std::vector<detail::Merge> merges = {{0, 0, 5}, {0, 1, 6}, {0, 0, 5}};
  CHECK(detail::MergeTable(merges).find(0, 0).rank == 2);
  CHECK(detail::MergeTable().find(0, 0).rank == detail::MergeTable::no_rank);
}

TEST_CASE("a full cache forgets words but never confuses them", "[text]") {
  detail::WordCache cache;
  const auto word_of = [](int number) { return std::string(number % 40, '\0') + std::to_string(number); };
  const auto ids_of = [](int number) { return Ids(1 + number % 6, number); };
  const auto key_of = [](const std::string& word) { return detail::WordCache::key_of(word, word.size()); };
  constexpr int words = 300000;
  for (int number = 0; number < words; ++number) cache.insert(key_of(word_of(number)), word_of(number), ids_of(number));
  int right = 0, wrong = 0;
  for (int number = 0; number < words; ++number) {
    const auto found = cache.find(key_of(word_of(number)), word_of(number));
    if (!found.empty()) ++(Ids(found.begin(), found.end()) == ids_of(number) ? right : wrong);
  }
  CHECK(wrong == 0);
  CHECK(right > 0);
  CHECK(right < words);
}

}  // namespace quern::test::merger
