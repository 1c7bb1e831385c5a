// Where a server listens, whom it answers, and its limits.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/core/index.hpp"

namespace quern {

/// What a server refuses, so that it stays responsive.
struct ServerLimits {
  Index body_bytes = Index{8} << 20;
  Index pending = 256;  ///< texts that are running or waiting; a request has `n` for each of its prompts
  Index connections = 512;
  double transfer_seconds = 30;      ///< to send a whole request; also how long a client may idle or stop reading
  double first_token_seconds = 300;  ///< in the queue and over the prompt
  double reply_seconds = 3600;
  double drain_seconds = 30;  ///< for the requests that are pending when the server is told to stop
};

/// A Server's settings. The defaults serve only this machine.
struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;        ///< 0 lets the system choose
  std::string api_key{};  ///< If it is not empty, requests to /v1 must have it as their bearer token.
  std::vector<std::string> allowed_hosts{};  ///< names that clients may reach it by, besides `host` and localhost
  ServerLimits limits{};
  /// Asked between steps, and ten times a second while idle, so it can pass on a flag that a signal handler sets.
  std::function<bool()> should_stop{};
  /// Is told of each failure of a model, on the thread that runs them.
  std::function<void(std::string_view message)> on_error{};
};

namespace detail::serve {

using Clock = std::chrono::steady_clock;

inline Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

inline ServerOptions checked(ServerOptions options) {
  const ServerLimits& limits = options.limits;
  require(!options.host.empty(), "serve: the host is empty");
  require(options.port >= 0 && options.port <= 65535, "serve: the port must be from 0 to 65535, not ", options.port);
  require(limits.body_bytes > 0 && limits.pending > 0 && limits.connections > 0,
          "serve: the limits on a body, pending texts and connections must be positive");
  // poll takes its milliseconds as an int.
  for (const double seconds : {limits.transfer_seconds, limits.first_token_seconds, limits.reply_seconds})
    require(seconds >= 1e-3 && seconds <= 1e6, "serve: a time limit must be from 0.001 to 1e6 seconds, not ", seconds);
  require(limits.drain_seconds >= 0 && limits.drain_seconds <= 1e6,
          "serve: the time to drain must be from 0 to 1e6 seconds, not ", limits.drain_seconds);
  return options;
}

}  // namespace detail::serve
}  // namespace quern
