// Input past a limit of docs/limits.md is refused, and input made to be slow is not, under caps on memory and time.
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <functional>

#include "io/refusal.hpp"
#include "quern/data/conversations/row_file.hpp"
#include "quern/data/inspect.hpp"
#include "quern/data/prepare/corpus_reader.hpp"
#include "quern/models/hugging_face/weight_files.hpp"
#include "quern/models/load.hpp"
#include "quern/optim/state_file.hpp"
#include "quern/train/checkpoint_record.hpp"
#include "quern/train/metrics.hpp"
#include "support/sanitizers.hpp"
#include "support/temp_dir.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::limits {

using detail::Json;
using std::string_literals::operator""s;

#if defined(QUERN_SANITIZED) || !defined(__OPTIMIZE__)
constexpr bool slow_build = true;
#else
constexpr bool slow_build = false;
#endif

/// Sanitizers map memory of their own, and only Linux tells how much the process has already.
void set_caps([[maybe_unused]] rlim_t megabytes) {
  const rlim_t most_seconds = slow_build ? 30 : 5;
  const rlimit seconds{most_seconds, most_seconds};
  ::setrlimit(RLIMIT_CPU, &seconds);
#if defined(__linux__) && !defined(QUERN_SANITIZED)
  rlim_t pages = 0;
  std::ifstream usage("/proc/self/statm");
  for (int field = 0; field < 6; ++field) usage >> pages;
  const rlim_t bytes = pages * ::sysconf(_SC_PAGESIZE) + (megabytes << 20);
  const rlimit memory{bytes, bytes};
  ::setrlimit(RLIMIT_DATA, &memory);
#endif
}

/// How the action ends in a child process with 5 s of processor time and that much more memory.
std::string outcome(const std::function<void()>& action, rlim_t megabytes = 64) {
  const TempDir folder;
  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    for (const int crash : {SIGSEGV, SIGABRT, SIGBUS}) std::signal(crash, SIG_DFL);  // not Catch2's to report
    ::alarm(600);                                                                    // for a wait, which takes no time
    set_caps(megabytes);
    std::string result = "accepted";
    try {
      action();
    } catch (const InputError& error) {
      result = "refused: "s + error.what();
    } catch (const std::exception& error) {
      result = error.what();
    }
    folder.write("result", result);
    ::_exit(0);
  }
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  return status == 0 ? read_file(folder / "result") : detail::message("ended with status ", status);
}

void refused_at_once(const std::function<void()>& action, const std::string& cause, rlim_t megabytes = 64) {
  CHECK_THAT(outcome(action, megabytes), Catch::Matchers::StartsWith("refused: ") && ContainsSubstring(cause));
}

std::string repeated(std::string_view text, Index times) {
  std::string all;
  for (Index time = 0; time < times; ++time) all += text;
  return all;
}

/// A file that starts so, and goes on as a hole that takes no room on the disk.
std::filesystem::path enormous(const TempDir& folder, std::string_view name, const std::string& start) {
  std::filesystem::resize_file(folder.write(name, start), detail::max_json_bytes + (1 << 20));
  return folder / name;
}

std::string wide(std::uint64_t number) { return {reinterpret_cast<const char*>(&number), sizeof number}; }
std::string safetensors(const std::string& header) { return wide(header.size()) + header; }

const std::string text_start = R"({"text": ")" + std::string(1 << 16, 'a');
const std::string llama = R"({"model_type": "qwen2", "vocab_size": 1, "hidden_size": 64, "num_attention_heads": 32,
                              "intermediate_size": 1, "num_hidden_layers": )";

#if defined(__linux__) && !defined(QUERN_SANITIZED)
TEST_CASE("the cap on memory holds", "[limits]") {
  CHECK(outcome([] { detail::require(std::string(1 << 27, 'a').find('b') == 0, "it had the memory"); }) ==
        "std::bad_alloc");
}
#endif

