// Requests to a hub, through the curl program. Redirects are followed here, so that only the hub ever gets the token.
#pragma once

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/core/index.hpp"
#include "quern/io/child_process.hpp"

namespace quern::detail {

/// The connection failed or the server is busy, so trying again may help.
class TransferError : public SystemError {
 public:
  using SystemError::SystemError;
};

/// The number that the text starts with, or -1.
inline Index leading_number(std::string_view text) {
  Index number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

struct HttpResponse {
  Index status = 0;
  std::map<std::string, std::string> headers{};  ///< by their names in lower case

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  bool is_redirect() const { return status / 100 == 3 && headers.contains("location"); }
};

class HubClient {
 public:
  /// Gets each piece of a successful response's body.
  using OnBody = std::function<void(const HttpResponse& response, std::string_view bytes)>;

  HubClient(std::string endpoint, std::string token) : endpoint_(std::move(endpoint)), token_(std::move(token)) {
    endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
    require(endpoint_.starts_with("https://") || endpoint_.starts_with("http://"),
            "HF_ENDPOINT must start with https:// or http://");
    require(is_printable(token_), "the token in HF_TOKEN has a space or a character that no token has");
  }

  bool has_token() const { return !token_.empty(); }

  /// It stops at the first response that describes a large file, which redirects to another host.
  HttpResponse head(const std::string& path) const { return follow(endpoint_ + path, true, 0, nullptr); }

  /// `from` is the first byte that is wanted. The server may send the whole instead.
  HttpResponse get(const std::string& path, Index from, const OnBody& on_body) const {
    return follow(endpoint_ + path, false, from, on_body);
  }

  /// Slashes stay as they are if `keeps_slashes`.
  static std::string escaped(std::string_view text, bool keeps_slashes) {
    std::string result;
    for (const unsigned char byte : text) {
      const bool is_plain = (byte >= '-' && byte <= '9' && (byte != '/' || keeps_slashes)) || byte == '_' ||
                            ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
      result += is_plain ? std::string(1, static_cast<char>(byte))
                         : std::string{'%', "0123456789ABCDEF"[byte >> 4], "0123456789ABCDEF"[byte & 15]};
    }
    return result;
  }

 private:
  /// Nothing else can stand between the quotes of curl's settings.
  static bool is_printable(std::string_view text) {
    return std::ranges::all_of(
        text, [](char letter) { return letter > ' ' && letter < 0x7F && letter != '"' && letter != '\\'; });
  }

  /// The scheme, host and port.
  static std::string origin_of(const std::string& url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

  static std::string resolved(const std::string& url, const std::string& target) {
    if (target.starts_with("http://") || target.starts_with("https://")) return target;
    if (target.starts_with("//")) return url.substr(0, url.find("//")) + target;
    return (target.starts_with('/') ? origin_of(url) : url.substr(0, url.rfind('/') + 1)) + target;
  }

  HttpResponse follow(std::string url, bool head_only, Index from, const OnBody& on_body) const {
    for (int redirects = 0; redirects < 10; ++redirects) {
      HttpResponse response = request(url, head_only, from, on_body);
      if (response.status == 429 || response.status >= 500)
        fail<TransferError>("the server answered with status ", response.status);
      if (!response.is_redirect() || (head_only && response.headers.contains("x-linked-size"))) return response;
      url = resolved(url, response.header("location"));
    }
    fail<SystemError>("the server redirects in a circle");
  }

  HttpResponse request(const std::string& url, bool head_only, Index from, const OnBody& on_body) const {
    if (!is_printable(url)) fail<SystemError>("an address has a character that none may have");
    // The settings go through a pipe, since any user can see a command line.
    std::string settings = message("url = \"", url, "\"\n", head_only ? "head\n" : "include\n");
    if (from > 0) settings += message("range = \"", from, "-\"\n");
    if (has_token() && origin_of(url) == origin_of(endpoint_))
      settings += message("header = \"Authorization: Bearer ", token_, "\"\n");
    ChildProcess curl({"curl", "--disable", "--silent", "--show-error", "--globoff", "--proto", "=https,http",
                       "--suppress-connect-headers", "--connect-timeout", "30", "--speed-limit", "1", "--speed-time",
                       "60", "--user-agent", "quern", "--config", "-"},
                      Pipe::holding(settings).get());
    HttpResponse response;
    for (std::string held; curl.read(held);) {
      while (response.status < 200 && take_header(held, response)) {
      }
      if (response.status < 200) continue;
      if (response.status / 100 == 2 && on_body && !held.empty()) on_body(response, held);
      held.clear();
    }
    const ChildProcess::Result result = curl.finish();
    if (!result.has_succeeded || response.status < 200)
      fail<TransferError>(result.errors.empty() ? "curl got no answer" : result.errors);
    return response;
  }

  /// Returns false if the header is not whole yet.
  static bool take_header(std::string& held, HttpResponse& response) {
    const std::size_t size = held.find("\r\n\r\n");
    if (size == std::string::npos) return false;
    std::string_view rest = std::string_view(held).substr(0, size + 2);
    response = {leading_number(rest.substr(rest.find(' ') + 1))};
    for (std::size_t end = 0; (end = rest.find("\r\n")) != std::string_view::npos; rest.remove_prefix(end + 2)) {
      const std::string_view line = rest.substr(0, end);
      std::string name(line.substr(0, line.find(':')));
      for (char& letter : name) letter = static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter | 0x20 : letter);
      response.headers[name] = line.substr(std::min(line.find_first_not_of(": ", name.size()), line.size()));
    }
    held.erase(0, size + 4);
    return true;
  }

  std::string endpoint_, token_;
};

}  // namespace quern::detail
