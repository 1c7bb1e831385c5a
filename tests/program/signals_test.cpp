// What signals, lost terminals, closed streams and changing inputs do to the commands.
#include <sys/ioctl.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iterator>
#include <string>

#include "quern/io/exit_guard.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/program.hpp"

namespace quern::test::program_signals {

const std::string small_model = "train --layers 1 --width 32 --seq 32 --batch 2 --threads 1 --sample-tokens 0 ";
const std::string endless = " --steps 100000000 --out run";

struct Workspace : ProgramDir {
  Workspace() {
    std::string text, chat, shard;
    for (int i = 0; i < 200; ++i) text += "line " + std::to_string(i % 7) + "\n";
    for (int i = 0; i < 20; ++i) chat += detail::message(R"({"prompt": "a", "completion": ")", i, "\"}\n");
    for (int i = 0; i < 20'000; ++i) shard += {static_cast<char>(i % 100), '\1'};
    write("text.txt", text);
    write("chat.jsonl", chat);
    write("ids.bin", shard);
  }

  /// Starts the program, with its output in the file "log" unless `adjust`, which runs in the child, moves it.
  Child start(const std::string& arguments, const std::function<void()>& adjust = [] {}) const {
    const std::string command = "exec '" QUERN_PROGRAM "' " + arguments;
    return Child([&] {
      std::filesystem::current_path(path());
      const int log = detail::open_file("log", O_WRONLY | O_CREAT | O_TRUNC);
      for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(log, stream);
      adjust();
      return ::execl("/bin/sh", "sh", "-c", command.c_str(), nullptr);
    });
  }

  Index steps_taken() const {
    std::ifstream file(path() / "run/metrics.jsonl");  // read_file refuses one that grows as it is read
    return std::count(std::istreambuf_iterator<char>(file), {}, '\n');
  }
  void await_steps(Child& run, Index more) const {
    const Index wanted = steps_taken() + more;
    run.await([&] { return steps_taken() >= wanted; });
  }
  bool has_saved_every_step() const {
    const auto name = detail::message("step-", std::setfill('0'), std::setw(8), steps_taken());
    return detail::path_exists(path() / "run/checkpoints" / name);
  }
  void make_base() const { REQUIRE(quern(small_model + "--text text.txt --steps 1 --out base").status == 0); }
  std::string log() const { return read_file(path() / "log"); }
};

std::function<void()> printing_to(int descriptor) {
  return [descriptor] {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(descriptor, stream);
  };
}

const std::string train = small_model + "--text text.txt" + endless;
const std::string finetune =
    "finetune --model base/model --data chat.jsonl --chat-format chatml --seq 32 --batch 2 --threads 1" + endless;

TEST_CASE("train saves on every signal that asks it to end") {
  const Workspace here;
  for (const int number : detail::ending_signals) {
    if (number == SIGPIPE) continue;
    CAPTURE(number);
    Child run = here.start(train + " --resume");
    here.await_steps(run, 1);
    run.send(number);
    CHECK(run.wait() == 75);
    CHECK(here.has_saved_every_step());
  }
}

TEST_CASE("finetune saves on a hangup") {
  const Workspace here;
  here.make_base();
  Child run = here.start(finetune);
  here.await_steps(run, 1);
  run.send(SIGHUP);
  CHECK(run.wait() == 75);
  CHECK(here.has_saved_every_step());
}

TEST_CASE("a run outlasts a hangup under nohup, and the reader of its log") {
  const Workspace here;
  Pipe log;
  log.reader = detail::Descriptor();
  Child run = here.start(train, [&] {
    std::signal(SIGHUP, SIG_IGN);
    printing_to(log.writer.get())();
  });
  here.await_steps(run, 1);
  run.send(SIGHUP);
  here.await_steps(run, 3);
  run.send(SIGTERM);
  CHECK(run.wait() == 75);
  CHECK(here.has_saved_every_step());
}

TEST_CASE("a run saves when its terminal goes") {
  const Workspace here;
  detail::Descriptor terminal(::posix_openpt(O_RDWR | O_NOCTTY));
  REQUIRE((terminal.get() >= 0 && ::grantpt(terminal.get()) == 0 && ::unlockpt(terminal.get()) == 0));
  const std::string device = ::ptsname(terminal.get());
  Child run = here.start(train, [&] {
    ::close(terminal.get());
    ::setsid();
    const int own = ::open(device.c_str(), O_RDWR);
    ::ioctl(own, TIOCSCTTY, 0);
    printing_to(own)();
  });
  here.await_steps(run, 1);
  terminal = detail::Descriptor();
  CHECK(run.wait() == 75);
  CHECK(here.has_saved_every_step());
}

TEST_CASE("a run that is blocked on its log still saves") {
  const Workspace here;
  const Pipe results;
  results.fill();
  Child run = here.start(train, [&] { ::dup2(results.writer.get(), STDOUT_FILENO); });
  here.await_steps(run, 1);  // The first step's loss is printed.
  run.send(SIGTERM);
  CHECK(run.wait() == 75);
  CHECK(here.has_saved_every_step());
}

TEST_CASE("a run whose data changes names the file and saves") {
  const Workspace here;
  here.make_base();
  const auto check = [&](const std::string& command, const std::string& file, bool keeps_size) {
    CAPTURE(command, keeps_size);
    const std::string bytes = read_file(here / file);
    std::filesystem::last_write_time(here / file,
                                     std::filesystem::last_write_time(here / file) - std::chrono::hours(1));
    Child run = here.start(command);
    here.await_steps(run, 1);
    if (keeps_size) std::fstream(here / file) << std::string(bytes.size(), '\0');
    if (!keeps_size) std::filesystem::resize_file(here / file, 0);
    CHECK(run.wait() == 2);
    CHECK_THAT(here.log(), ContainsSubstring(file));
    CHECK(here.has_saved_every_step());
    here.write(file, bytes);
    std::filesystem::remove_all(here / "run");
  };
  const std::string on_shards = small_model + "--data ids.bin --vocab 400" + endless;
  for (const bool keeps_size : {false, true}) {
    check(on_shards, "ids.bin", keeps_size);
    check(on_shards + " --pread", "ids.bin", keeps_size);
    check(finetune, "chat.jsonl", keeps_size);
  }
}

TEST_CASE("convert leaves no partial output, and clears only a dead run's") {
  const Workspace here;
  here.make_base();
  const Pipe log;
  log.fill();  // Its first line of progress then holds it inside its hidden folder.
  const auto start_stalled = [&] {
    return here.start("convert --model base/model --quantize q8 --out exports/small", printing_to(log.writer.get()));
  };
  const auto partial_count = [&] { return partial_entries(here / "exports").size(); };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    Child convert = start_stalled();
    convert.await([&] { return partial_count() == 1; });
    convert.send(number);
    CHECK(convert.wait() == -number);
    CHECK(detail::list_folder(here / "exports").empty());
  }
  Child convert = start_stalled();
  convert.await([&] { return partial_count() == 1; });
  convert.await([&] { return detail::is_locked(partial_entries(here / "exports").at(0)); });
  CHECK(here.quern("convert --model base/model --out exports/a.gguf").status == 0);
  CHECK(partial_count() == 1);
  convert.send(SIGKILL);
  convert.wait();
  CHECK(here.quern("convert --model base/model --out exports/a.gguf").status == 0);
  CHECK(detail::list_folder(here / "exports") == std::vector{here / "exports/a.gguf"});
}

