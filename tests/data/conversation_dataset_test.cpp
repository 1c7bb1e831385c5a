// Conversations as samples: masks, cuts, packing, splits and batches.
#include "data/ids.hpp"

namespace quern::test::conversation_dataset {

constexpr TokenId no = ignored_label;

ChatTokens exchange(const TokenIds& prompt, const TokenIds& reply) {
  ChatTokens tokens{prompt, TokenIds(prompt.size(), no)};
  for (TokenIds* ids : {&tokens.ids, &tokens.targets}) ids->insert(ids->end(), reply.begin(), reply.end());
  return tokens;
}

/// Row i is all replies, of the id i + 1.
ConversationDataset of_lengths(const std::vector<Index>& lengths, const ConversationOptions& options) {
  std::vector<ChatTokens> rows;
  rows.reserve(lengths.size());
  for (const Index length : lengths) rows.push_back(exchange({}, TokenIds(length, std::ssize(rows) + 1)));
  return {rows, options};
}

TokenIds first_ids(const AnySampleSource& source) {
  TokenIds ids(source.size());
  for (Index index = 0; index < source.size(); ++index) ids[index] = source.sample(index).inputs[0];
  return ids;
}

TEST_CASE("the stop token is trained though it is also the padding") {
  const PaddedSample sample =
      ConversationDataset({exchange({5, 6}, {7, 2})}, {.sequence_length = 6, .pad = 2}).padded(0);
  CHECK(sample.loss_mask == TokenIds{0, 1, 1, 0, 0, 0});
  CHECK(sample.json() == R"({"tokens": [5, 6, 7, 2, 2, 2], "labels": [-100, 7, 2, -100, -100, -100], )"
                         R"("loss_mask": [0, 1, 1, 0, 0, 0], "position_ids": [0, 1, 2, 3, 4, 5]})");
}

TEST_CASE("exactly the reply's pairs are scored") {
  const ConversationDataset data({exchange({10, 11, 12}, {20, 21, 2})}, {.sequence_length = 64});
  const Batch batch = evaluation_batch(data, {});
  CHECK(batch.inputs == TokenIds{10, 11, 12, 20, 21});
  CHECK(batch.labels == TokenIds{no, no, 20, 21, 2});
  CHECK(batch.positions.empty());
  const UnshiftedBatch unshifted = evaluation_batch<Labels::unshifted>(data, {});
  CHECK(unshifted.inputs == TokenIds{10, 11, 12, 20, 21, 2});
  CHECK(unshifted.labels == TokenIds{no, no, no, 20, 21, 2});
}

TEST_CASE("append_eod gives Megatron-LM's layout") {
  const auto check = [](Index length, const TokenIds& tokens, const TokenIds& labels, const TokenIds& mask) {
    const ConversationDataset data({exchange({1, 2, 3}, {4, 5})},
                                   {.sequence_length = length, .append_eod = true, .eod = 9, .pad = 0});
    CHECK(data.padded(0).tokens == tokens);
    CHECK(data.padded(0).labels == labels);
    CHECK(data.padded(0).loss_mask == mask);
    CHECK(evaluation_batch(data, {}).supervised() == std::count(mask.begin(), mask.end(), 1));
  };
  check(8, {1, 2, 3, 4, 5, 9, 0, 0}, {no, no, 4, 5, 9, 0, 0, 0}, {0, 0, 1, 1, 1, 0, 0, 0});
  check(4, {1, 2, 3, 9}, {no, no, 9, 0}, {0, 0, 1, 0});
}

TEST_CASE("a long conversation keeps its start or its end, and one with no target left is dropped") {
  const std::vector<ChatTokens> rows{exchange(counting(1, 10), {11, 12}), exchange(counting(1, 6), counting(7, 12)),
                                     exchange(counting(1, 8), {9})};
  const ConversationDataset starts(rows, {.sequence_length = 8});
  CHECK(starts.report().summary() ==
        "3 rows: 2 kept, 1 cut, 1 dropped; 16 tokens, 25% supervised; a length of 11 would hold every row");
  CHECK(starts.sample(0) == Sample{counting(1, 8), {no, no, no, no, no, 7, 8, 9}});
  const ConversationDataset ends(rows, {.sequence_length = 8, .keep_part = KeepPart::end});
  CHECK(ends.report().cut == 2);
  CHECK(ends.sample(0) == Sample{counting(4, 11), {no, no, no, no, no, no, 11, 12}});
  check_refused([&] { ConversationDataset({rows[0]}, {.sequence_length = 8}); }, {"dropped", "`sequence_length` 11"});
}

TEST_CASE("packed conversations keep apart") {
  const ConversationDataset data({exchange({}, {3, 4, 5}), exchange({}, {6, 7, 8, 9})},
                                 {.sequence_length = 8, .packing = Packing::in_order});
  const PaddedSample sample = data.padded(0);
  CHECK(sample.labels == TokenIds{4, 5, no, 7, 8, 9, no, no});
  CHECK(sample.position_ids == TokenIds{0, 1, 2, 0, 1, 2, 3, 4});
  const std::vector<bool> mask = sample.attention_mask();
  CHECK(TokenIds(mask.begin() + 8, mask.begin() + 16) == TokenIds{0, 0, 1, 1, 1, 1, 1, 1});
  CHECK(TokenIds(mask.begin() + 32, mask.begin() + 40) == TokenIds{1, 1, 1, 0, 0, 1, 1, 1});
  const Batch batch = evaluation_batch(data, {.batch_size = 2});
  CHECK(batch.supervised() == 5);
  CHECK(batch.positions == TokenIds{0, 1, 2, 0, 1, 2, 0, 1, 2, 3, 4, 5});
}

TEST_CASE("packing ends, counts the cuts, and makes no empty sample") {
  for (const Packing packing : {Packing::in_order, Packing::best_fit}) {
    const ConversationDataset data = of_lengths({12, 12, 12, 4}, {.sequence_length = 8, .packing = packing});
    CHECK(data.report().cut == 3);
    CHECK(first_ids(data) == TokenIds{1, 2, 3, 4});
  }
  CHECK(of_lengths({5, 5, 5, 3, 3, 3}, {.sequence_length = 8, .packing = Packing::in_order}).size() == 4);
  const ConversationDataset tight =
      of_lengths({5, 5, 5, 3, 3, 3}, {.sequence_length = 8, .packing = Packing::best_fit});
  CHECK(first_ids(tight) == TokenIds{1, 2, 3});
  CHECK(tight.sample(2).inputs == TokenIds{3, 3, 3, 3, 3, 6, 6, 6});
}

TEST_CASE("a dataset can be a list of rows with any number of samples, and splits share no row") {
  const ConversationDataset data = of_lengths(std::vector<Index>(10, 2), {.sequence_length = 4});
  CHECK(first_ids(data.select({7, 2, 4}, 7)) == TokenIds{8, 3, 5, 8, 3, 5, 8});
  CHECK(first_ids(data.select({7, 2, 4}, 2)) == TokenIds{8, 3});
  check_refused([&] { data.select({10}); }, {"no row 10"});
  check_refused([&] { data.select({}, 3); }, {"3 samples"});
  CHECK(first_ids(split_validation(data, 0.2).validation) == TokenIds{9, 10});
  CHECK(first_ids(spread_sample(AnySampleSource(data), 2)) == TokenIds{1, 6});
  CHECK(first_ids(data.split({99, 0, 1})[2]) == TokenIds{10});
  CHECK(data.split({1, 0})[1].size() == 0);

  TokenIds all;
  for (const ConversationDataset& part : data.split({0.6, 0.2, 0.2}, 1)) {
    CHECK(part.size() == (all.empty() ? 6 : 2));
    for (const TokenId id : first_ids(part)) all.push_back(id);
  }
  CHECK(all != counting(1, 10));
  std::sort(all.begin(), all.end());
  CHECK(all == counting(1, 10));
}

TEST_CASE("batches of conversations are dealt by position, and are as long as their longest row") {
  const ConversationDataset data = of_lengths({2, 3, 4, 7, 3}, {.sequence_length = 10});
  const Sampler<IdentityPermutation> sampler(5);
  const Batch second = training_batch(data, sampler, {.batch_size = 2, .rank = 1, .world_size = 2, .sample_offset = 2});
  CHECK(second.inputs == TokenIds{5, 5, 1, 1});
  CHECK(second.labels == TokenIds{5, 5, 1, no});
  const Batch fillers = training_batch(data, sampler, {.micro_step = 1, .batch_size = 2, .sample_count = 2});
  CHECK(fillers.labels == TokenIds{no, no});
  CHECK(evaluation_batch(of_lengths({6}, {.sequence_length = 10, .length_multiple = 4}), {}).length == 8);
  CHECK(evaluation_batch(of_lengths({10}, {.sequence_length = 10, .length_multiple = 4}), {}).length == 10);

  std::vector<std::int64_t> inputs(10), labels(10);
  fill_evaluation_batch(data, {.batch_index = 1}, inputs, labels);
  CHECK(labels == std::vector<std::int64_t>{2, 2, no, no, no, no, no, no, no, no});
  check_refused([&] { check_ids(AnySampleSource(data), 5); }, {"conversation 4", "id 5"});
  check_refused([&] { evaluation_batch(data, {.batch_size = 5, .vocab = 4}); }, {"conversation 3, token 0", "id 4"});
}

TEST_CASE("one handle gives a token source's own batches and fingerprint") {
  const TokenSource<MemoryShards> tokens(counting(0, 20), {.sequence_length = 4, .document_end = 5});
  const AnySampleSource any = tokens;
  for (const Index index : {0, 2, 3}) {
    const Batch direct = evaluation_batch(tokens, {.batch_index = index, .batch_size = 2});
    const Batch erased = evaluation_batch(any, {.batch_index = index, .batch_size = 2});
    CHECK(erased.inputs == direct.inputs);
    CHECK(erased.labels == direct.labels);
    CHECK(erased.positions == direct.positions);
  }
  CHECK(fingerprint(any) == fingerprint(tokens));
  CHECK(fingerprint(sequence_range(AnySequenceSource(tokens), 0, 5)) == fingerprint(tokens));
}

TEST_CASE("a fingerprint follows the content, and never changes") {
  const auto of = [](const TokenIds& ids, Index length) {
    return fingerprint(TokenSource<MemoryShards>(ids, {.sequence_length = length}));
  };
  TokenIds ids = counting(0, 20);
  CHECK(of(ids, 4) == 0xF2B10A6F6A1857U);  // checkpoints store it
  CHECK(of(ids, 4) != of(ids, 5));
  const TempDir folder;
  const auto path = folder.write("ids.bin", stored_as<std::uint16_t>(ids));
  CHECK(fingerprint(TokenSource<MappedShards>(path, {.sequence_length = 4})) == of(ids, 4));
  ids[20] = 0;
  CHECK(of(ids, 4) != of(counting(0, 20), 4));

  const ConversationDataset data = of_lengths({2, 3}, {.sequence_length = 8});
  CHECK(fingerprint(data) == 0x249B712FDF2274C1U);
  CHECK(fingerprint(data) != fingerprint(data.select({1, 0})));
  CHECK(fingerprint(data) != fingerprint(of_lengths({2, 3}, {.sequence_length = 8, .packing = Packing::in_order})));
  CHECK(fingerprint(sequence_range(data, 0, 1)) != fingerprint(sequence_range(data, 1, 1)));
}

}  // namespace quern::test::conversation_dataset
