// Puts a Service on a port. No other header includes cpp-httplib.
#pragma once

#include <httplib.h>

#include <chrono>
#include <ctime>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/serve/connections.hpp"
#include "quern/serve/service.hpp"

namespace quern::detail::serve {

/// cpp-httplib reads and writes HTTP, but the loop over a connection's requests is this class's. The library's own
/// polls idle connections a hundred times a second, and lets a client that sends a byte at a time keep a thread for
/// ever.
class HttpListener final : private httplib::Server {
 public:
  /// Binds the port. `service` must outlive it.
  explicit HttpListener(Service& service)
      : service_(service), limits_(service.options().limits), connections_(limits_) {
    new_task_queue = [] { return new AtOnce; };
    set_tcp_nodelay(true);
    // The library's default, SO_REUSEPORT, would let two servers share a port without a word.
    set_socket_options([](socket_t socket) {
      const int on = 1;
      ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    const auto patience = std::chrono::duration_cast<std::chrono::milliseconds>(duration_of(limits_.transfer_seconds));
    set_read_timeout(patience).set_write_timeout(patience).set_keep_alive_timeout(patience);
    set_keep_alive_max_count(requests_per_connection).set_payload_max_length(limits_.body_bytes);
    set_default_headers({{"Cache-Control", "no-store"},
                         {"X-Content-Type-Options", "nosniff"},
                         {"Content-Security-Policy", std::string(chat_page_policy)}});
    add_handlers();
    bind_port(service.options().host, service.options().port);
  }
  ~HttpListener() override {
    if (!has_listened_) ::close(svr_sock_);
  }

  int port() const { return port_; }

  /// Accepts connections until `close`. False if the system ended that.
  bool accept_all() {
    has_listened_ = true;
    return listen_after_bind();
  }

  /// For another thread than that of `accept_all`, which must have been started.
  void close() {
    wait_until_ready();
    connections_.close_all();
    stop();
  }

 private:
  static constexpr std::size_t requests_per_connection = 1000;

  /// process_and_close_socket starts the threads itself.
  struct AtOnce final : httplib::TaskQueue {
    bool enqueue(std::function<void()> task) override {
      task();
      return true;
    }
    void shutdown() override {}
  };

  /// The library announces that it will close a connection after an error, and leaves it open.
  static bool& has_sent_error() {
    thread_local bool flag = false;
    return flag;
  }

  void bind_port(const std::string& host, int port) {
    errno = 0;
    port_ = port == 0 ? bind_to_any_port(host) : bind_to_port(host, port) ? port : -1;
    const int cause = errno;
    require(port_ >= 0, "serve: cannot listen on port ", port, " of ", host, ": ",
            cause != 0 ? std::strerror(cause) : "there is no such address");
    ::listen(svr_sock_, SOMAXCONN);  // With the library's backlog of 5, a burst of clients waits a second to connect.
  }

  static void fill(httplib::Response& out, Response response, bool takes_chunks = true) {
    out.status = response.status;
    if (response.status == 401) out.set_header("WWW-Authenticate", "Bearer");
    if (response.status == 503) out.set_header("Retry-After", "1");
    if (!response.stream) return out.set_content(std::move(response.body), response.type);
    const auto provide = [stream = std::move(response.stream)](std::size_t, httplib::DataSink& sink) {
      stream([&](std::string_view bytes) { return sink.write(bytes.data(), bytes.size()); });
      sink.done();
      return true;
    };
    if (takes_chunks) return out.set_chunked_content_provider(response.type, provide);
    out.set_content_provider(response.type, provide);
  }

  ApiError too_large() const {
    return {413, message("the body is larger than ", limits_.body_bytes, " bytes"), "request_too_large"};
  }

  std::optional<Response> answer_head(const httplib::Request& in) const {
    std::optional<Response> response =
        service_.answer_head({in.method, in.path, in.get_header_value("Host"), in.get_header_value("Origin"),
                              in.get_header_value("Sec-Fetch-Site"), in.get_header_value("Authorization")});
    const std::size_t length = in.get_header_value_u64("Content-Length");
    const bool is_chunked = in.has_header("Transfer-Encoding");
    if (response && response->status == 200 && (length > 0 || is_chunked))
      return response_of({400, "this path takes no body"});
    if (response) return response;
    if (length > static_cast<std::size_t>(limits_.body_bytes)) return response_of(too_large());
    if (!in.has_header("Content-Length") && !is_chunked) return response_of({411, "the request has no Content-Length"});
    if (in.is_multipart_form_data()) return response_of({415, "the body must be JSON"});
    return std::nullopt;
  }

  void complete(const httplib::Request& in, httplib::Response& out, const httplib::ContentReader& read) const {
    std::string body;
    const auto fits = [&] { return std::ssize(body) <= limits_.body_bytes; };
    const bool is_whole = read([&](const char* bytes, std::size_t size) {
      body.append(bytes, size);
      return fits();
    });
    if (is_whole) {
      return fill(out, service_.complete(body, in.path == Service::chat_path, in.is_connection_closed),
                  in.version != "HTTP/1.0");
    }
    if (!fits() || out.status == 413) return fill(out, response_of(too_large()));
    fill(out, response_of({400, "the body is compressed or malformed, or did not arrive in time"}));
  }

  void add_handlers() {
    set_pre_routing_handler([this](const httplib::Request& in, httplib::Response& out) {
      std::optional<Response> response = answer_head(in);
      if (!response) return HandlerResponse::Unhandled;
      fill(out, std::move(*response));
      return HandlerResponse::Handled;
    });
    for (const char* path : {Service::chat_path, Service::completion_path}) {
      Post(path, [this](const httplib::Request& in, httplib::Response& out, const httplib::ContentReader& read) {
        complete(in, out, read);
      });
    }
    set_error_handler([this](const httplib::Request&, httplib::Response& out) {
      has_sent_error() = true;
      if (!out.body.empty()) return;
      out.headers.erase("Content-Type");
      fill(out,
           response_of(out.status == 413 ? too_large() : ApiError(out.status, httplib::status_message(out.status))));
    });
  }

  /// Returns whether the connection can take another request.
  bool serve_request(socket_t socket, bool is_last) {
    const auto prepare = [](httplib::Request& in) {
      in.ranges.clear();
      in.body_consumed_ = true;  // Only an error leaves a body unread, and then the connection ends.
    };
    bool is_closed = false;
    const auto whole_request_ms = static_cast<std::time_t>(limits_.transfer_seconds * 1000);
    const bool is_sent = httplib::detail::process_client_socket(
        socket, read_timeout_sec_, read_timeout_usec_, write_timeout_sec_, write_timeout_usec_, whole_request_ms,
        Clock::now(),
        [&](httplib::Stream& stream) { return process_request(stream, {}, 0, {}, 0, is_last, is_closed, prepare); });
    if (is_sent && has_sent_error()) connections_.linger(socket);
    return is_sent && !is_closed && !has_sent_error();
  }

  bool process_and_close_socket(socket_t socket) override {
    const auto serve = [this, socket] {
      try {
        for (std::size_t left = requests_per_connection; left > 0; --left) {
          if (!connections_.await_request(socket) || !serve_request(socket, left == 1)) return;
        }
      } catch (const std::exception&) {  // Nothing more can be said to this client, and the others must go on.
        return;
      }
    };
    if (connections_.open(socket, serve)) return true;
    const std::string body = ApiError(503, "the server cannot take another connection", "too_many_connections").body();
    const std::string refusal =
        message("HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n",
                "Retry-After: 1\r\nConnection: close\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
    ::send(socket, refusal.data(), refusal.size(), MSG_DONTWAIT);
    ::shutdown(socket, SHUT_WR);
    ::close(socket);
    return false;
  }

  Service& service_;
  const ServerLimits& limits_;
  Connections connections_;
  int port_ = 0;
  bool has_listened_ = false;
};

}  // namespace quern::detail::serve
