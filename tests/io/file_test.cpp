// Reading, mapping, atomic writing and globs.
#include <sys/stat.h>

#include "io/refusal.hpp"
#include "quern/io/atomic_file.hpp"
#include "quern/io/glob.hpp"
#include "quern/io/mapped_file.hpp"
#include "support/temp_dir.hpp"

namespace quern::test::file {

TEST_CASE("a file is read and mapped byte for byte", "[io]") {
  const TempDir dir;
  for (const std::string& bytes : {std::string(), std::string("a\0\r\n", 4), std::string(100'000, 'x')}) {
    const auto path = dir.write("f", bytes);
    CHECK(read_file(path) == bytes);
    const MappedFile mapped(path);
    std::filesystem::remove(path);
    CHECK(mapped.text() == bytes);
  }
}

TEST_CASE("a missing file, a folder and a pipe are named", "[io]") {
  const TempDir dir;
  check_refused([&] { read_file(dir / "absent"); }, {"absent", "No such file"});
  check_refused([&] { read_file(dir.path()); }, {"is a folder"});
  REQUIRE(::mkfifo((dir / "pipe").c_str(), 0600) == 0);
  check_refused([&] { return MappedFile(dir / "pipe"); }, {"is a pipe"});
  check_refused([&] { write_file(dir / "pipe", "x"); }, {"is a pipe"});
  check_refused([&] { write_file(dir.path(), "x"); }, {"cannot write"});
}

TEST_CASE("an atomic file changes nothing until it is committed", "[io]") {
  const TempDir dir;
  const auto path = dir.write("f", "old");
  AtomicFile(path).write(std::string(1 << 20, 'x'));
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);

  AtomicFile file(path), other(dir / "g");
  file.write("head");
  file.write(std::string(1 << 20, 'x'));
  file.write("tail");
  file.overwrite(1, std::as_bytes(std::span("E", 1)));
  check_refused([&] { file.overwrite(file.size(), std::as_bytes(std::span("E", 1))); }, {"cannot overwrite"});
  CHECK(read_file(path) == "old");
  file.commit();
  CHECK(read_file(path) == "hEad" + std::string(1 << 20, 'x') + "tail");
  check_refused([&] { file.write("more"); }, {"has been committed"});

  write_file(dir / "new/folder/f", "text");
  CHECK(read_file(dir / "new/folder/f") == "text");
}

TEST_CASE("a folder's files include those behind links, each once", "[io]") {
  const TempDir dir;
  for (const char* name : {"corpus/z/a.txt", "web/b.txt"}) dir.write(name, "");
  for (const auto& [link, target] : {std::pair("corpus/alias", "corpus/z"), std::pair("corpus/web", "web"),
                                     std::pair("corpus/web2", "web"), std::pair("web/loop", "corpus")}) {
    std::filesystem::create_directory_symlink(dir / target, dir / link);
  }
  CHECK(detail::files_below(dir / "corpus") == std::vector{dir / "corpus/web/b.txt", dir / "corpus/z/a.txt"});
}

TEST_CASE("a glob gives its matches by name", "[io]") {
  const TempDir dir;
  for (const char* name : {"b.bin", "a.bin", ".hidden.bin", "B.bin", "x/c.bin", "x/y/d.bin", "[1]/e.bin", "a[1].txt"}) {
    dir.write(name, "");
  }
  std::filesystem::create_directory_symlink(dir.path(), dir / "x/loop");
  const auto names = [&](const char* pattern) {
    std::string text;
    for (const auto& path : detail::expand_glob(dir / pattern))
      text += path.lexically_relative(dir.path()).string() + " ";
    return text;
  };
  CHECK(names("*.bin") == "B.bin a.bin b.bin ");
  CHECK(names("[ab].bi?") == "a.bin b.bin ");
  CHECK(names("*/c.bin") == "x/c.bin ");
  CHECK(names("x/**/*.bin") == "x/c.bin x/y/d.bin ");
  CHECK(names("a[1].txt") == "a[1].txt ");
  CHECK(names("[1]/*") == "[1]/e.bin ");
  check_refused([&] { names("*.npy"); }, {"no file matches", "*.npy"});
  check_refused([&] { names("c.bin"); }, {"c.bin", "No such file"});
}

}  // namespace quern::test::file