TEST_CASE("a file of settings that is too long, or a pipe, is refused unread", "[limits]") {
  for (const std::string name : {"config.json", "generation_config.json", "model.safetensors.index.json",
                                 "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                                 "chat_template.jinja", "quern-data.json", "checkpoint.json"}) {
    const TempDir folder;
    folder.write("config.json", llama + "1}");
    folder.write("tokenizer.json", tiny_json().dump());
    const auto read = [&] {
      Tokenizer::load(folder.path());
      detail::read_record(folder.path());
      if (is_checkpoint(folder.path())) verify_checkpoint(folder.path());
      return read_model_source(folder.path());
    };
    std::filesystem::remove(folder / name);
    REQUIRE(::mkfifo((folder / name).c_str(), 0600) == 0);
    refused_at_once(read, name + " is a pipe");
    std::filesystem::remove(folder / name);
    enormous(folder, name, text_start);
    refused_at_once(read, name + " is too long: the limit is 256 MiB");
  }
}

TEST_CASE("JSON that is too deep or has too many values is refused before it is built", "[limits]") {
  CHECK(detail::parse_json(repeated("[", 128) + repeated("]", 128), "f").is_array());
  refused_at_once([] { detail::parse_json(repeated("[", 129) + repeated("]", 129), "f"); }, "nested more than 128");
  refused_at_once([] { detail::parse_json("[" + repeated("{},", 5'000'000) + "0]", "f"); },
                  "more than 10000000 values");
  const std::string log = R"({"step": 1, "a": )" + repeated("[", 5'000'000) + "\n{\"step\": 2}\n";
  CHECK(outcome([&] { detail::require(detail::read_metrics(log, 9).at(0).step == 2, "misread"); }) == "accepted");
}

TEST_CASE("a header cannot claim more than its limit", "[limits]") {
  const TempDir folder;
  const auto refuse = [&](const char* name, const std::string& start, const char* cause) {
    refused_at_once([path = enormous(folder, name, start)] { inspect(path); }, cause);
  };
  refuse("a.safetensors", wide(100'000'001) + "{ ", "claims a header of 100000001 bytes");
  refuse("a.npy", "\x93NUMPY\2\0\1\0\x10\0"s, "header, of 1048577 bytes");
  refuse("a.gguf", "GGUF\3\0\0\0"s + wide(1'000'001) + wide(0), "claims 1000001 tensors");
  refuse("a.gguf", "GGUF\3\0\0\0"s + wide(0) + wide(1'000'001), "1000001 keys");
  refuse("a.gguf", "GGUF\3\0\0\0"s + wide(0) + wide(1) + wide(1 << 28), "header of over 256 MiB");
  const std::string list_of_one_list = "\x09\0\0\0"s + wide(1);
  refuse("a.gguf", "GGUF\3\0\0\0"s + wide(0) + wide(1) + wide(1) + "k\x09\0\0\0"s + repeated(list_of_one_list, 4),
         "nested more than 3 deep");
  folder.write("a.idx", "MMIDIDX\0\0"s + wide(1) + '\x08' + wide(Index{1} << 61) + wide(1));
  refuse("a.bin", "", "is truncated");

  const auto axes = folder.write("axes.safetensors", safetensors(R"({"w": {"dtype": "F32", "data_offsets": [0, 0],
                                                                   "shape": [0, 1, 1, 1, 1, 1, 1, 1, 1]}})"));
  check_refused([&] { SafetensorsReader(axes).tensor("w"); }, {"tensor w has more than 8 axes"});

  Json header;
  for (const char* name : {"a", "b"}) {
    for (int i = 0; i < 64; ++i) {
      header[name + std::to_string(i)] = {{"dtype", "new"}, {"shape", {Index{1} << 56}}, {"data_offsets", {0, 0}}};
    }
  }
  refused_at_once([&] { inspect(folder.write("sum.safetensors", safetensors(header.dump()))); }, "overflows");
}

TEST_CASE("a name in an index or a record cannot lead out of its folder", "[limits]") {
  const TempDir folder;
  const auto outside =
      folder.write("a.safetensors", safetensors(R"({"w": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}})"));
  folder.write("a.bin", "\1\1\2\2");
  for (const std::string& name : {"../a.safetensors"s, outside.string(), "../a.bin"s, ".."s, "."s, ""s, "..\0x"s}) {
    CAPTURE(name);
    folder.write("model/model.safetensors.index.json", Json{{"weight_map", {{"w", name}}}}.dump());
    check_refused([&] { return detail::WeightFiles(folder / "model"); }, {"beside the index"});
    check_refused([&] { inspect(folder / "model"); }, {"beside the index"});
    detail::write_record(folder / "data", {.complete = true, .shards = {{name, 2}}, .vocab = 999});
    check_refused([&] { find_dataset(folder / "data"); }, {"outside its folder"});
  }
}

