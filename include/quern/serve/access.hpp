// Decides whom the server answers: it checks the API key, and turns away the pages of other sites.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "quern/serve/api_error.hpp"
#include "quern/serve/options.hpp"
#include "quern/text/unicode/strings.hpp"

namespace quern::detail::serve {

/// What comes before a request's body. A header that is absent is empty.
struct RequestHead {
  std::string method{}, path{}, host{}, origin{}, fetch_site{}, authorization{};
};

/// A site can point its own name at this machine (DNS rebinding), and its page then has the server's origin. An address
/// cannot be pointed elsewhere, so any is allowed.
inline bool is_allowed_host(std::string_view header, const ServerOptions& options) {
  if (header.starts_with('[')) return true;
  const std::string name = ascii_lower(header.substr(0, header.find(':')));
  const auto is_name = [&](const std::string& allowed) { return ascii_lower(allowed) == name; };
  return name.find_first_not_of("0123456789.") == std::string::npos || name == "localhost" || is_name(options.host) ||
         std::ranges::any_of(options.allowed_hosts, is_name);
}

inline void require_own_site(const RequestHead& head, const ServerOptions& options) {
  if (!is_allowed_host(head.host, options))
    throw ApiError(403, "the server has not been told to answer to this host name", "host_not_allowed");
  const std::string origin = ascii_lower(head.origin), host = ascii_lower(head.host);
  const bool is_foreign = !origin.empty() && origin != "http://" + host && origin != "https://" + host;
  // A browser sends no Origin for an image or a script. A link to the chat page may come from anywhere.
  const bool is_embedded = head.fetch_site.ends_with("-site") && head.path != "/";
  if (is_foreign || is_embedded)
    throw ApiError(403, "the server does not answer the pages of other sites", "origin_not_allowed");
}

inline void require_key(std::string_view authorization, const std::string& key) {
  if (key.empty()) return;
  constexpr std::string_view scheme = "bearer ";
  const bool is_bearer = ascii_lower(authorization.substr(0, scheme.size())) == scheme;
  const std::string_view given = is_bearer ? authorization.substr(scheme.size()) : "";
  // The time that this takes does not tell how much of a guess was right.
  std::size_t difference = given.size() ^ key.size();
  for (std::size_t at = 0; at < given.size(); ++at) difference |= (given[at] ^ key[at % key.size()]) & 0xFF;
  if (difference != 0) throw ApiError(401, "the API key is missing or wrong", "invalid_api_key");
}

}  // namespace quern::detail::serve
