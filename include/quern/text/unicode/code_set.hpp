// A set of code points, as sorted ranges.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/unicode/unicode.hpp"

namespace quern::detail {

class CodeSet {
 public:
  using Range = std::pair<char32_t, char32_t>;  ///< the first and the last
  static constexpr char32_t last_code = 0x10FFFF;

  static CodeSet between(char32_t first, char32_t last) {
    CodeSet set;
    set.append({first, last});
    return set;
  }
  static CodeSet of(char32_t code) { return between(code, code); }
  static CodeSet of(CodeRanges ranges) {
    CodeSet set;
    for (const auto& [first, last] : ranges) set.append({first, last});
    return set;
  }

  /// A general category such as "Lu", or all that start with a letter. It is empty for any other name.
  static CodeSet of_category(std::string_view name) {
    CodeSet set;
    for_each_category_run([&](char32_t first, char32_t last, std::string_view category) {
      if (!name.empty() && category.starts_with(name)) set.append({first, last});
    });
    return set;
  }

  const std::vector<Range>& ranges() const { return ranges_; }
  bool is_single() const { return ranges_.size() == 1 && ranges_[0].first == ranges_[0].second; }
  char32_t lowest() const { return ranges_.front().first; }

  bool contains(char32_t code) const {
    const auto range = std::ranges::lower_bound(ranges_, code, {}, &Range::second);
    return range != ranges_.end() && range->first <= code;
  }

  void add(const CodeSet& other) {
    std::vector<Range> all(ranges_.size() + other.ranges_.size());
    std::ranges::merge(std::exchange(ranges_, {}), other.ranges_, all.begin());
    for (const Range& range : all) append(range);
  }

  CodeSet complement() const {
    CodeSet set;
    char32_t start = 0;
    for (const auto& [first, last] : ranges_) {
      if (first > start) set.append({start, first - 1});
      start = last + 1;
    }
    if (start <= last_code) set.append({start, last_code});
    return set;
  }

  friend bool operator==(const CodeSet&, const CodeSet&) = default;

 private:
  /// It must not start before the last range does.
  void append(Range range) {
    if (ranges_.empty() || range.first > ranges_.back().second + 1) ranges_.push_back(range);
    ranges_.back().second = std::max(ranges_.back().second, range.second);
  }

  std::vector<Range> ranges_;
};

}  // namespace quern::detail
