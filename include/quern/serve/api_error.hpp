// A refusal or failure, with its HTTP status and its body in OpenAI's shape.
#pragma once

#include <concepts>
#include <string>
#include <utility>

#include "quern/io/json.hpp"

namespace quern::detail::serve {

class ApiError : public Error {
 public:
  ApiError(int status, const std::string& text, std::string code = {}, std::string param = {})
      : Error(text), status_(status), code_(std::move(code)), param_(std::move(param)) {}

  int status() const { return status_; }

  /// A copy for another thread. Plain copies share their message by a count that ThreadSanitizer cannot see.
  ApiError unshared() const { return {status_, what(), code_, param_}; }

  std::string body() const {
    const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    return print_json({{"error",
                        {{"message", what()},
                         {"type", status_ >= 500 ? "server_error" : "invalid_request_error"},
                         {"code", or_null(code_)},
                         {"param", or_null(param_)}}}});
  }

 private:
  int status_;
  std::string code_, param_;
};

/// Runs `work`, and blames any InputError on this field of the request.
template <std::invocable Work>
auto blaming(const std::string& param, const Work& work) try {
  return work();
} catch (const InputError& error) {
  throw ApiError(400, error.what(), {}, param);
}

}  // namespace quern::detail::serve
