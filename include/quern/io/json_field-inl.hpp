// The definitions for json_field.hpp.
#pragma once

#include <limits>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/io/json_field.hpp"

namespace quern::detail {

QUERN_INLINE JsonField::JsonField(const Json& value, std::string file, std::string path)
    : value_(&value), file_(std::move(file)), path_(std::move(path)) {}

QUERN_INLINE const Json& JsonField::json() const { return *value_; }

[[gnu::noinline]] QUERN_INLINE JsonField JsonField::operator[](const std::string& key) const {
  static const Json null;
  const auto found = object().find(key);
  const std::string shown = key.substr(0, 200);  // each element below copies the path
  return {found == value_->end() ? null : *found, file_, path_.empty() ? shown : path_ + "." + shown};
}

QUERN_INLINE JsonField JsonField::or_empty() const {
  static const Json empty = Json::object();
  return is_null() ? with_value(empty) : *this;
}

[[gnu::noinline]] QUERN_INLINE JsonField JsonField::element(std::size_t index) const {
  if (index >= list().size()) refuse("has too few elements");
  return {(*value_)[index], file_, message(path_, "[", index, "]")};
}

QUERN_INLINE const Json& JsonField::object() const { return expect(value_->is_object(), "an object"); }

QUERN_INLINE const Json& JsonField::list() const { return expect(value_->is_array(), "a list"); }

[[gnu::noinline]] QUERN_INLINE std::string JsonField::text() const {
  return expect(value_->is_string(), "a string").get_ref<const std::string&>();
}

QUERN_INLINE std::int32_t JsonField::number() const {
  const bool fits = value_->is_number_integer() &&  // A negative one reads as huge.
                    value_->get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<std::int32_t>::max()};
  return expect(fits, "a whole number from 0 to 2147483647").get<std::int32_t>();
}

QUERN_INLINE const Json& JsonField::expect(bool condition, const char* what) const {
  if (condition) return *value_;
  if (is_null()) refuse("is missing or null, but must be ", what);
  refuse("must be ", what, ", not ", value_->is_structured() ? value_->type_name() : value_->dump());
}

}  // namespace quern::detail