TEST_CASE("prepare stops on a stalled pipe") {
  const Workspace here;
  for (const std::string tokenizer : {"--tokenizer bytes", "--vocab 300"}) {
    for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
      const Pipe input;
      Child prepare = here.start("prepare --out data " + tokenizer, [&] { ::dup2(input.reader.get(), STDIN_FILENO); });
      const std::string text(200'000, 'a');  // more than a pipe holds, so prepare is reading when the write returns
      REQUIRE(::write(input.writer.get(), text.data(), text.size()) == std::ssize(text));
      prepare.send(number);
      CHECK(prepare.wait() == 75);
      CHECK_THAT(here.log(), ContainsSubstring("run the same command again"));
      CHECK(partial_entries(here / "data").empty());
    }
  }
}

TEST_CASE("what is printed to closed streams goes nowhere") {
  const Workspace here;
  const auto run_all = [&](const std::string& out, const std::string& redirections) {
    for (const std::string& command :
         {detail::message("prepare --input text.txt --tokenizer bytes --out ", out, "/data"),
          detail::message(small_model, "--text text.txt --steps 2 --out ", out, "/run"),
          detail::message("convert --model ", out, "/run/model --quantize q8 --out ", out, "/a.gguf")}) {
      CHECK(here.start(command + redirections).wait() == 0);
    }
  };
  run_all("open", "");
  run_all("closed", " <&- >&- 2>&-");
  for (const char* file : {"data/shard-000000.bin", "run/.lock", "run/model/model.safetensors", "a.gguf"})
    CHECK((read_file(here / "closed" / file) == read_file(here / "open" / file)));
  CHECK(here.metrics("closed/run").size() == 2);
  CHECK_THAT(here.quern("prepare --tokenizer bytes --out none <&-").errors, ContainsSubstring("read standard input"));
}

}  // namespace quern::test::program_signals
