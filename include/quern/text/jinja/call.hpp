// How filters, tests and methods are called.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "quern/text/jinja/value.hpp"

namespace quern::detail::jinja {

struct Call;

struct Builtin {
  static constexpr std::string_view any_arguments = "*";

  std::string_view name;
  std::array<std::string_view, 4> parameters;
  Value (*run)(const Call& call);
};

struct Call {
  Arena& arena;
  Value self{};
  Values positional{};
  std::span<const Entry> named{};
  const Builtin* builtin = nullptr;

  /// The argument for a parameter, by place or by name; undefined if there is none.
  Value operator[](std::size_t parameter) const {
    return parameter < positional.size() ? positional[parameter] : keyword(builtin->parameters[parameter]);
  }

  Value keyword(std::string_view name) const {
    const Value* found = Value::of_entries(named).find(name);
    return found != nullptr ? *found : Value();
  }

  /// An argument that is not implemented is refused, since it would change the result.
  Value run(const Builtin& callee) {
    const auto& parameters = callee.parameters;
    const auto is_known = [&](const Entry& entry) { return std::ranges::count(parameters, entry.key.view()) > 0; };
    const bool fits =
        positional.empty() || (positional.size() <= parameters.size() && !parameters[positional.size() - 1].empty());
    require(parameters[0] == Builtin::any_arguments || (fits && std::ranges::all_of(named, is_known)), "it gives \"",
            callee.name, "\" an argument that quern does not know");
    arena.spend(self.is_string() ? self.text().size / 8 : self.has_items() ? self.items().size() : 0);
    builtin = &callee;
    return callee.run(*this);
  }
};

inline const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace quern::detail::jinja
