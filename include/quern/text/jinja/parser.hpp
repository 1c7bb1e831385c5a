// Parses Jinja, without what only templates that include each other use.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/text/jinja/filters.hpp"
#include "quern/text/jinja/lexer.hpp"
#include "quern/text/jinja/node.hpp"

namespace quern::detail::jinja {

class Parser {
 public:
  /// The arena gets the tree's constants.
  static Node parse(std::string_view source, Arena& arena) {
    require(source.size() <= 1 << 18, "it is too long");
    Parser parser(Lexer::tokens_of(source), arena);
    try {
      return parser.statements_until({});
    } catch (const InputError& error) {
      fail("line ", parser.peek().line, ": ", error.what());
    }
  }

 private:
  using enum Node::Kind;
  using Words = std::initializer_list<std::string_view>;

  /// These two bound the stack, of the parser and of whatever walks the tree.
  static constexpr int most_nested = 200, deepest_tree = 200;

  /// Counts a level of recursion while it lives.
  class Nested {
   public:
    explicit Nested(int& depth) : depth_(depth) { require(++depth_ < most_nested, "it is nested too deeply"); }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --depth_; }

   private:
    int& depth_;
  };

  Parser(std::vector<Token> tokens, Arena& arena) : tokens_(std::move(tokens)), arena_(arena) {}

  const Token& peek(std::size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }

  bool sees(Words words, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
           std::ranges::count(words, token.text) > 0;
  }

  const std::string& next() {
    require(peek().kind != Token::Kind::end, "it ends inside a block");
    return tokens_[at_++].text;
  }

  const std::string& name() {
    require(peek().kind == Token::Kind::name, "it has a stray \"", peek().text.substr(0, 40), "\"");
    return next();
  }

  bool take(std::string_view word) { return sees({word}) && !next().empty(); }
  void expect(std::string_view word) {
    if (!take(word)) fail("it has \"", peek().text.substr(0, 40), "\" in place of \"", word, "\"");
  }

  static void add(Node& node, Node part) {
    node.depth = std::max(node.depth, part.depth + 1);
    require(node.depth <= deepest_tree, "it is nested too deeply");
    node.parts.push_back(std::move(part));
  }

  /// Evaluate parts that take tokens beforehand, if there are several, since arguments have no order.
  template <std::same_as<Node>... Parts>
  Node made(Node::Kind kind, std::string text, Parts... parts) const {
    Node node{.kind = kind, .text = std::move(text), .line = tokens_[std::max<std::size_t>(at_, 1) - 1].line};
    (add(node, std::move(parts)), ...);
    return node;
  }

  static Node constant_of(const Value& value) { return {.kind = constant, .constant = value}; }

  Node operation(Operator which, Node left, Node right) const {
    Node node = made(binary, "", std::move(left), std::move(right));
    node.operation = which;
    return node;
  }

  /// Everything up to the name of a tag that is one of `ends`.
  Node statements_until(Words ends) {
    const Nested nested(depth_);
    Node node = made(block, "");
    while (ends.size() > 0 || peek().kind != Token::Kind::end) {
      if (take("{{")) {
        add(node, expressions());
        expect("}}");
      } else if (!take("{%")) {
        add(node, constant_of(copied_text(arena_, next())));
      } else if (sees(ends)) {
        break;
      } else {
        add(node, statement(name()));
        expect("%}");
      }
    }
    return node;
  }

  /// From the end of an opening tag through the name of a closing one.
  Node body(Words ends) {
    take(":");
    expect("%}");
    Node node = statements_until(ends);
    next();
    return node;
  }

  bool body_ended_with(std::string_view word) const { return tokens_[at_ - 1].text == word; }

  Node statement(const std::string& tag) {
    const Nested nested(depth_);
    if (tag == "if") return if_statement();
    if (tag == "for") return for_statement();
    if (tag == "set") return set_statement();
    if (tag == "with") return with_statement();
    if (tag == "generation") return made(generation, "", made(capture, "", body({"endgeneration"})));
    if (tag == "filter") return filtered_body(filter_call({}), "endfilter");
    if (tag == "macro") {
      Node target = made(variable, name());
      Node signature = arguments(made(list, ""));
      return made(assign, "", std::move(target), made(macro, "", std::move(signature), body({"endmacro"})));
    }
    if (tag == "call") {
      Node signature = arguments(made(list, ""));
      Node invocation = expression();
      require(invocation.kind == call, "it has a call block without a call");
      add(invocation, made(keyword, "caller", made(macro, "", std::move(signature), body({"endcall"}))));
      invocation.parts.back().constant = borrowed_text(arena_, "caller");
      return invocation;
    }
    require(tag == "break" || tag == "continue", "it uses the tag \"", tag, "\"");
    return made(jump, tag);
  }

