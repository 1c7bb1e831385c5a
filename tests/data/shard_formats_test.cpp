// Every shard format, from bytes laid out here by hand, and every way for one to be damaged or mistaken.
#include "data/ids.hpp"

namespace quern::test::shard_formats {

using std::string_literals::operator""s;

const TokenIds ids{300, 7, 65'535, 0, 1234, 42};

std::string llmc(TokenId magic, TokenId version, TokenId count) {
  return stored_as<std::int32_t>({magic, version, count}) + std::string(1012, '\0');
}

std::string npy(int version, const std::string& header) {
  const TokenIds length{static_cast<TokenId>(header.size())};
  return "\x93NUMPY" + stored_as<std::uint8_t>({version, 0}) +
         (version == 1 ? stored_as<std::uint16_t>(length) : stored_as<std::uint32_t>(length)) + header;
}

std::string megatron_index(TokenId type, const TokenIds& lengths, const TokenIds& offsets, const TokenIds& documents) {
  const TokenIds counts{static_cast<TokenId>(lengths.size()), static_cast<TokenId>(documents.size())};
  return "MMIDIDX\0\0"s + stored_as<std::int64_t>({1}) + stored_as<std::uint8_t>({type}) +
         stored_as<std::int64_t>(counts) + stored_as<std::int32_t>(lengths) + stored_as<std::int64_t>(offsets) +
         stored_as<std::int64_t>(documents);
}

void check_reads(const std::filesystem::path& path, ShardFormat format, IdType dtype,
                 std::optional<IdType> given = {}) {
  CHECK(describe_shard(path, given).format == format);
  CHECK(describe_shard(path, given).dtype == dtype);
  CHECK(ids_in(MappedShards(path, given)) == ids);
  CHECK(ids_in(PreadShards(path, given)) == ids);
}

void check_damaged(const std::string& bytes, const char* cause, std::optional<IdType> dtype = {}) {
  const TempDir dir;
  check_refused([&] { return MappedShards(dir.write("bad.bin", bytes), dtype); }, {"bad.bin", cause});
}

TEST_CASE("a shard's format is told from its content", "[data]") {
  const TempDir dir;
  const std::string narrow = stored_as<std::uint16_t>(ids), wide = stored_as<std::uint32_t>(ids);
  check_reads(dir.write("f.bin", narrow), ShardFormat::raw, IdType::uint16);
  check_reads(dir.write("f.bin", wide), ShardFormat::raw, IdType::uint32, IdType::uint32);
  check_reads(dir.write("f.bin", llmc(20240520, 1, 6) + narrow), ShardFormat::llmc, IdType::uint16);
  check_reads(dir.write("f.bin", llmc(20240801, 7, 6) + wide), ShardFormat::llmc, IdType::uint32);
  check_reads(dir.write("f.bin", npy(1, "{'descr': '<u2', 'fortran_order': False, 'shape': (6L,), }\n") + narrow),
              ShardFormat::npy, IdType::uint16);
  check_reads(dir.write("f.npy", npy(3, R"({"shape":(2, 3),"fortran_order":False,"descr":"<i8"})") +
                                     stored_as<std::int64_t>(ids)),
              ShardFormat::npy, IdType::int64);

  dir.write("pair_v1.0.bin", wide);
  dir.write("pair_v1.0.idx", megatron_index(4, {1, 2, 3}, {0, 4, 12}, {0, 2, 3}));
  for (const char* name : {"pair_v1.0", "pair_v1.0.bin", "pair_v1.0.idx"})
    check_reads(dir / name, ShardFormat::megatron, IdType::int32);
  CHECK(describe_shard(dir / "pair_v1.0").documents == 2);
  CHECK(ids_in(MappedShards(dir / "pair*")) == ids);
}

TEST_CASE("raw uint32 or int64 is not taken for uint16", "[data]") {
  const TempDir dir;
  for (const TokenIds& wide : {counting(0, 20), counting(60'000, 200'000), counting(70'000, 70'003)}) {
    check_damaged(stored_as<std::uint32_t>(wide), "`dtype` uint32");
    check_damaged(stored_as<std::int64_t>(wide), "`dtype` int64");
    CHECK(describe_shard(dir.write("f.bin", stored_as<std::uint32_t>(wide)), IdType::uint16).tokens ==
          2 * std::ssize(wide));
  }
  TokenIds lone(5000);
  lone[0] = 7;
  for (const TokenIds& narrow : {counting(0, 15), TokenIds(5000), lone, TokenIds{0, 1, 1, 0, 0, 1}}) {
    CHECK(ids_in(MappedShards(dir.write("f.bin", stored_as<std::uint16_t>(narrow)))) == narrow);
  }
}

TEST_CASE("a truncated, inconsistent or mistaken shard is refused when it is opened", "[data]") {
  const std::string body = stored_as<std::uint16_t>(ids);
  const auto array = [&](const std::string& descr, const std::string& fortran, const std::string& shape) {
    return npy(2, "{'descr': " + descr + ", 'fortran_order': " + fortran + ", 'shape': " + shape + "}") + body;
  };
  const std::string headered = llmc(20240520, 1, 6) + body, numpy = array("'<u2'", "False", "(6,)");
  for (const std::size_t size : {4, 12, 1023, 1024, 1034, 1035}) check_damaged(headered.substr(0, size), "truncated");
  for (std::size_t size = 6; size < numpy.size(); ++size) check_damaged(numpy.substr(0, size), "truncated");
  check_damaged(headered + "xx", "longer");
  check_damaged(headered, "are uint16, not uint32", IdType::uint32);
  check_damaged(llmc(20240520, 7, 6) + body, "version 7");
  check_damaged(llmc(20240520, 1, -1), "count -1");
  check_damaged(llmc(20240326, 3, 1024) + body, "20240326");
  check_damaged(array("'<f4'", "False", "(3,)"), "integers");
  check_damaged(array("[('a', '<u2')]", "False", "(6,)"), "records");
  check_damaged(array("'>u2'", "False", "(6,)"), "big-endian");
  check_damaged(array("'<u2'", "True", "(2, 3)"), "Fortran");
  check_damaged(array("'<u2'", "False", "(1, 2, 3)"), "3 dimensions");
  check_damaged(array("'<u2'", "False", "(-6,)"), "damaged");
  check_damaged(array("'<u2'", "False", "(4294967296, 4294967296)"), "too large");
  check_damaged(body + "x", "13 bytes");
  check_damaged(body + "xx", "uint32", IdType::uint32);
  check_damaged("To be, or not to be\n", "is text");
  check_damaged("\x1F\x8B\x08\0"s + body, "gzip");
  check_damaged("\x08\0\0\0\0\0\0\0{\"a\":{} "s, "weights");
}

TEST_CASE("a Megatron pair must agree with itself", "[data]") {
  const TempDir dir;
  const auto refused = [&](const std::string& index, const char* cause) {
    dir.write("p.idx", index);
    check_refused([&] { describe_shard(dir / "p"); }, {dir / "p.", cause});
  };
  const std::string index = megatron_index(8, {2, 4}, {0, 4}, {0, 2});
  refused(index, "No such file");
  dir.write("p.bin", stored_as<std::uint16_t>(ids));
  for (std::size_t size = 0; size < index.size(); ++size) refused(index.substr(0, size), "truncated");
  refused(megatron_index(8, {2, 5}, {0, 4}, {0, 2}), "truncated");
  refused(megatron_index(8, {2, 3}, {0, 4}, {0, 2}), "longer");
  refused(megatron_index(8, {2, 4}, {0, 6}, {0, 2}), "sequence 1");
  refused(megatron_index(8, {8, -2}, {0, 16}, {0, 2}), "length -2");
  refused(megatron_index(8, {2, 4}, {0, 4}, {0, 3}), "document 1");
  refused(megatron_index(7, {3}, {0}, {0, 1}), "type code 7");
  refused(index.substr(0, 18) + std::string(16, '\x7F'), "truncated");
  refused("TNTIDX\0\0"s + index, "not a Megatron index");
}

TEST_CASE("an id that no vocabulary has is never wrapped", "[data]") {
  const TempDir dir;
  const auto path = dir.write("f.bin", stored_as<std::int32_t>({1, 2, -1, 0, 5, 1}));
  check_refused([&] { ids_in(MappedShards(path, IdType::uint32)); }, {"f.bin, position 2: id 4294967295"});
  check_refused([&] { ids_in(PreadShards(path, IdType::int64)); }, {"f.bin, position 0: id 8589934593"});
}

TEST_CASE("the writers lay out the same bytes", "[data]") {
  const TempDir dir;
  write_shard(dir / "raw.bin", ids, {.format = ShardFormat::raw});
  CHECK(read_file(dir / "raw.bin") == stored_as<std::uint16_t>(ids));
  write_shard(dir / "llmc.bin", ids, {.dtype = IdType::uint32});
  CHECK(read_file(dir / "llmc.bin") == llmc(20240801, 7, 6) + stored_as<std::uint32_t>(ids));
  write_shard(dir / "a.npy", ids, {ShardFormat::npy, IdType::int64});
  check_reads(dir / "a.npy", ShardFormat::npy, IdType::int64);

  ShardWriter writer(dir / "pair", {.format = ShardFormat::megatron});
  writer.write(std::span(ids).first(2));
  writer.end_document();
  check_refused([&] { writer.write(TokenIds{1, 65'536}); }, {"pair.bin, position 3: id 65536", "uint16"});
  check_refused([&] { writer.write(TokenIds{-1}); }, {"id -1"});
  writer.write(std::span(ids).last(4));
  CHECK(!std::filesystem::exists(dir / "pair.bin"));
  writer.commit();
  CHECK(read_file(dir / "pair.idx") == megatron_index(8, {2, 4}, {0, 4}, {0, 1, 2}));
  check_reads(dir / "pair", ShardFormat::megatron, IdType::uint16);
  check_refused([&] { write_shard(dir / "pair.bin", ids, {.format = ShardFormat::raw}); }, {".idx beside it"});
  check_refused([&] { write_shard(dir / "x", ids, {ShardFormat::megatron, IdType::uint32}); }, {"or int32"});
}

TEST_CASE("with pread, a file that is cut short gives an error", "[data]") {
  const TempDir dir;
  const auto path = dir.write("f.bin", stored_as<std::uint16_t>(counting(0, 40'000)));
  const PreadShards used(path), unused(path);
  CHECK(ids_in(used) == counting(0, 40'000));
  std::filesystem::resize_file(path, 100);
  check_refused([&] { ids_in(used); }, {"f.bin has become shorter"});
  check_refused([&] { ids_in(unused); }, {"f.bin has changed"});
}

}  // namespace quern::test::shard_formats