TEST_CASE("a row is refused at its limit, and rows take linear time", "[limits]") {
  const TempDir folder;
  const detail::CorpusFile file{enormous(folder, "long.jsonl", "{}\n" + text_start), "long.jsonl", -1};
  detail::jinja::Arena arena;
  refused_at_once([&] { detail::RowFile(file.path).read(1, arena); }, "long.jsonl, line 2 is too long");
  // A stream must be read up to the limit, into a string that doubles.
  const auto stream = [&] { detail::CorpusReader({&file, 1}, {}, {}).next(); };
  if (!slow_build) refused_at_once(stream, "long.jsonl, line 2 is too long", 1024);
  const auto open = folder.write("open.jsonl", repeated("{\n", 500'000));
  refused_at_once([&] { return detail::RowFile(open); }, "line 65: more than 64 rows are opened");
  const auto nans = folder.write("nans.jsonl", R"({"a": [)" + repeated("NaN,", 1'000'000) + R"("NaN"]})");
  CHECK(outcome(
            [&] {
              detail::require(detail::RowFile(nans).read(0, arena).find("a")->items().back().view() == "NaN",
                              "misread");
            },
            128) == "accepted");
}

TEST_CASE("a tokenizer cannot multiply a text or the time to encode it", "[limits]") {
  const auto with = [](const char* key, const Json& value) {
    Json file = tiny_json();
    file[key] = value;
    return tokenizer_from(file);
  };
  const auto added = [](const std::string& content) {
    return Json::array({{{"id", 3}, {"content", content}, {"rstrip", true}}});
  };
  CHECK(with("added_tokens", added(std::string(1024, 'c'))).vocab() == 4);
  refused_at_once([&] { with("added_tokens", added(std::string(1025, 'c'))); }, "longer than 1024 bytes");
  const auto spaces = [&] {
    detail::require(with("added_tokens", added(" ")).encode(std::string(1 << 19, ' ')) == Ids(1 << 19, 3), "misread");
  };
  CHECK(outcome(spaces) == "accepted");

  const Json mark{{"type", "Metaspace"}, {"replacement", "a"}};
  refused_at_once([&] { with("pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", {mark, mark}}}); },
                  "second Metaspace");
  const auto sequence = [](const Json& stages) { return Json{{"type", "Sequence"}, {"normalizers", stages}}; };
  const Json stage{{"type", "Replace"}, {"pattern", {{"String", "a"}}}, {"content", "b"}};
  const Json longest = sequence(std::vector<Json>(16, stage));
  CHECK_NOTHROW(with("normalizer", sequence(Json::array({longest}))));
  refused_at_once([&] { with("normalizer", sequence(std::vector<Json>(17, stage))); }, "too long or too deep");
  refused_at_once([&] { with("normalizer", sequence(Json::array({sequence(Json::array({longest}))}))); },
                  "too long or too deep");
  Json processor = sentencepiece_json()["post_processor"];
  processor["special_tokens"]["<s>"]["ids"] = Ids(257, 1);
  refused_at_once([&] { with("post_processor", processor); }, "adds more than 256 ids");
  refused_at_once([] { Tokenizer::from_json(R"({"model": {"vocab": {"a": 2000000000}, "merges": []}})"); },
                  "far beyond");
}

