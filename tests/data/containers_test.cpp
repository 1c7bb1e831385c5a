// Compressed files and tables give the shards of plain JSONL, and a cut or damaged one is an error.
#include <sstream>

#include "data/ids.hpp"
#include "quern/io/containers/compression.hpp"

namespace quern::test::containers {

std::string gzip(const std::string& text) {
  z_stream stream{};
  REQUIRE(deflateInit2(&stream, 6, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY) == Z_OK);
  std::string bytes(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(text.data()));
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_out = bytes.size();
  REQUIRE(deflate(&stream, Z_FINISH) == Z_STREAM_END);
  bytes.resize(stream.total_out);
  deflateEnd(&stream);
  return bytes;
}

std::string zstd(const std::string& text) {
  std::string bytes(ZSTD_compressBound(text.size()), '\0');
  bytes.resize(ZSTD_compress(bytes.data(), bytes.size(), text.data(), text.size(), 1));
  return bytes;
}

/// The bytes of the shard.
std::string prepared(const char* name, const std::string& content, PrepareOptions options = {}) {
  const TempDir folder;
  options.inputs = folder.write(name, content);
  options.out = folder / "out";
  options.tokenizer = Tokenizer::bytes();
  options.containers = with_compression();
  return read_file(prepare(options).shards.at(0));
}

const std::string rows =
    "{\"text\": \"a, \\\"b\\\"\\nc\"}\n{\"id\": [NaN, -1e999], \"text\": \"é;\", \"more\": {\"text\": 1}}\n";

TEST_CASE("a compressed file gives the plain one's shards, whatever its size", "[data][prepare]") {
  std::string many;
  for (std::uint64_t row = 0; row < 12'000; ++row)
    many += detail::message("{\"text\": \"", detail::scramble(row), "\"}\n");
  const std::string clean = prepared("a.jsonl", many + rows);
  for (const auto compress : {gzip, zstd}) {
    CHECK(prepared("a.jsonl.gz", compress(many + rows)) == clean);
    CHECK(prepared("a", compress(many) + compress("") + compress(rows)) == clean);
    CHECK(prepared("a.txt.zst", compress("\xEF\xBB\xBFone\r\ntwo")) == prepared("a.txt", "one\ntwo"));
  }
}

TEST_CASE("a compressed file that is cut anywhere, or has more after it, is refused", "[data][prepare]") {
  const TempDir folder;
  const auto read = [&](const std::string& bytes) {
    return read_text(folder.write("a.gz", bytes), {.containers = with_compression()});
  };
  for (const auto compress : {gzip, zstd}) {
    const std::string whole = compress(rows);
    for (std::size_t size = 4; size < whole.size(); ++size)
      check_refused([&] { read(whole.substr(0, size)); }, {"a.gz is cut short"});
    check_refused([&] { read(whole + "and more text"); }, {"a.gz is damaged"});
    check_refused([&] { read(compress("PK\x03\x04")); }, {"zip archive"});
    check_refused([&] { read_text(folder.write("a.gz", whole)); }, {"compressed with"});
  }
  std::string changed = gzip(rows);
  changed[changed.size() - 6] ^= 1;
  check_refused([&] { read(changed); }, {"a.gz is damaged", "data check"});
}

TEST_CASE("a table has a document in each row, however a spreadsheet saved it", "[data][prepare]") {
  const std::string clean = prepared("a.jsonl", rows), first = "\"a, \"\"b\"\"\nc\"";
  CHECK(prepared("a.csv", "id,text\n1," + first + "\n2,é;") == clean);
  CHECK(prepared("a.CSV", "\xEF\xBB\xBF\"text\",id\r\n" + first + ",\r\n\r\né;,2\r\n,\r\n") == clean);
  CHECK(prepared("a.csv", "text\r" + first + "\ré;\r") == clean);
  CHECK(prepared("a.csv", "sep=;\nid; text\n1,5;" + first + "\n2;\"é;\"\n") == clean);
  CHECK(prepared("a.csv", "id, text\n1, " + first + "\n  \n2,  é;\n") == clean);
  CHECK(prepared("a.csv", "id,text\n1, a\n") == prepared("a.jsonl", R"({"text": " a"})"));
  CHECK(prepared("a.tsv.gz", gzip("a,b\tbody\n1\t" + first + "\n2\té;\n"), {.field = "body"}) == clean);
  CHECK(prepared("a.txt", "text\n" + first + "\né;\n", {.input_format = InputFormat::csv}) == clean);
  CHECK(prepared("a.csv", "id,text\n1," + first + "\n2,x,y\n3,\"x\"y\n4,é;", {.skip_bad_rows = true}) == clean);
}

TEST_CASE("a table that is broken, or lacks the column, is refused by its line", "[data][prepare]") {
  const auto refuse = [](const char* name, const std::string& content, const std::string& cause) {
    check_refused([&] { prepared(name, content, {.needs_field = true}); }, {cause});
  };
  refuse("a.csv", "id,text\n1,\"a\nb\"\n2,c,d\n", "a.csv, line 4: the row has 3 cells");
  refuse("a.csv", "id,text\n1,a\n2", "a.csv, line 3: the row has 1 cells");
  refuse("a.csv", "id,text\n1,a\n2,\"b\nc", "a.csv, line 3: a quote is never closed");
  refuse("a.tsv", "text\n\"Hi,\" he said\n", "a.tsv, line 2: text follows a closing quote");
  refuse("a.csv", "text\ncaf\xE9 noir\n", "a.csv, line 2: invalid UTF-8");
  refuse("a.csv", "text,text\na,b\n", "two columns");
  refuse("a.csv", "id,body\n1,a\n", R"(no column "text"; it has "id", "body")");
  refuse("a.txt", "id,text\n1,a\n", "no input has rows");
  refuse("a.arrow", std::string("\xFF\xFF\xFF\xFF\x78\0\0\0\x10\0\0\0\0\0\x0A\0", 16),
         "is an Arrow file, not text; to read its rows, use `with_arrow`");
  refuse("a.parquet", "", "a.parquet is empty, so its download");
  refuse("a.txt.gz", "<html>Rate limited</html>", "does not start as its name says");
  std::ostringstream log;
  prepared("a.tsv", "id\ttext\n1\t\"Hello\n2\tsecond\n3\t5\"\n", {.log = &log});
  CHECK_THAT(log.str(), ContainsSubstring("a.tsv, line 2: a quoted cell spans lines that look like rows"));
  // Where no column is asked for, a table without the usual one is text, as it was in the first release.
  CHECK(prepared("a.csv", "id,body\n1,a\n") == prepared("a.txt", "id,body\n1,a\n"));
}

TEST_CASE("shards that were begun with a table as text are still that run's", "[data][prepare]") {
  const TempDir folder;
  PrepareOptions options{.inputs = folder.write("a.csv", "text\na\nb\n"),
                         .out = folder / "out",
                         .tokenizer = Tokenizer::bytes(),
                         .input_format = InputFormat::text};
  CHECK(prepare(options).counts.documents == 1);
  options.input_format = InputFormat::automatic;
  CHECK(prepare(options).reused_shards == 1);
  options.overwrite = true;
  CHECK(prepare(options).counts.documents == 2);
}

TEST_CASE("conversations and documents are read from compressed files too", "[data]") {
  const TempDir folder;
  const ChatFormat format = ChatFormat::named("plain", Tokenizer::bytes());
  const auto open = [&](const std::string& bytes) {
    return fingerprint(ConversationDataset(folder.write("a.jsonl.zst", bytes), format,
                                           {.sequence_length = 64, .containers = with_compression()}));
  };
  const std::string row = R"({"prompt": "Q", "completion": "A"})";
  CHECK(open(zstd(row)) == open(row));
  check_refused([&] { open(zstd(row + "\n" + row).substr(0, 40)); }, {"cut short"});
  const MemoryShards ids =
      tokenize_rows(folder.write("a.csv.gz", gzip("text\nab\nc\n")), format.tokenizer(), "text", with_compression());
  std::vector<TokenId> all(ids.tokens(0));
  ids.read(0, 0, all);
  CHECK(format.tokenizer().decode(all) == "ab<|endoftext|>c");
}

}  // namespace quern::test::containers
