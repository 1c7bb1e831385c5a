#include "quern/nn/kv_cache.hpp"

#include <catch2/generators/catch_generators.hpp>

#include "support/families.hpp"

namespace quern::test::kv_cache {

using Ids = std::span<const TokenId>;
using Logits = std::vector<float>;

struct Reading {
  explicit Reading(const DecoderConfig& config, KvCacheOptions options = {})
      : model(scrambled<Cpu>(config)), cache(model.cache_layers(), options) {}

  Logits feed(const std::vector<CacheFeed>& feeds) { return model.logits(cache.feed(feeds)).to_vector(); }

  /// The logits after every id.
  Logits feed_as(Ids ids, const std::vector<Index>& chunks) {
    Logits all;
    for (const Index chunk : chunks) {
      for (const float logit : feed({{0, ids.first(chunk), chunk}})) all.push_back(logit);
      ids = ids.subspan(chunk);
    }
    return all;
  }

  /// Without a cache, the logits after each text.
  Logits after(const std::vector<Ids>& texts) const {
    Logits all;
    for (const Ids text : texts) {
      for (const float logit : model.next_logits(text).to_vector()) all.push_back(logit);
    }
    return all;
  }

  Decoder<Cpu> model;
  KvCache<Cpu> cache;
};

DecoderConfig windowed() {
  DecoderConfig config = tiny_decoder;
  config.window = 4;
  return config;
}

TEST_CASE("a cache gives the logits of the whole text, however that is fed") {
  const std::vector<TokenId> ids = random_ids(13, 11, 1);
  std::vector<DecoderConfig> configs = every_family();
  configs.push_back(windowed());
  for (const DecoderConfig& config : configs) {
    for (const std::vector<Index>& chunks : {{13}, {3, 10}, {4, 4, 5}, std::vector<Index>(13, 1)}) {
      Reading reading(config, {.chunk = chunks.back()});
      CHECK(same_within_rounding(reading.feed_as(ids, chunks), reading.model.logits(ids).to_vector()));
    }
  }
}

TEST_CASE("a sequence has the same logits alone and in a batch that others join and leave") {
  const std::vector<TokenId> first = random_ids(9, 11, 1), second = random_ids(9, 11, 2), third = random_ids(9, 11, 3);
  const Ids a = first, b = second, c = third;
  for (const DecoderConfig& config : every_family()) {
    Reading r(config, {.chunk = 5});
    CHECK(same_within_rounding(r.feed({{1, a.first(5)}, {0, b.first(2)}}), r.after({a.first(5), b.first(2)})));
    CHECK(same_within_rounding(r.feed({{4, c.first(1)}, {1, a.subspan(5, 3)}}), r.after({c.first(1), a.first(8)})));
    CHECK(same_within_rounding(r.feed({{0, b.subspan(2, 1)}, {1, a.last(1)}, {4, c.subspan(1, 1)}}),
                               r.after({b.first(3), a, c.first(2)})));
    r.cache.rewind(1, 0);
    CHECK_FALSE(r.model.logits(r.cache.feed(std::vector<CacheFeed>{{1, c.first(4), 0}})));
    CHECK(
        same_within_rounding(r.feed({{1, c.subspan(4, 1)}, {0, b.subspan(3, 1)}}), r.after({c.first(5), b.first(4)})));
  }
}

TEST_CASE("a cache grows without losing tokens, and a window's ring stops growing") {
  const std::vector<TokenId> ids = random_ids(200, 11, 1);
  Reading full(tiny_decoder, {.chunk = 50}), ring(windowed(), {.chunk = 50});
  CHECK(full.cache.bytes() == 0);
  for (Reading* reading : {&full, &ring}) {
    CHECK(same_within_rounding(reading->feed_as(ids, {50, 50, 1, 49, 50}), reading->model.logits(ids).to_vector()));
  }
  constexpr Index token_bytes = 2 * 2 * 2 * 4 * 4;  // layers, keys and values, heads, their size, f32
  CHECK(ring.cache.bytes() == (4 + 50 - 1) * token_bytes);
  CHECK(full.cache.bytes() < 2 * 200 * token_bytes);
}

TEST_CASE("a cache in pages gives the logits of the whole text through feeds, forks and rewinds") {
  for (const DecoderConfig& config : every_family()) {
    Reading r(config, {.chunk = 4, .page = 3});
    std::vector<std::vector<TokenId>> texts(4);
    Random random(7);
    for (std::uint64_t step = 0; step < 60; ++step) {
      const auto slot = static_cast<Index>(random.below(4)), other = static_cast<Index>(random.below(4));
      std::vector<TokenId>& text = texts[slot];
      if (step % 5 == 3) {
        r.cache.fork(other, slot);
        text = texts[other];
      }
      if (step % 7 == 6 || text.size() > 30) {
        text.resize(r.cache.rewindable(slot, static_cast<Index>(random.below(text.size() + 1))));
        r.cache.rewind(slot, std::ssize(text));
      }
      const std::vector<TokenId> ids = random_ids(1 + static_cast<Index>(random.below(4)), 11, step);
      std::vector<CacheFeed> feeds{{slot, ids}};
      if (other != slot && texts[other].size() <= 30) feeds.push_back({other, ids});
      std::vector<Ids> whole;
      for (const CacheFeed& feed : feeds) {
        texts[feed.slot].insert(texts[feed.slot].end(), ids.begin(), ids.end());
        whole.emplace_back(texts[feed.slot]);
      }
      CHECK(same_within_rounding(r.feed(feeds), r.after(whole)));
    }
  }
}

TEST_CASE("pages follow the tokens in use: forks share them, and they are given back") {
  constexpr Index token_bytes = 2 * 2 * 2 * 4 * 4;
  const std::vector<TokenId> ids = random_ids(3000, 11, 1);
  Reading r(tiny_decoder, {.chunk = 3000, .page = 8});
  r.feed({{0, ids}});
  for (Index slot = 1; slot < 64; ++slot) {
    if (slot % 2 == 0) r.cache.fork(0, slot);
    r.feed({{slot, Ids(ids).first(5)}});
  }
  CHECK(r.cache.bytes() <= (3000 + 63 * 8) * token_bytes * 5 / 4);
  for (Index slot = 0; slot < 63; ++slot) r.cache.rewind(slot, 0);
  CHECK(same_within_rounding(r.feed({{63, Ids(ids).subspan(5, 1)}}), r.after({Ids(ids).first(6)})));
  CHECK(r.cache.bytes() == (8 + 256) * token_bytes);
}

TEST_CASE("a cache that has failed to grow still works") {
  Cpu backend({.memory_limit = 20 << 20});
  const Decoder<Cpu> model(tiny_decoder, {}, backend);
  KvCache<Cpu> cache(model.cache_layers(), {.page = GENERATE(0, 2)}, backend);
  const std::vector<TokenId> ids{1, 2, 3};
  model.logits(cache.feed(std::vector<CacheFeed>{{0, Ids(ids).first(2)}}));
  CHECK_THROWS_AS(cache.reserve(1, 400'000), OutOfMemoryError);  // The first layer's keys fit, and its values do not.
  CHECK(same_within_rounding(model.logits(cache.feed(std::vector<CacheFeed>{{0, Ids(ids).last(1)}})).to_vector(),
                             model.next_logits(ids).to_vector()));
}

TEST_CASE("a 16-bit cache is half as large, and as close as its rounding") {
  const std::vector<TokenId> ids = random_ids(13, 11, 1);
  for (const auto& [dtype, roundoff] : {std::pair(DType::f16, 0x1p-11), std::pair(DType::bf16, 0x1p-8)}) {
    Reading narrow(tiny_decoder, {.dtype = dtype}), wide(tiny_decoder);
    const Logits exact = wide.feed_as(ids, {12, 1});
    const double error = distance(narrow.feed_as(ids, {12, 1}), exact);
    CHECK((error > 0 && error < 4 * roundoff * length(exact)));  // keys and values, in two layers
    CHECK(2 * narrow.cache.bytes() == wide.cache.bytes());
  }
}

TEST_CASE("rewinding equals a fresh run, or is refused") {
  const std::vector<TokenId> ids = random_ids(10, 11, 1);
  for (Index kept = 0; kept < 10; ++kept) {
    Reading reading(windowed(), {.chunk = 2});  // Its ring of 5 ends with positions 5 to 9.
    reading.feed_as(ids, {2, 2, 2, 2, 2});
    if (kept > 0 && kept < 8) {
      CHECK_THROWS_WITH(reading.cache.rewind(0, kept), ContainsSubstring("cannot rewind"));
      continue;
    }
    reading.cache.rewind(0, kept);
    std::vector<TokenId> other(ids.begin(), ids.begin() + kept);
    other.insert(other.end(), {3, 7});
    CHECK(same_within_rounding(reading.feed({{0, Ids(other).last(2)}}), reading.after({other})));
  }
  Reading twice(windowed(), {.chunk = 2});
  twice.feed_as(ids, {2, 2, 2, 2, 2});
  twice.cache.rewind(0, 8);
  CHECK_FALSE(twice.cache.can_rewind(0, 7));
  CHECK_FALSE(twice.cache.can_rewind(0, 9));
}

TEST_CASE("a feed that would corrupt the cache is refused, and changes nothing") {
  const std::vector<TokenId> text{1, 2, 3, 4};
  const Ids ids = text;
  Reading reading(tiny_decoder, {.chunk = 3});
  reading.feed({{0, ids.first(1)}});
  CHECK_THROWS_WITH(reading.feed({{0, ids}}), ContainsSubstring("chunk is 3"));
  CHECK_THROWS_WITH(reading.feed({{0, ids.first(1)}, {0, ids.first(1)}}), ContainsSubstring("given twice"));
  CHECK_THROWS_WITH(reading.feed({{0, ids.first(1)}, {1, ids.first(2)}}), ContainsSubstring("may be shorter"));
  CHECK_THROWS_WITH(reading.feed({{-1, ids.first(1)}}), ContainsSubstring("slot -1"));
  CHECK_THROWS_WITH(reading.feed({{0, ids.first(1), 2}}), ContainsSubstring("2 outputs"));
  CHECK(reading.cache.length(0) == 1);
  CHECK_THROWS_WITH(reading.feed({{1, std::vector{11}}}), ContainsSubstring("id 11 is outside"));
  CHECK_THROWS_WITH(Reading(every_family().back()).feed({{0, std::vector<TokenId>(41)}}),
                    ContainsSubstring("sequence of 41"));

  const Op<Cpu> op;
  const auto rings = op.zeros({2, 3, 1, 4}), token = op.zeros({1, 1, 1, 4});
  CHECK_THROWS_WITH(op.update_cache(rings, token, op.sequence_lengths({1}, {2})), ContainsSubstring("no slot 2"));
  CHECK_THROWS_WITH(op.update_cache(rings, token, op.sequence_lengths({1})), ContainsSubstring("a slot for each"));
}

}  // namespace quern::test::kv_cache
