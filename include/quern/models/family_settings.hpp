// The numbers that only one family has.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quern {

/// Numbers by their keys in config.json. Unlike a std::map, an empty one can be part of a constexpr DecoderConfig.
class FamilySettings {
 public:
  using Entry = std::pair<std::string, double>;

  constexpr FamilySettings() = default;
  FamilySettings(std::initializer_list<Entry> entries) {
    for (const auto& [key, value] : entries) (*this)[key] = value;
  }

  /// Adds the key with this value, unless it has one, and gives its value.
  double& fill(std::string_view key, double value) {
    const auto place = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.first >= key; });
    return (place != entries_.end() && place->first == key ? place : entries_.emplace(place, key, value))->second;
  }
  double& operator[](std::string_view key) { return fill(key, 0); }

  std::optional<double> find(std::string_view key) const {
    const auto place = std::ranges::find(entries_, key, &Entry::first);
    return place == entries_.end() ? std::nullopt : std::optional(place->second);
  }

  /// In the order of the keys.
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  friend bool operator==(const FamilySettings&, const FamilySettings&) = default;

 private:
  std::vector<Entry> entries_;
};

}  // namespace quern
