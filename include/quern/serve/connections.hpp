// A thread for each open connection, up to a limit, and a way to end them all.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "quern/io/file.hpp"
#include "quern/serve/options.hpp"

namespace quern::detail::serve {

class Connections {
 public:
  explicit Connections(const ServerLimits& limits) : limits_(limits) {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0)
      fail<SystemError>("serve: cannot make a pipe: ", std::generic_category().message(errno));
    closing_ = Descriptor(ends[0]);
    keeps_open_ = Descriptor(ends[1]);
  }

  /// Runs `serve`, which must not throw, and then closes the socket. False, with nothing done, if there is no room.
  bool open(int socket, std::function<void()> serve) {
    const std::lock_guard lock(mutex_);
    join_ended();
    if (is_closing_ || std::ssize(open_) >= limits_.connections) return false;
    const auto place = open_.insert(open_.end(), {socket, {}});
    try {
      place->thread = std::thread([this, place, work = std::move(serve)] {
        work();
        const std::lock_guard own_lock(mutex_);
        ::close(place->socket);
        ended_.splice(ended_.end(), open_, place);
        one_ended_.notify_all();
      });
    } catch (const std::system_error&) {
      open_.erase(place);
      return false;
    }
    return true;
  }

  /// Sleeps until the socket has something to read. False if it stays idle, or all are being closed.
  bool await_request(int socket) const { return await_input(socket, deadline()); }

  /// Ends the output, and discards input until the client closes too. Closing with input unread would reset the
  /// connection, and a client that is still sending would never see its answer.
  void linger(int socket) const {
    ::shutdown(socket, SHUT_WR);
    std::array<char, 16384> discarded{};
    const Clock::time_point end = deadline();
    while (Clock::now() < end && await_input(socket, end) &&
           ::recv(socket, discarded.data(), discarded.size(), 0) > 0) {
    }
  }

  /// Closes the idle ones at once, and gives the others a moment to send what they have.
  void close_all() {
    std::unique_lock lock(mutex_);
    is_closing_ = true;
    keeps_open_ = Descriptor();
    const auto are_closed = [&] { return open_.empty(); };
    one_ended_.wait_for(lock, duration_of(std::min(limits_.transfer_seconds, 5.0)), are_closed);
    for (const Connection& connection : open_) ::shutdown(connection.socket, SHUT_RDWR);
    one_ended_.wait(lock, are_closed);
    join_ended();
  }

 private:
  struct Connection {
    int socket;
    std::thread thread;
  };

  Clock::time_point deadline() const { return Clock::now() + duration_of(limits_.transfer_seconds); }

  bool await_input(int socket, Clock::time_point end) const {
    std::array<pollfd, 2> watched{{{socket, POLLIN, 0}, {closing_.get(), POLLIN, 0}}};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now()).count();
    while (::poll(watched.data(), watched.size(), std::max(static_cast<int>(left), 0)) < 0) {
      if (errno != EINTR) return false;
    }
    return watched[0].revents != 0;
  }

  void join_ended() {
    for (Connection& connection : ended_) connection.thread.join();
    ended_.clear();
  }

  ServerLimits limits_;
  Descriptor closing_, keeps_open_;  // The ends of a pipe: closing the second wakes whoever polls the first.
  std::mutex mutex_;
  std::condition_variable one_ended_;
  std::list<Connection> open_, ended_;
  bool is_closing_ = false;
};

}  // namespace quern::detail::serve
