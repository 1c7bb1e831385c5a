// Preparing a corpus: its documents, its faults, its record, and continuing after an interruption.
#include <map>
#include <sstream>

#include "data/ids.hpp"

namespace quern::test::prepare_corpus {

constexpr TokenId end = 256;

PrepareOptions as_bytes(const Paths& inputs, const std::filesystem::path& out) {
  return {.inputs = inputs, .out = out, .tokenizer = Tokenizer::bytes(), .threads = 2};
}

/// The shards as text, with a bar for each end-of-text.
std::string text_in(const std::filesystem::path& folder) {
  const Dataset dataset = find_dataset(folder);
  std::string text;
  for (const TokenId id : ids_in(MappedShards(dataset.shards, dataset.dtype)))
    text += id == end ? '|' : static_cast<char>(id);
  return text;
}

std::map<std::string, std::string> files_in(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    files[entry.path().filename()] = read_file(entry);
  return files;
}

std::string prose(std::size_t size, const std::string& line_end = "\n") {
  const std::array<const char*, 8> words{"the ",   "quern ", "grinds ", "grain, ",
                                         "12345 ", "café ",  "it's ",   "  slowly"};
  Random random(size);
  std::string text;
  for (std::size_t count = 1; count < size / 6; ++count)
    text += words[random.below(8)] + (count % 9 == 0 ? line_end : "");
  return text;
}

TEST_CASE("prepare ends each file and each row with end-of-text", "[data][prepare]") {
  const TempDir dir;
  dir.write("in/b/2.txt", "\xEF\xBB\xBFtwo\r\n\r\nlines");
  dir.write("in/a.jsonl",
            "\xEF\xBB\xBF{\"text\":\"x\\ny\",\"n\":[NaN,-Infinity,{}]}\r\n\r\n{\"text\":\"\"}\n {\"id\":1, "
            "\"text\":\"\\u00e9<|endoftext|>\"}");
  dir.write("in/c-rows.txt", "{\"text\": \"row\"}\n");
  dir.write("in/d.txt", "{\"a brace\" starts this}");
  dir.write("in/empty.txt", "");
  dir.write("in/.git/config", "hidden");
  const PrepareOptions options = as_bytes({dir.write("z.txt", "first"), dir / "in"}, dir / "in/out");
  for (int run = 0; run < 2; ++run) {
    const PrepareResult result = prepare(options);
    CHECK(text_in(options.out) == "first|x\ny|é<|endoftext|>|two\n\nlines|row|{\"a brace\" starts this}|");
    CHECK((result.complete && result.reused_shards == run && result.vocab == 257));
    CHECK((result.counts.documents == 6 && result.counts.empty_documents == 2 && result.counts.tokens == 65));
  }
  PrepareOptions verbatim = as_bytes(dir.write("raw.txt", "\xEF\xBB\xBF\xFF\r\n"), dir / "verbatim");
  verbatim.keep_bytes = true;
  prepare(verbatim);
  CHECK(text_in(verbatim.out) == "\xEF\xBB\xBF\xFF\r\n|");
}

TEST_CASE("a bad row is named by its line, or skipped and counted", "[data][prepare]") {
  for (const auto& bad : {std::pair("{\"text\": \"cut", "invalid JSON"),
                          {"{\"body\": \"x\"}", "it has \"body\""},
                          {"{\"text\": null}", "not null"},
                          {"[", "several lines"},
                          {"{\"text\": \"a\"}\r{\"text\": \"b\"}", "CR alone"},
                          {"[\"x\"]", "an array"},
                          {"{\"text\": \"\xE9\"}", "invalid UTF-8"},
                          {"{\"text\": \"\\ud800\"}", "surrogate"},
                          {"{\"text\": \"a\"}{\"text\": \"b\"}", "invalid JSON"},
                          {"{\"text\": \"a\tb\"}", "control character"},
                          {"{\"text\": \"a\", \"n\": 01}", "invalid JSON"},
                          {"{\"text\": \"a\",}", "invalid JSON"},
                          {"{\"text\": \"\\q\"}", "invalid JSON"}}) {
    const TempDir dir;
    const std::string rows = "{\"text\": \"a\"}" + std::string(200'000, '\n') + bad.first + "\n{\"text\": \"b\"}\n";
    PrepareOptions options = as_bytes(dir.write("in.jsonl", rows), dir / "out");
    check_refused([&] { prepare(options); }, {"in.jsonl, line 200001", bad.second, "`skip_bad_rows`"});
    CHECK(!std::filesystem::exists(dir / "out/shard-000000.bin"));
    std::ostringstream log;
    options.skip_bad_rows = true;
    options.log = &log;
    CHECK(prepare(options).counts.skipped_rows == 1);
    CHECK(text_in(options.out) == "a|b|");
    CHECK_THAT(log.str(), ContainsSubstring("line 200001") && ContainsSubstring("100%"));
  }
}

TEST_CASE("input that is not a corpus is refused", "[data][prepare]") {
  const TempDir dir;
  const auto refused = [&](const char* name, const std::string& bytes, const char* cause) {
    check_refused([&] { prepare(as_bytes(dir.write(name, bytes), dir / "out")); }, {cause});
  };
  refused("a.txt", "ok\ncaf\xE9", "a.txt, line 2: invalid UTF-8");
  refused("a.txt", std::string(300'000, '\n') + "\xE9 x", "a.txt, line 300001: invalid UTF-8");
  refused("a.json", "[\n{\"text\": \"a\"}]", "not JSONL");
  refused("a.jsonl.gz", "\x1F\x8B\x08", "gzip");
  refused("a.jsonl", "\n", "no text");
  check_refused([&] { prepare({.inputs = dir / "a.txt", .out = dir / "out"}); }, {"`tokenizer`", "`vocab`"});
  dir.write("theirs/train.bin", "ids!");
  check_refused([&] { prepare(as_bytes(dir / "a.json", dir / "theirs")); }, {"train.bin", "did not write"});
}

TEST_CASE("a long file gives the ids of its whole text, at any thread count and line end", "[data][prepare]") {
  const TempDir dir;
  const std::string text = prose(400'000);
  prepare(
      {.inputs = dir.write("unix.txt", text), .out = dir / "one", .vocab = 280, .shard_tokens = 50'000, .threads = 1});
  prepare({.inputs = dir.write("dos.txt", prose(400'000, "\r\n")),
           .out = dir / "three",
           .vocab = 280,
           .shard_tokens = 50'000,
           .threads = 3});
  CHECK((files_in(dir / "one") == files_in(dir / "three")));

  const Dataset dataset = find_dataset(dir / "one/*.bin");
  const Tokenizer tokenizer = Tokenizer::load(*dataset.tokenizer);
  CHECK((dataset.vocab == 280 && dataset.end_of_text == tokenizer.end_of_text()));
  TokenIds expected = tokenizer.encode(text);
  expected.push_back(*dataset.end_of_text);
  CHECK((ids_in(MappedShards(dataset.shards)) == expected));
  CHECK(describe_shard(dataset.shards.front()).tokens == 50'000);
}

TEST_CASE("an interrupted run continues to the same files", "[data][prepare]") {
  const TempDir dir;
  std::string rows;
  for (int row = 0; row < 600; ++row) rows += detail::Json{{"text", prose(1000 + row)}}.dump() + "\n";
  dir.write("in/a.jsonl", rows);
  dir.write("in/b.txt", prose(400'000));
  dir.write("in/c.jsonl", rows);
  for (const ShardFormat format : {ShardFormat::raw, ShardFormat::megatron}) {
    const TempDir out;
    PrepareOptions options = as_bytes(dir / "in", out / "whole");
    options.format = format;
    options.shard_tokens = 300'000;
    options.threads = 1;
    CHECK(prepare(options).counts.documents == 1201);

    options.out = out / "broken";
    options.should_stop = [&] { return std::filesystem::exists(options.out / "shard-000000.bin"); };
    const PrepareResult stopped = prepare(options);
    REQUIRE((!stopped.complete && !stopped.shards.empty()));
    check_refused([&] { find_dataset(options.out); }, {"unfinished"});
    CHECK_THAT(inspect(stopped.shards.front()), ContainsSubstring("uint16"));
    out.write("broken/.1-0.quern-partial", "as a killed process leaves it");
    options.should_stop = nullptr;
    options.threads = 2;
    CHECK(prepare(options).reused_shards == std::ssize(stopped.shards));
    CHECK((files_in(out / "whole") == files_in(out / "broken")));
  }
}

TEST_CASE("shards of other input or settings are kept unless they are to be overwritten", "[data][prepare]") {
  const TempDir dir;
  PrepareOptions options = as_bytes(dir.write("a.txt", "some text"), dir / "out");
  options.shard_tokens = 5;
  prepare(options);
  const auto before = files_in(options.out);
  const auto refused = [&](const auto& change, const char* cause) {
    PrepareOptions changed = options;
    change(changed);
    check_refused([&] { prepare(changed); }, {cause});
    CHECK((files_in(options.out) == before));
  };
  refused([&](auto& o) { o.inputs = dir.write("b.txt", "same size"); }, "other input");
  refused([&](auto& o) { o.inputs = {dir / "a.txt", dir / "b.txt"}; }, "other input");
  refused([](auto& o) { o.format = ShardFormat::raw; }, "`format` \"llmc\"");
  refused([](auto& o) { o.tokenizer = Tokenizer::bytes().with_control_tokens({"</s>"}); }, "another tokenizer");
  options.overwrite = true;
  refused([&](auto& o) { o.inputs = dir.write("bad.txt", "\xFF"); }, "invalid UTF-8");
  options.inputs = dir.write("c.txt", "new");
  prepare(options);
  CHECK(ids_in(MappedShards(options.out)) == TokenIds{'n', 'e', 'w', end});
}

TEST_CASE("the record of version 1 is found from a folder, a shard or a glob", "[data][prepare]") {
  const TempDir dir;
  const std::string record =
      read_file(std::filesystem::path(__FILE__).parent_path() / "../fixtures/quern-data-v1.json");
  const auto shard = dir.write("a/shard-000000.bin", stored_as<std::uint32_t>({1, 2, 70'000}));
  CHECK(find_dataset(shard).vocab == 0);
  dir.write("a/quern-data.json", record);
  for (const auto& path : {dir / "a", shard, dir / "a/shard-*"}) {
    const Dataset dataset = find_dataset(path);
    CHECK(dataset.shards == std::vector{shard});
    CHECK((dataset.dtype == IdType::uint32 && dataset.vocab == 70'001 && dataset.end_of_text == 70'000));
    CHECK(dataset.tokenizer == dir / "a");
  }
  prepare(as_bytes(dir.write("b.txt", "text"), dir / "b"));
  check_refused([&] { find_dataset({dir / "a", dir / "b"}); }, {"different tokenizers"});
  std::filesystem::resize_file(shard, 8);
  check_refused([&] { find_dataset(dir / "a"); }, {"shard-000000.bin is truncated"});
  dir.write("a/quern-data.json", R"({"version": 2})");
  check_refused([&] { find_dataset(dir / "a"); }, {"quern-data.json", "version 2"});
}

TEST_CASE("inspect describes shards and models", "[data][prepare]") {
  const TempDir dir;
  PrepareOptions options = as_bytes(dir.write("a.txt", "some text"), dir / "out");
  options.shard_tokens = 3;
  prepare(options);
  const auto report = detail::parse_json(inspect(dir / "out", {.at = 4, .count = 99, .json = true}), "report");
  CHECK((report["format"] == "llmc" && report["dtype"] == "uint16" && report["tokens"] == 10 && report["shards"] == 4));
  CHECK(report["ids"].get<TokenIds>() == TokenIds{' ', 't', 'e', 'x', 't', end});
  CHECK(report["text"] == " text<|endoftext|>");
  check_refused([&] { inspect(dir / "out", {.at = 10}); }, {"no position 10"});

  SafetensorsWriter writer;
  writer.add("lm_head.weight", DType::bf16, {5, 3}, [](std::span<std::byte>) {});
  writer.save(dir / "run/model/model.safetensors");
  dir.write("run/model/config.json", R"({"model_type": "llama"})");
  CHECK_THAT(inspect(dir / "run"),
             ContainsSubstring("parameters   15") && ContainsSubstring("llama") && ContainsSubstring("BF16 [5,3]"));
  dir.write("run/model/model.safetensors.index.json", R"({"weight_map": {"a": "absent.safetensors"}})");
  check_refused([&] { inspect(dir / "run/model"); }, {"absent.safetensors"});
}

}  // namespace quern::test::prepare_corpus