  Node if_statement() {
    Node node = made(choice, "", expressions());
    add(node, body({"elif", "else", "endif"}));
    add(node, body_ended_with("elif") ? statement("if") : body_ended_with("else") ? body({"endif"}) : Node{});
    return node;
  }

  Node targets() {
    const Nested nested(depth_);
    Node all = made(tuple, "");
    do {
      if (take("(")) {
        add(all, targets());
        expect(")");
      } else {
        add(all, made(variable, name()));
      }
    } while (take(","));
    return all.parts.size() == 1 ? std::move(all.parts[0]) : std::move(all);
  }

  Node for_statement() {
    Node node = made(loop, "", targets());
    expect("in");
    add(node, logic(0));
    add(node, take("if") ? expression() : Node{});
    add(node, body({"else", "endfor"}));
    add(node, body_ended_with("else") ? made(scope, "", body({"endfor"})) : Node{});
    return node;
  }

  /// `chain` is filters whose first subject is absent. It becomes the text of the body that follows.
  Node filtered_body(Node chain, std::string_view end) {
    while (take("|")) chain = filter_call(std::move(chain));
    Node text = made(capture, "", body({end}));
    const int depth = chain.depth + text.depth;
    Node* subject = &chain;
    while (subject->kind == filter) subject = subject->parts.data();
    *subject = std::move(text);
    chain.depth = depth;
    return chain;
  }

  Node set_statement() {
    Node target = targets();
    if (target.kind == variable && take(".")) {
      target = made(attribute, name(), std::move(target));
      target.constant = copied_text(arena_, target.text);
    }
    return made(assign, "", std::move(target), take("=") ? expressions() : filtered_body({}, "endset"));
  }

  Node with_statement() {
    Node node = made(scope, "");
    for (; !sees({"%}"}); take(",")) {
      Node target = made(variable, name());
      expect("=");
      add(node, made(assign, "", std::move(target), expression()));
    }
    add(node, body({"endwith"}));
    return node;
  }

  /// One expression, or a tuple of them.
  Node expressions() {
    Node first = expression();
    if (!sees({","})) return first;
    Node all = made(tuple, "", std::move(first));
    while (take(",") && !sees({")", "%}", "}}"})) add(all, expression());
    return all;
  }

  Node expression() {
    const Nested nested(depth_);
    Node node = logic(0);
    while (take("if")) {
      node = made(choice, "", logic(0), std::move(node));
      add(node, take("else") ? expression() : Node{});
    }
    return node;
  }

  /// Level 0 is `or`, 1 is `and` and 2 is `not`.
  Node logic(int level) {
    if (level == 2) {
      if (!take("not")) return comparison();
      const Nested nested(depth_);
      return made(negation, "", logic(2));
    }
    Node left = logic(level + 1);
    while (take(level == 0 ? "or" : "and"))
      left = made(level == 0 ? either : both, "", std::move(left), logic(level + 1));
    return left;
  }

  /// Takes an operator from `first` to `last`, if one comes next.
  bool take_operator(Operator first, Operator last, Operator& found) {
    constexpr std::array<std::string_view, 16> symbols{"==", "!=", "<", "<=", ">", ">=", "in", "not",
                                                       "+",  "-",  "~", "*",  "/", "//", "%",  "**"};
    for (auto index = static_cast<std::size_t>(first); index <= static_cast<std::size_t>(last); ++index) {
      if (!take(symbols[index])) continue;
      found = static_cast<Operator>(index);
      if (found == Operator::not_in) expect("in");
      return true;
    }
    return false;
  }

  Node comparison() {
    Node left = terms(0);
    Operator which{};
    if (!take_operator(Operator::equal, Operator::not_in, which)) return left;
    Node node = operation(which, std::move(left), terms(0));
    if (!take_operator(Operator::equal, Operator::not_in, which)) return node;
    // a < b < c. The middle is copied, so it must be small.
    Node middle = node.parts[1];
    require(middle.depth <= 3, "it chains comparisons around a long expression");
    return made(both, "", std::move(node), operation(which, std::move(middle), terms(0)));
  }

