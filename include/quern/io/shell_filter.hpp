// Runs a user's shell command on some input, within limits of time and output.
#pragma once

#include <poll.h>

#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/io/child_process.hpp"
#include "quern/io/scratch_file.hpp"

namespace quern::detail {

/// The command shares our standard error. It has a process group of its own, so that a Ctrl-C which is meant to stop us
/// after this step does not reach it, and so that nothing that it starts outlives this object.
class ShellFilter {
 public:
  ShellFilter(std::string command, std::string_view input) {
    ScratchFile scratch;  // With a pipe, either side could wait for the other, or get SIGPIPE.
    scratch.write(input);
    const InputFile file = std::move(scratch).finish();
    ::lseek(file.descriptor(), 0, SEEK_SET);
    Pipe output;
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, file.descriptor(), STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, output.writing.get(), STDOUT_FILENO);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    std::string shell = "sh", flag = "-c";
    const std::array<char*, 4> words{shell.data(), flag.data(), command.data(), nullptr};
    const int code = ::posix_spawn(&process_, "/bin/sh", &actions, &attributes, words.data(), environ);
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (code != 0) fail_on_file("run", "/bin/sh", code);
    output_ = std::move(output.reading);
  }
  ShellFilter(const ShellFilter&) = delete;
  ShellFilter& operator=(const ShellFilter&) = delete;

  ~ShellFilter() {
    ::kill(-process_, SIGKILL);
    while (::waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// All that it prints, or nothing if it takes more than `seconds` (0 for no limit). It is an error if it fails.
  std::optional<std::string> finish(double seconds, std::size_t most_bytes) {
    using Clock = std::chrono::steady_clock;
    std::string output;
    for (const auto start = Clock::now();;) {
      const bool has_ended = ended();  // first, so that what it printed last is still read
      if (read_some(output, has_ended ? 0 : 5)) {
        if (output.size() > most_bytes) fail<Error>("it printed more than ", most_bytes, " bytes");
      } else if (has_ended) {
        return output;
      }
      if (seconds > 0 && std::chrono::duration<double>(Clock::now() - start).count() > seconds) return std::nullopt;
    }
  }

 private:
  /// It is left for the destructor to reap, so that its group's number is not given to another process before then.
  bool ended() const {
    siginfo_t state{};
    if (::waitid(P_PID, process_, &state, WEXITED | WNOHANG | WNOWAIT) != 0 && errno != EINTR)
      fail_on_file("wait for", "a command");
    if (state.si_pid == 0) return false;
    if (state.si_code != CLD_EXITED) fail<Error>("it was ended by signal ", state.si_status);
    if (state.si_status != 0)
      fail<Error>("it exited with status ", state.si_status,
                  state.si_status == 127 ? ", as when a program is not found" : "");
    return true;
  }

  bool read_some(std::string& output, int milliseconds) {
    pollfd watched{output_.get(), POLLIN, 0};  // Once the pipe is closed, poll only waits.
    int ready = 0;
    while ((ready = ::poll(&watched, 1, milliseconds)) < 0 && errno == EINTR) {
    }
    if (ready <= 0) return false;
    if (append_from_pipe(output_, output)) return true;
    output_ = Descriptor();
    return false;
  }

  pid_t process_ = 0;
  Descriptor output_;
};

}  // namespace quern::detail
