// An HTTP server with OpenAI's API. It needs the CMake target quern::serve, and quern.hpp does not include it.
#pragma once

#include <future>
#include <string>
#include <utility>

#include "quern/serve/catalog.hpp"
#include "quern/serve/http_listener.hpp"
#include "quern/serve/options.hpp"

namespace quern {

/// Serves a catalog of models. Making one has the process ignore SIGPIPE.
class Server {
 public:
  /// Binds the port, or throws an InputError. Clients can connect from now on, and are answered once `run` is called.
  explicit Server(ModelCatalog models, ServerOptions options = {})
      : service_(std::move(models), std::move(options)), listener_(service_) {}

  int port() const { return listener_.port(); }

  /// Such as http://127.0.0.1:8080.
  std::string url() const {
    const std::string& host = service_.options().host;
    return detail::message("http://", host.find(':') == std::string::npos ? host : '[' + host + ']', ':', port());
  }

  /// Runs the models on this thread, and each connection on another. After `stop`, or once the options' `should_stop`
  /// is true, it refuses new requests, finishes those that are pending, and returns. Call it once.
  void run() {
    detail::require(!std::exchange(has_run_, true), "serve: a Server runs only once");
    std::future<bool> accepting = std::async(std::launch::async, [&] {
      const bool was_told_to_end = listener_.accept_all();
      stop();
      return was_told_to_end;
    });
    try {
      service_.engine().run();
    } catch (...) {
      stop();
      listener_.close();
      throw;
    }
    listener_.close();
    if (!accepting.get()) detail::fail<SystemError>("serve: the system has closed port ", port());
  }

  /// Any thread may call it, but not a signal handler. It does not wait.
  void stop() { service_.engine().drain(); }

 private:
  detail::serve::Service service_;
  detail::serve::HttpListener listener_;
  bool has_run_ = false;
};

}  // namespace quern
