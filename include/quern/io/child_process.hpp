// Runs another program, without a shell, and reads what it prints.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/io/file.hpp"

extern "C" char** environ;  // macOS does not declare it

namespace quern::detail {

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) fail_on_file("make", "a pipe");
    for (const int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
    reading = Descriptor(above_standard_streams(ends[0]));
    writing = Descriptor(above_standard_streams(ends[1]));
  }

  /// A pipe that holds a short text, and then ends.
  static Descriptor holding(std::string_view text) {
    Pipe pipe;
    ::fcntl(pipe.writing.get(), F_SETFL, O_NONBLOCK);
    if (::write(pipe.writing.get(), text.data(), text.size()) != std::ssize(text))
      fail_on_file("fill", "a pipe", EMSGSIZE);
    return std::move(pipe.reading);
  }

  Descriptor reading, writing;
};

/// Returns false at the end.
inline bool append_from_pipe(const Descriptor& pipe, std::string& bytes) {
  std::array<char, 1 << 16> buffer{};
  ssize_t count = -1;
  while ((count = ::read(pipe.get(), buffer.data(), buffer.size())) < 0) {
    if (errno != EINTR) fail_on_file("read", "a pipe");
  }
  bytes.append(buffer.data(), count);
  return count > 0;
}

class ChildProcess {
 public:
  struct Result {
    bool has_succeeded;
    std::string errors;  ///< the first line of its standard error
  };

  /// The program is looked for on PATH. `input` becomes its standard input.
  ChildProcess(std::vector<std::string> command, int input) {
    Pipe output, errors;
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, output.writing.get(), STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, errors.writing.get(), STDERR_FILENO);
    std::vector<char*> words(command.size() + 1);
    for (std::size_t at = 0; at < command.size(); ++at) words[at] = command[at].data();
    const int code = ::posix_spawnp(&process_, words[0], &actions, nullptr, words.data(), environ);
    ::posix_spawn_file_actions_destroy(&actions);
    if (code != 0)
      fail<SystemError>("cannot run ", command[0],
                        ", which must be installed: ", std::generic_category().message(code));
    output_ = std::move(output.reading);
    errors_ = std::move(errors.reading);
  }
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  ~ChildProcess() {
    if (process_ == 0) return;
    ::kill(process_, SIGKILL);
    wait();
  }

  /// Appends what it prints next. Returns false at the end.
  bool read(std::string& bytes) { return append_from_pipe(output_, bytes); }

  /// Call it once the output has ended.
  Result finish() {
    std::string errors;
    while (append_from_pipe(errors_, errors)) {
    }
    return {wait() == 0, errors.substr(0, errors.find('\n'))};
  }

 private:
  int wait() {
    int status = 0;
    while (::waitpid(process_, &status, 0) < 0 && errno == EINTR) {
    }
    process_ = 0;
    return status;
  }

  pid_t process_ = 0;
  Descriptor output_, errors_;
};

}  // namespace quern::detail
