// JSON as a template's values. Unlike Json, they keep the order of keys, which a tool's schema must be written in.
#pragma once

#include <limits>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "quern/io/json.hpp"
#include "quern/text/jinja/value.hpp"

namespace quern::detail::jinja {

class ValueReader final : public JsonEvents {
 public:
  /// Its strings get the source. `name` and `first_line` are the text's place, for errors.
  static Value read(Arena& arena, std::string_view text, Source source, std::string_view name, Index first_line = 1) {
    ValueReader reader(arena, source);
    parse_json_events(text, reader, name, first_line);
    require(!reader.is_too_deep_, name, ", line ", first_line, ": invalid JSON: nested more than ", max_json_depth,
            " deep");
    return reader.stack_.back();
  }

  void restart() override { starts_.clear(); }

  bool null() override { return push(Value::none()); }
  bool boolean(bool value) override { return push(Value::of_bool(value)); }
  bool number_integer(number_integer_t value) override { return push(Value::of_integer(value)); }
  bool number_unsigned(number_unsigned_t value) override {
    if (value > std::numeric_limits<Index>::max()) return number_float(static_cast<double>(value), message(value));
    return number_integer(static_cast<Index>(value));
  }
  bool number_float(number_float_t value, const std::string& spelling) override {
    const bool is_whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return push(Value::of_real(value, is_whole ? copied_text(arena_, spelling).view() : ""));
  }
  bool string(std::string& text) override { return push(copied_text(arena_, text, source_)); }
  bool key(std::string& text) override { return string(text); }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override { return open(); }

  bool end_array() override {
    const Values items = Values(stack_).subspan(starts_.back());
    Value* copy = arena_.allocate<Value>(items.size());
    std::uninitialized_copy(items.begin(), items.end(), copy);
    return close(Values(copy, items.size()));
  }

  /// As in Python, a repeated key has the first one's place and the last one's value.
  bool end_object() override {
    constexpr std::uint32_t few = 16;
    const auto count = static_cast<std::uint32_t>((stack_.size() - starts_.back()) / 2);
    Growing<Entry> entries{arena_.allocate<Entry>(count), 0, count};
    std::unordered_map<std::string_view, std::uint32_t> places;
    for (std::size_t at = starts_.back(); at < stack_.size(); at += 2) {
      if (count <= few) {
        put(arena_, entries, stack_[at], stack_[at + 1]);
      } else if (const auto [place, is_new] = places.emplace(stack_[at].view(), entries.size); is_new) {
        entries.push(arena_, {stack_[at], stack_[at + 1]});
      } else {
        entries.data[place->second].value = stack_[at + 1];
      }
    }
    return close(Value::of_entries(entries.all()));
  }

 private:
  ValueReader(Arena& arena, Source source) : arena_(arena), source_(source) { stack_.reserve(32); }

  bool push(const Value& value) {
    stack_.push_back(value);
    return true;
  }

  bool open() {
    starts_.push_back(stack_.size());
    is_too_deep_ = is_too_deep_ || starts_.size() > max_json_depth;
    return true;
  }

  bool close(const Value& whole) {
    stack_.resize(starts_.back());
    starts_.pop_back();
    return push(whole);
  }

  Arena& arena_;
  Source source_;
  std::vector<Value> stack_;         // the parts of the lists and objects that are open
  std::vector<std::size_t> starts_;  // of each of those
  bool is_too_deep_ = false;
};

}  // namespace quern::detail::jinja
