// Runs a parsed template once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <iomanip>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "quern/text/jinja/filters.hpp"
#include "quern/text/jinja/node.hpp"

namespace quern::detail::jinja {

/// The template called raise_exception, as it does for a conversation that it does not take.
class Raised : public InputError {
 public:
  using InputError::InputError;
};

/// The template did what Python would not, or passed a limit.
class Fault : public InputError {
 public:
  using InputError::InputError;
};

namespace functions {

inline Growing<Entry> entries_of(const Call& call) {
  Growing<Entry> entries;
  if (!call.positional.empty()) entries.append(call.arena, call[0].entries());
  for (const auto& [key, value] : call.named) put(call.arena, entries, key, value);
  return entries;
}

inline Value range(const Call& call) {
  const bool has_start = call.positional.size() > 1;
  const Index start = has_start ? call[0].integer() : 0, stop = call[has_start ? 1 : 0].integer();
  const Value step = call[2].is_defined() ? call[2] : Value::of_integer(1);
  require(step.integer() != 0, "it has a range with a step of 0");
  Growing<Value> numbers;
  for (Value at = Value::of_integer(start); step.integer() > 0 ? at.integer() < stop : at.integer() > stop;) {
    require(numbers.size < 100'000, "it has a range of more than 100000 numbers");  // as in transformers
    numbers.push(call.arena, at);
    at = arithmetic(Operator::add, at, step);
  }
  return Values(numbers.all());
}

/// In English, whatever the program's locale. `self` is the local time, in seconds as if that were UTC.
inline Value format_now(const Call& call) {
  const std::string format(call[0].view());
  require(format.size() <= 256, "it has too long a format for the date");
  call.arena.spend(256);
  const auto now = static_cast<std::time_t>(call.self.integer());
  std::tm fields{};
  ::gmtime_r(&now, &fields);
  return copied_text(call.arena, message(std::put_time(&fields, format.c_str())));
}

inline std::span<const Builtin> all() {
  constexpr std::string_view any = Builtin::any_arguments;
  static constexpr Builtin table[]{
      {"namespace", {any}, [](const Call& c) { return Value(Type::space, c.arena.make(entries_of(c))); }},
      {"dict", {any}, [](const Call& c) { return Value::of_entries(entries_of(c).all()); }},
      {"range", {"start", "stop", "step"}, range},
      {"strftime_now", {"format"}, format_now},
      {"raise_exception", {"message"}, [](const Call& c) -> Value {
         throw Raised(std::string(str_of(c.arena, c[0]).view().substr(0, 400)));
       }}};
  return table;
}

}  // namespace functions

class Interpreter {
 public:
  /// `slots` has the template's variables, and `now` is for strftime_now.
  Interpreter(Arena& arena, std::span<Value> slots, Index now) : arena_(arena), slots_(slots), now_(now) {}

  Text run(const Node& root) try {
    TextBuilder out(arena_);
    out.reserve(2048);
    execute(root, out);
    return out.text();
  } catch (const Raised&) {
    throw;
  } catch (const InputError& error) {
    fail<Fault>("line ", line_, ": ", error.what());
  }

 private:
  using enum Node::Kind;
  enum class Flow : std::uint8_t { onward, next_item, leave_loop };

  static constexpr int deepest = 600;

  /// The caller lowers the depth again, except after an exception, which ends the whole run.
  void enter(const Node& node) {
    require(++depth_ < deepest, "it runs too deep");
    arena_.spend(1);
    line_ = node.line > 0 ? node.line : line_;
  }

  void begin_scope(const Node& owner) {
    arena_.spend(owner.locals.size());
    for (const auto [slot, outer_slot] : owner.locals) slots_[slot] = slots_[outer_slot];
  }

