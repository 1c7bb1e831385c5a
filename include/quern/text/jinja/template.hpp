// A Jinja template, run as transformers runs a chat template. It can reach nothing but the values that it is given.
#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/jinja/interpreter.hpp"
#include "quern/text/jinja/parser.hpp"
#include "quern/text/jinja/scopes.hpp"

namespace quern::detail::jinja {

/// Any number of threads may render one at once.
class Template {
 public:
  using Variables = std::vector<Value>;

  explicit Template(std::string_view source) : root_(Parser::parse(source, constants_)), scopes_(root_) {}

  bool mentions(std::string_view variable) const { return scopes_.globals().contains(variable); }
  bool has_generation_blocks() const { return has_generation_block(root_); }

  /// Only the functions are set.
  Variables variables() const {
    Variables all(scopes_.slot_count());
    for (const Builtin& function : functions::all()) set(all, function.name, {Type::function, &function});
    return all;
  }

  void set(Variables& variables, std::string_view name, const Value& value) const {
    if (const auto found = scopes_.globals().find(name); found != scopes_.globals().end())
      variables[found->second] = value;
  }

  /// `now` is the local time, in seconds as if that were UTC. The text lies in the arena.
  Text render(Arena& arena, const Variables& variables, Index now = 0) const {
    Value* slots = arena.allocate<Value>(variables.size());
    std::uninitialized_copy(variables.begin(), variables.end(), slots);
    return Interpreter(arena, {slots, variables.size()}, now).run(root_);
  }

 private:
  static bool has_generation_block(const Node& node) {
    return node.kind == Node::Kind::generation || std::ranges::any_of(node.parts, has_generation_block);
  }

  Arena constants_;
  Node root_;
  Scopes scopes_;
};

}  // namespace quern::detail::jinja