TEST_CASE("a chat template cannot run away with time, memory or the stack", "[limits]") {
  const Tokenizer plain = tokenizer_from(tiny_json());
  const std::string many = "{% for i in range(4000) %}", end = "{% endfor %}",
                    start = "{% set n = namespace(x='ab') %}";
  const std::vector<std::pair<std::string, std::string>> templates{
      {std::string((1 << 18) + 1, 'a'), "it is too long"},
      {"{{ 1" + repeated("+1", 60'000) + " }}", "nested too deeply"},
      {"{{ a" + repeated(".a", 1000) + " }}", "nested too deeply"},
      {"{{ " + repeated("not ", 10'000) + "a }}", "nested too deeply"},
      {"{{ " + std::string(257, 'a') + " }}", "a name is too long"},
      {"{%if a%}" + repeated("{%elif a%}", 13'000) + "{%endif%}", "nested too deeply"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "runs too deep"},
      {start + many + "{% set n.x = [n.x] %}" + end + "{{ n.x }}", "nested too deeply"},
      {start + "{% for i in range(99) %}{% set n.x = [n.x, n.x] %}" + end + "{{ n.x == n.x }}", "runs too long"},
      {start + many + "{% set n.x = n.x ~ n.x %}" + end, "writes too much"},
      {"{{ range(1000000) }}", "more than 100000"},
      {"{{ 'abcdefghijklmnop' * 1000000000 }}", "writes too much"},
      {"{{ 2 ** 9999 }}", "too large a number"},
      {"{{ range(9000) | join('" + std::string(20'000, 'a') + "') }}", "writes too much"},
      {"{% set all = range(4000) %}" + repeated("{% for i in all %}", 3) + end + end + end, "runs too long"},
      {many + "{% set y = range(4000) | select('in', range(4000)) %}" + end, "runs too long"}};
  for (const auto& entry : templates) {
    CAPTURE(entry.first.substr(0, 100));
    refused_at_once([&] { ChatFormat::detect(plain.with_chat_template(entry.first, "a")); }, entry.second);
  }
  Json twins = tiny_json();  // each of them both starts and ends what the template writes
  twins["added_tokens"] = std::vector<Json>(2000, {{"id", 0}, {"content", "a"}});
  refused_at_once([&] { ChatFormat::detect(tokenizer_from(twins).with_chat_template("a", "a")); }, "does not write");
}

TEST_CASE("a chat template's limits are above real conversations", "[limits]") {
  // It looks through all the messages for each one, and gathers its text in a variable.
  const std::string jinja =
      "{% set n = namespace(text='') %}{% for m in messages %}{% for other in messages %}{% endfor %}"
      "{% set n.text = n.text + m.role + m.content + '</s>' %}{% endfor %}{{ n.text }}";
  const ChatFormat format =
      ChatFormat::detect(Tokenizer::bytes().with_control_tokens({"</s>"}).with_chat_template(jinja, "</s>"));
  CHECK(format.text(Conversation(3000, {ChatRole::user, std::string(4000, 'a')})).size() == 3000 * 4008);
}

TEST_CASE("stored sizes and counts are within their limits", "[limits]") {
  const TempDir folder;
  folder.write("config.json", llama + "2147483647}");
  refused_at_once([&] { return read_model_source(folder.path()); }, "num_hidden_layers must be from 1 to 16384");
  for (const char* key : {"hidden_size", "num_attention_heads", "head_dim"}) {
    Json config = Json::parse(llama + "1}");
    config[key] = 1 << 25;
    folder.write("config.json", config.dump());
    refused_at_once([&] { return read_model_source(folder.path()); }, "must be from 1 to 16777216");
  }

  folder.write(detail::record_name, "{}");
  check_refused([&] { detail::read_record(folder.path()); }, {"'version' not found"});

  const Json whole = detail::read_json(QUERN_SOURCE_DIR "/tests/fixtures/checkpoint-v1/checkpoint.json");
  for (const std::string count : {"-1", "0.5", "1e300", "9007199254740993"}) {
    for (const std::string key : {"step", "samples"}) {
      Json record = whole;
      record[key] = Json::parse(count);
      record["xxh64"] = detail::checksum_of_record(record);
      folder.write("checkpoint.json", record.dump());
      check_refused([&] { verify_checkpoint(folder.path()); }, {"is damaged", key + " is not a count"});
    }
    detail::write_record(folder.path(), {.vocab = 9});
    Json data = detail::read_json(folder / detail::record_name);
    data["tokens"] = Json::parse(count);
    folder.write(detail::record_name, data.dump());
    check_refused([&] { detail::read_record(folder.path()); }, {"tokens is not a count"});
    const auto state = folder.write(
        "state", safetensors(R"({"__metadata__": {"quern_optimizer_version": "1", "steps": ")" + count + "\"}}"));
    check_refused([&] { detail::read_optimizer_steps(SafetensorsReader(state)); }, {"not a count of steps"});
  }
}

}  // namespace quern::test::limits