  Flow execute(const Node& node, TextBuilder& out) {
    enter(node);
    Flow flow = Flow::onward;
    switch (node.kind) {
      case absent: break;
      case scope: begin_scope(node); [[fallthrough]];
      case block:
        for (auto part = node.parts.begin(); part != node.parts.end() && flow == Flow::onward; ++part)
          flow = execute(*part, out);
        break;
      case choice: flow = execute(node.parts[evaluate(node.parts[0]).is_true() ? 1 : 2], out); break;
      case loop: flow = run_loop(node, out); break;
      case assign: store(node.parts[0], evaluate(node.parts[1])); break;
      case jump: flow = node.text == "break" ? Flow::leave_loop : Flow::next_item; break;
      case generation:
        evaluate(node.parts[0]).text().for_each_run([&](std::string_view bytes, Source source) {
          out.add(bytes, source | generation_bit);
        });
        break;
      default: add_str(out, evaluate(node));
    }
    --depth_;
    return flow;
  }

  void store(const Node& target, const Value& value) {
    if (target.kind == variable) {
      slots_[target.slot] = value;
    } else if (target.kind == attribute) {
      const Value& space = slots_[target.parts[0].slot];
      require(space.is(Type::space), "\"", target.parts[0].text, "\" is no namespace");
      put(arena_, space.get<Growing<Entry>>(), target.constant, value);
    } else {
      const Values items = items_of(arena_, value);
      require(items.size() == target.parts.size(), "it unpacks ", items.size(), " values into ", target.parts.size());
      arena_.spend(items.size());
      for (std::size_t i = 0; i < items.size(); ++i) store(target.parts[i], items[i]);
    }
  }

  [[gnu::noinline]] Flow run_loop(const Node& node, TextBuilder& out) {
    const Node& condition = node.parts[2];
    bool is_filtered = condition.kind == absent, has_run = false;
    const auto accepts = [&](const Value& value) {
      begin_scope(node);
      store(node.parts[0], value);
      return is_filtered || evaluate(condition).is_true();
    };
    Loop* state = arena_.make(Loop{items_of(arena_, evaluate(node.parts[1])), 0});
    if (node.slot >= 0 && !is_filtered) {  // `loop` counts only the items that pass
      Growing<Value> kept;
      for (const Value& value : state->items) {
        if (accepts(value)) kept.push(arena_, value);
      }
      state->items = kept.all();
      is_filtered = true;
    }
    for (; state->index < std::ssize(state->items); ++state->index) {
      if (!accepts(state->items[state->index])) continue;
      if (node.slot >= 0) slots_[node.slot] = {Type::loop, state};
      has_run = true;
      if (execute(node.parts[3], out) == Flow::leave_loop) break;
    }
    return has_run ? Flow::onward : execute(node.parts[4], out);
  }

  Value evaluate(const Node& node) {
    if (node.kind == constant) return node.constant;
    if (node.kind == variable) return slots_[node.slot];
    enter(node);
    const Value value = compute(node);
    --depth_;
    return value;
  }

  Value compute(const Node& node) {
    const std::vector<Node>& parts = node.parts;
    switch (node.kind) {
      case negation: return Value::of_bool(!evaluate(parts[0]).is_true());
      case choice: return evaluate(parts[evaluate(parts[0]).is_true() ? 1 : 2]);
      case attribute: return member_of(arena_, evaluate(parts[0]), node.text, node.builtin != nullptr);
      case both:
      case either: {
        const Value left = evaluate(parts[0]);
        return left.is_true() == (node.kind == either) ? left : evaluate(parts[1]);
      }
      case binary:
      case item: {
        const Value left = evaluate(parts[0]), right = evaluate(parts[1]);
        return node.kind == item ? item_of(arena_, left, right) : apply(arena_, node.operation, left, right);
      }
      case filter: return call_of(node).run(known(node.builtin, "filter", node.text));
      case test: return call_of(node).run(known(node.builtin, "test", node.text));
      default: return compute_rare(node);
    }
  }

  [[gnu::noinline]] Value compute_rare(const Node& node) {
    switch (node.kind) {
      case list: return evaluate_all(node.parts);
      case tuple: return {evaluate_all(node.parts), Type::tuple};
      case macro: return {Type::macro, &node};
      case method: return call_method(node);
      case call: return call_function(node);
      case capture: return captured(node, node.parts[0]);
      case slice: {
        const Values values = evaluate_all(node.parts);
        return slice_of(arena_, values[0], values[1], values[2], values[3]);
      }
      case dictionary: {
        const Values values = evaluate_all(node.parts);
        Growing<Entry> entries;
        for (std::size_t i = 0; i < values.size(); i += 2) put(arena_, entries, values[i], values[i + 1]);
        return Value::of_entries(entries.all());
      }
      default: return {};
    }
  }

