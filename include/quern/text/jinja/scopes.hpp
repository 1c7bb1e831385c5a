// Gives each variable a slot, so that a template looks up no names as it runs.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "quern/text/jinja/node.hpp"

namespace quern::detail::jinja {

/// As in Jinja, what a loop, macro or block assigns is its own, and a macro sees the variables around its definition.
class Scopes {
 public:
  using Slots = std::map<std::string, int, std::less<>>;

  explicit Scopes(Node& root) {
    // The outermost slots come first, so that each macro's own are contiguous.
    declare_all(root);
    resolve(root);
  }

  int slot_count() const { return count_; }
  /// The variables that a caller can set.
  const Slots& globals() const { return scopes_.front(); }

 private:
  using enum Node::Kind;

  void declare_all(const Node& node) {
    if (node.kind == variable && scopes_[0].emplace(node.text, count_).second) ++count_;
    for (const Node& part : node.parts) declare_all(part);
  }

  int slot_of(const std::string& name) const {
    for (auto level = scopes_.rbegin(); level != scopes_.rend(); ++level) {
      if (const auto found = level->find(name); found != level->end()) return found->second;
    }
    return -1;
  }

  int declare(const std::string& name) {
    const auto [place, is_new] = scopes_.back().emplace(name, count_);
    count_ += is_new ? 1 : 0;
    return place->second;
  }

  void declare_targets(const Node& target, Node& owner) {
    if (target.kind == variable && !scopes_.back().contains(target.text)) {
      const int outer = slot_of(target.text);
      owner.locals.push_back({declare(target.text), outer});
    }
    if (target.kind != tuple) return;
    for (const Node& part : target.parts) declare_targets(part, owner);
  }

  void declare_assigned(const Node& node, Node& owner) {
    if (node.kind == assign) declare_targets(node.parts[0], owner);
    if (node.kind != block && node.kind != choice) return;
    for (const Node& part : node.parts) declare_assigned(part, owner);
  }

  static bool mentions_loop(const Node& node) {
    return (node.kind == variable && node.text == "loop") || std::ranges::any_of(node.parts, mentions_loop);
  }

  /// Resolves the parts in the newest scope, and ends it.
  void finish_scope(std::span<Node> parts, Node& owner) {
    for (const Node& part : parts) declare_assigned(part, owner);
    for (Node& part : parts) resolve(part);
    scopes_.pop_back();
  }

  void resolve_loop(Node& node) {
    resolve(node.parts[1]);
    resolve(node.parts[4]);
    scopes_.emplace_back();
    declare_targets(node.parts[0], node);
    resolve(node.parts[0]);
    resolve(node.parts[2]);
    if (mentions_loop(node.parts[3])) node.slot = declare("loop");
    finish_scope({&node.parts[3], 1}, node);
  }

  void resolve_macro(Node& node) {
    scopes_.emplace_back();
    node.slot = declare("caller");
    for (Node& parameter : node.parts[0].parts) {
      require(parameter.kind == variable || parameter.kind == keyword, "line ", node.line, ": a parameter is no name");
      parameter.slot = declare(parameter.text);
    }
    finish_scope(node.parts, node);
    node.end_slot = count_;
  }

  void resolve(Node& node) {
    if (node.kind == loop) return resolve_loop(node);
    if (node.kind == macro) return resolve_macro(node);
    if (node.kind == scope || node.kind == capture) {
      scopes_.emplace_back();
      return finish_scope(node.parts, node);
    }
    if (node.kind == variable) node.slot = slot_of(node.text);
    for (Node& part : node.parts) resolve(part);
  }

  std::vector<Slots> scopes_{1};
  int count_ = 0;
};

}  // namespace quern::detail::jinja
