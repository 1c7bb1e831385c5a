// A parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quern/text/jinja/call.hpp"
#include "quern/text/jinja/operators.hpp"

namespace quern::detail::jinja {

/// A statement or an expression. The comments give its parts.
struct Node {
  enum class Kind : std::uint8_t {
    absent,
    constant,
    variable,
    list,
    tuple,
    dictionary,  // keys and values in turn
    keyword,     // the value of a named argument
    negation,    // operand
    both,        // left, right
    either,      // left, right
    binary,      // left, right
    choice,      // condition, then, otherwise; also a statement
    attribute,   // owner
    item,        // container, key
    slice,       // container, start, stop, step
    call,        // callee, arguments
    method,      // owner, arguments
    filter,      // subject, arguments
    test,        // subject, arguments
    capture,     // a body, whose text is the value
    macro,       // a list of parameters, body
    // The statements, beside which any expression is printed.
    block,       // statements
    scope,       // statements, whose variables are their own
    generation,  // capture
    loop,        // target, items, condition, body, what runs if there are no items
    assign,      // target, value
    jump         // break or continue
  };

  /// A variable that a scope assigns. It starts with the value of the one that it hides.
  struct Local {
    int slot, outer_slot;
  };

  Kind kind = Kind::absent;
  std::string text = {};
  std::vector<Node> parts = {};
  int line = 0, depth = 1;
  Value constant = {};
  Operator operation = {};
  const Builtin* builtin = nullptr;
  /// Where a variable is kept. A loop keeps `loop` there, and a macro has all the slots from there to `end_slot`.
  int slot = -1, end_slot = -1;
  std::vector<Local> locals = {};
};

}  // namespace quern::detail::jinja