  Values evaluate_all(std::span<const Node> nodes) {
    Value* values = arena_.allocate<Value>(nodes.size());
    for (std::size_t i = 0; i < nodes.size(); ++i) std::construct_at(values + i, evaluate(nodes[i]));
    return {values, nodes.size()};
  }

  Text captured(const Node& owner, const Node& body) {
    begin_scope(owner);
    TextBuilder out(arena_);
    require(execute(body, out) == Flow::onward, "it leaves a loop from inside a block");
    return out.text();
  }

  /// The first part is `self`, and the others are its arguments.
  Call call_of(const Node& node) {
    Call result{arena_, evaluate(node.parts[0])};
    if (node.parts.size() == 1) return result;
    const auto named = std::ranges::find(node.parts, keyword, &Node::kind);
    result.positional = evaluate_all({node.parts.begin() + 1, named});
    Growing<Entry> entries;
    for (const Node& argument : std::span(named, node.parts.end())) {
      require(argument.kind == keyword, "it has an argument without a name after one with a name");
      const Entry given{argument.constant, evaluate(argument.parts[0])};
      entries.append(arena_, argument.text == "**" ? given.value.entries() : std::span(&given, 1));
    }
    result.named = entries.all();
    return result;
  }

  Value call_method(const Node& node) {
    Call arguments = call_of(node);
    if (arguments.self.is(Type::loop) && node.text == "cycle" && !arguments.positional.empty())
      return arguments.positional[arguments.self.get<Loop>().index % arguments.positional.size()];
    const Builtin* found = find_builtin(methods_of(arguments.self.type()), node.text);
    if (found == nullptr) fail("it calls \"", node.text, "\" on ", arguments.self.type_name());
    return arguments.run(*found);
  }

  Value call_function(const Node& node) {
    Call arguments = call_of(node);
    const Value callee = std::exchange(arguments.self, Value::of_integer(now_));
    if (callee.is(Type::macro)) return call_macro(callee.get<Node>(), arguments);
    require(callee.is(Type::function), "it calls \"", node.parts[0].text, "\", which is ", callee.type_name());
    return arguments.run(callee.get<Builtin>());
  }

  Value call_macro(const Node& definition, const Call& arguments) {
    const std::vector<Node>& parameters = definition.parts[0].parts;
    const auto is_parameter = [&](const Entry& given) {
      return given.key.view() == "caller" || std::ranges::count(parameters, given.key.view(), &Node::text) > 0;
    };
    const std::span<Value> own = slots_.subspan(definition.slot, definition.end_slot - definition.slot);
    arena_.spend(own.size() * (1 + arguments.named.size()));
    require(arguments.positional.size() <= parameters.size() && std::ranges::all_of(arguments.named, is_parameter),
            "it gives a macro an argument that it does not take");
    const std::size_t mark = saved_.size();
    saved_.insert(saved_.end(), own.begin(), own.end());  // It may be running already.
    require(saved_.size() <= 1 << 16, "it runs too deep");
    own[0] = arguments.keyword("caller");
    for (std::size_t i = 0; const Node& parameter : parameters) {
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i++]
                                                           : Value::of_entries(arguments.named).find(parameter.text);
      slots_[parameter.slot] = given != nullptr            ? *given
                               : parameter.kind == keyword ? evaluate(parameter.parts[0])
                                                           : Value();
    }
    const Text text = captured(definition, definition.parts[1]);
    std::ranges::copy(std::span(saved_).subspan(mark), own.begin());
    saved_.resize(mark);
    return text;
  }

  Arena& arena_;
  std::span<Value> slots_;
  Index now_;
  std::vector<Value> saved_;  // the slots of the macros that are running, as they were before
  int depth_ = 0, line_ = 1;
};

}  // namespace quern::detail::jinja
