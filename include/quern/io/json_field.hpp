// A value in a tokenizer's JSON file that knows its place, so that every error can name it.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

#include "quern/core/error.hpp"
#include "quern/io/json.hpp"

namespace quern::detail {

/// A missing key reads as null. The document must outlive the field.
class JsonField {
 public:
  JsonField(const Json& value, std::string file, std::string path = {});

  const Json& json() const;
  const std::string& file() const { return file_; }
  bool is_null() const { return value_->is_null(); }

  JsonField operator[](const std::string& key) const;
  /// Another value in this field's place, such as an edited copy. It too must outlive the field.
  JsonField with_value(const Json& value) const { return {value, file_, path_}; }
  /// An empty object if it is null, so that its keys read as null too.
  JsonField or_empty() const;
  JsonField element(std::size_t index) const;

  /// Null is an empty list.
  template <std::invocable<const JsonField&> Visit>
  void for_each(const Visit& visit) const {
    for (std::size_t index = 0; !is_null() && index < list().size(); ++index) visit(element(index));
  }

  const Json& object() const;
  const Json& list() const;
  std::string text() const;
  std::string text_or(const std::string& absent) const { return is_null() ? absent : text(); }
  bool flag_or(bool absent) const { return is_null() ? absent : expect(value_->is_boolean(), "true or false") == true; }

  std::int32_t number() const;

  template <Printable... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) const {
    fail(file_, ": ", path_.empty() ? "the top level" : path_, " ", parts...);
  }

 private:
  const Json& expect(bool condition, const char* what) const;

  const Json* value_;
  std::string file_, path_;
};

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/io/json_field-inl.hpp"
#endif