  Node terms(std::size_t level) {
    using enum Operator;
    constexpr std::array<std::array<Operator, 2>, 4> levels{
        {{Operator::add, subtract}, {concatenate, concatenate}, {multiply, remainder}, {power, power}}};
    if (level == levels.size()) return filtered(signed_operand());
    Node left = terms(level + 1);
    for (Operator which{}; take_operator(levels[level][0], levels[level][1], which);)
      left = operation(which, std::move(left), terms(level + 1));
    return left;
  }

  Node signed_operand() {
    if (!sees({"-", "+"})) return suffixed(primary());
    const Nested nested(depth_);
    Node sign = constant_of(Value::of_integer(next() == "-" ? -1 : 1));
    Node operand = signed_operand();
    if (operand.constant.is_number())
      return constant_of(arithmetic(Operator::multiply, sign.constant, operand.constant));
    return operation(Operator::multiply, std::move(sign), std::move(operand));
  }

  /// Adds the expressions before `end` to the node.
  Node listed(Node node, std::string_view end) {
    while (!take(end)) {
      if (end == ")" && sees({"="}, 1)) {
        const std::string& key = name();
        next();
        add(node, made(keyword, key, expression()));
        node.parts.back().constant = copied_text(arena_, key);
      } else {
        add(node, end == ")" && take("**") ? made(keyword, "**", expression()) : expression());
      }
      if (node.kind == dictionary) {
        expect(":");
        add(node, expression());
      }
      if (!sees({end})) expect(",");
    }
    return node;
  }

  Node arguments(Node node) { return take("(") ? listed(std::move(node), ")") : std::move(node); }

  Node number() {
    const Text spelling = copied_text(arena_, next());
    const Call conversion{.arena = arena_, .self = spelling, .builtin = find_filter("int")};
    const bool is_whole = spelling.view().find_first_of(".e") == std::string_view::npos;
    return constant_of(is_whole ? filters::to_number<true>(conversion) : filters::to_number<false>(conversion));
  }

  Node primary() {
    if (peek().kind == Token::Kind::number) return number();
    if (peek().kind == Token::Kind::string) {
      std::string text;
      while (peek().kind == Token::Kind::string) text += next();
      return constant_of(copied_text(arena_, text));
    }
    if (take("[")) return listed(made(list, ""), "]");
    if (take("{")) return listed(made(dictionary, ""), "}");
    if (take("(")) {
      Node node = sees({")"}) ? made(tuple, "") : expressions();
      expect(")");
      return node;
    }
    if (take("none") || take("None")) return constant_of(Value::none());
    if (take("true") || take("True")) return constant_of(Value::of_bool(true));
    if (take("false") || take("False")) return constant_of(Value::of_bool(false));
    return made(variable, name());
  }

  Node suffixed(Node node) {
    while (sees({".", "[", "("})) {
      if (sees({"("})) {
        node = arguments(made(call, "", std::move(node)));
      } else if (next() == "[") {
        node = subscript(std::move(node));
      } else if (peek().kind == Token::Kind::number) {
        node = made(item, "", std::move(node), number());
      } else {
        const Node::Kind kind = sees({"("}, 1) ? method : attribute;
        node = arguments(made(kind, name(), std::move(node)));
        node.builtin = find_builtin(methods_of(Type::dictionary), node.text);
      }
    }
    return node;
  }

  Node subscript(Node container) {
    Node node = made(item, "", std::move(container));
    const Node open_end = constant_of(Value::none());
    while (node.parts.size() == 1 || take(":")) add(node, sees({":", "]"}) ? open_end : expression());
    expect("]");
    if (node.parts.size() > 2) {
      node.kind = slice;
      node.parts.resize(4, open_end);
    }
    return node;
  }

  /// A filter that quern lacks is an error only if it is reached.
  Node filter_call(Node subject) {
    Node node = arguments(made(filter, name(), std::move(subject)));
    node.builtin = find_filter(node.text);
    return node;
  }

  Node test_call(Node subject) {
    const bool negated = take("not");
    Node node = made(test, name(), std::move(subject));
    node.builtin = find_test(node.text);
    if (sees({"("})) {
      node = arguments(std::move(node));
    } else if ((peek().kind != Token::Kind::symbol || sees({"[", "{"})) && !sees({"else", "or", "and"})) {
      add(node, suffixed(primary()));
    }
    return negated ? made(negation, "", std::move(node)) : std::move(node);
  }

  Node filtered(Node node) {
    while (sees({"|", "is"})) node = next() == "|" ? filter_call(std::move(node)) : test_call(std::move(node));
    return node;
  }

  std::vector<Token> tokens_;
  Arena& arena_;
  std::size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace quern::detail::jinja
