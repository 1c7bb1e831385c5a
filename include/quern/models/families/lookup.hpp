// Finding a family in the list.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/models/families/list.hpp"

namespace quern::detail {

template <std::size_t From = 0>
constexpr std::size_t count_families() {
  if constexpr (requires { FamilyAt<From>::info; }) {
    return count_families<From + 1>();
  } else {
    return From;
  }
}

using FamilyNumbers = std::make_index_sequence<count_families()>;

inline constexpr auto family_infos = []<std::size_t... Numbers>(std::index_sequence<Numbers...>) {
  return std::array{&FamilyAt<Numbers>::info...};
}(FamilyNumbers());

inline const FamilyInfo& info_of(ModelFamily family) {
  const auto number = static_cast<std::size_t>(family);
  require(number < family_infos.size(), "there is no family with the number ", number);
  return *family_infos[number];
}

/// Calls `visit` with the family's definition. A program compiles only the hooks that its visitors call.
template <std::invocable<FamilyAt<0>> Visit>
void visit_family(ModelFamily family, const Visit& visit) {
  [&]<std::size_t... Numbers>(std::index_sequence<Numbers...>) {
    ((Numbers == static_cast<std::size_t>(family) ? visit(FamilyAt<Numbers>()) : void()), ...);
  }(FamilyNumbers());
}

template <std::predicate<ModelFamily> Predicate>
std::optional<ModelFamily> find_family_if(const Predicate& matches) {
  for (std::size_t number = 0; number < family_infos.size(); ++number) {
    if (matches(static_cast<ModelFamily>(number))) return static_cast<ModelFamily>(number);
  }
  return std::nullopt;
}

/// By its name, or a `model_type`.
inline std::optional<ModelFamily> find_family(std::string_view name) {
  return find_family_if([&](ModelFamily family) {
    return !name.empty() && (info_of(family).name == name || std::ranges::count(info_of(family).types, name) > 0);
  });
}

inline std::string listed_families() {
  std::string list;
  for (const FamilyInfo* family : family_infos) list.append(list.empty() ? "" : ", ").append(family->name);
  return list;
}

}  // namespace quern::detail
