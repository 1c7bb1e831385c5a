#include "quern/infer/json_schema.hpp"

#include <thread>

#include "io/refusal.hpp"
#include "quern/infer/grammar/compiler.hpp"
#include "quern/infer/grammar/constraint.hpp"
#include "support/constrained.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::json_schema {

using Texts = std::vector<std::string>;

/// The bytes, tokens that straddle JSON's boundaries or split a character, and three control tokens.
const Tokenizer& tokenizer() {
  static const Tokenizer made = [] {
    detail::Json file = sentencepiece_json();
    TokenId id = 264;
    for (const char* token : {"abc", "aaaa", "é語", "\"a", "a\"", "\":", "\",", "\"a\"", ",\"a\":", "\"}", "{\"", "1,",
                              "12", "]]", "\\n", "\n\n", ">{", ">x", "true"})
      file["model"]["vocab"][token] = id++;
    return tokenizer_from(file).with_control_tokens({"<call>", "</think>"});
  }();
  return made;
}

TokenId id_of(std::string_view token) { return *tokenizer().find(token); }

JsonSchema compiled(std::string_view schema, const SchemaOptions& options = {}) {
  static const TokenVocabulary vocabulary(tokenizer(), {id_of("</s>")});
  return {schema, vocabulary, options};
}

Ids bytes_of(std::string_view text) {
  Ids ids;
  for (const unsigned char byte : text) ids.push_back(3 + byte);
  return ids;
}

Ids operator+(Ids left, const Ids& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

bool can_begin(const JsonSchema& schema, const Ids& ids) {
  const LogitsHook hook = schema.hook();
  for (std::size_t at = 0; at < ids.size(); ++at) {
    std::vector<float> logits(tokenizer().vocab());
    hook(std::span(ids).first(at), logits);
    if (logits[ids[at]] != 0) return false;
  }
  return true;
}

bool allows(const JsonSchema& schema, const Ids& ids) { return can_begin(schema, ids + Ids{id_of("</s>")}); }

void check_texts(std::string_view schema, const Texts& valid, const Texts& invalid) {
  const JsonSchema rule = compiled(schema);
  for (const std::string& text : valid) {
    CAPTURE(schema, text);
    CHECK(allows(rule, bytes_of(text)));
  }
  for (const std::string& text : invalid) {
    CAPTURE(schema, text);
    CHECK_FALSE(allows(rule, bytes_of(text)));
  }
}

void check_refusal(const std::string& schema, std::initializer_list<std::string> phrases) {
  CAPTURE(schema.substr(0, 200));
  check_refused([&] { compiled(schema); }, phrases);
}

std::string repeated(std::string_view text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

TEST_CASE("a constrained string is UTF-8 with valid escapes, and its length is in code points") {
  check_texts(R"({"type": "string", "minLength": 1, "maxLength": 2})",
              {"\"😀語\"", R"("\ud83d\uDE00a")", R"("\u00e9\/")", R"("\ud7ff")", "\"\xF4\x8F\xBF\xBF\""},
              {R"("")", R"("abc")", R"("\ud83d")", R"("\ude00")", R"("\ud83d\u0041")", R"("\x41")", R"("\u12")",
               "\"\n\"", "\"\xC3\"", "\"\xC0\x80\"", "\"\xE0\x80\x80\"", "\"\xF0\x80\x80\x80\"", "\"\xED\xA0\x80\"",
               "\"\xF4\x90\x80\x80\""});
  check_texts(R"({"type": "string", "pattern": "^\\p{Lu}[\\n\\x01é]$"})", {R"("Ж\n")", R"("A\u0001")", "\"Aé\""},
              {"\"aé\"", "\"Aè\"", R"("A\u0002")", R"("A\t")"});
  check_texts(R"({"type": "string", "format": "date"})", {R"("2000-02-29")"},
              {R"("1900-02-29")", R"("2023-04-31")", R"("0000-01-01")"});
}

TEST_CASE("constrained numbers keep to their bounds, and digits and whitespace cannot go on for ever") {
  check_texts(R"({"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 1})",
              {"0", "-0.99", "0.9999999999999999"}, {"1", "-1.0", "0.99999999999999999", "00", "0.", "-0", "5e3"});
  check_texts(R"({"type": "number"})", {"-1.5E+10", repeated("9", 18)},
              {"1e999", repeated("9", 19), "0." + repeated("1", 21)});
  check_texts(R"({"type": "array"})", {"[ 1, 2 ]", "[\n\n" + repeated(" ", 32) + "]"},
              {"[  1]", "[\n\n\n]", "[\n" + repeated(" ", 33) + "]", "[1,]", " []", "[] "});
}

TEST_CASE("properties come in their written order, and others only if the schema invites them") {
  const std::string listed = R"({"type": "object", "properties": {"z": {}, "m": {}, "a": {}}, "required": ["m"])";
  check_texts(listed + "}", {R"({"m":1})", R"({"z":1,"m":1,"a":1})"},
              {"{}", R"({"z":1})", R"({"m":1,"z":1})", R"({"m":1,"b":1})", R"({"m":1,})"});
  check_texts(listed + R"(, "additionalProperties": {"type": "null"}})", {R"({"m":1,"b":null,"zz":null})"},
              {R"({"m":1,"b":1})", R"({"m":1,"z":null})", R"({"b":null})"});
}

TEST_CASE("a schema with no type gets the types that its keywords describe") {
  check_texts(R"({"properties": {"a": {"minimum": 1, "maxLength": 1}}})", {R"({"a":1})", R"({"a":""})"},
              {"1", "null", R"({"a":[]})"});
}

TEST_CASE("a key that the model makes up is never repeated") {
  check_texts("{}", {R"({"a":{"a":1},"b":[{"a":1},"a","a"],"ab":"a"})", R"({"\"":1,"\\":1})"},
              {R"({"a":1,"a":1})", R"({"a":{"b":[]},"b":1,"a":1})", R"({"a":1,"\u0061":1})", R"({"":1,"":1})"});
  const JsonSchema any = compiled("{}");
  for (const auto& [start, token] : {std::pair("", ",\"a\":"), {",", "\"a\""}, {",\"", "a\""}}) {
    CHECK(can_begin(any, bytes_of(std::string("{\"b\":1") + start) + Ids{id_of(token)}));
    CHECK_FALSE(can_begin(any, bytes_of(std::string("{\"a\":1") + start) + Ids{id_of(token)}));
  }
}

TEST_CASE("what cannot be completed is never begun") {
  const JsonSchema object = compiled(R"({"type": "object", "properties": {
    "a": {"$ref": "#/properties/b"}, "b": {"type": "array", "minItems": 1, "items": {"$ref": "#/properties/a"}}}})");
  CHECK(allows(object, bytes_of("{}")));
  CHECK_FALSE(can_begin(object, bytes_of("{\"")));
  CHECK_FALSE(can_begin(compiled(R"({"prefixItems": [true, false]})"), bytes_of("[1,")));
  CHECK_FALSE(can_begin(compiled(R"({"pattern": "^(ab|cde)+$", "minLength": 4, "maxLength": 4})"), bytes_of("\"c")));
  CHECK_FALSE(can_begin(compiled(R"({"type": "integer", "minimum": 250, "maximum": 260})"), bytes_of("27")));
}

TEST_CASE("a token is allowed exactly if its bytes are, one at a time") {
  for (const char* text :
       {"{}", R"({"type": "string", "maxLength": 5})", R"({"type": "string", "maxLength": 20})",
        R"({"type": "array", "minItems": 3, "items": {"type": "string", "pattern": "^[a-c]{1,6}$"}})",
        R"({"type": "string", "pattern": "^.+$", "minLength": 3, "maxLength": 14})",
        R"({"type": "string", "anyOf": [{"maxLength": 2}, {"pattern": "^a*$"}]})"}) {
    const JsonSchema schema = compiled(text);
    const Ids document = bytes_of(random_document(schema.hook(), tokenizer(), 1, 5000).value().substr(0, 24));
    for (auto end = document.begin(); end != document.end(); ++end) {
      const Ids start(document.begin(), end);
      for (TokenId id = id_of("▁"); id < id_of("<call>"); ++id) {
        CAPTURE(text, tokenizer().decode(start), tokenizer().token(id));
        REQUIRE(can_begin(schema, start + Ids{id}) == can_begin(schema, start + bytes_of(tokenizer().token_bytes(id))));
      }
    }
  }
}

TEST_CASE("stop ids come only at the end, and control tokens only in the text around the value") {
  const JsonSchema call = compiled(R"({"type": "integer"})", {.prefix = "<call>\n", .suffix = "<call>"});
  const Ids tag{id_of("<call>")};
  CHECK(allowed_ids(call.hook(), {}, tokenizer().vocab() + 40) == tag);
  CHECK(allowed_ids(call.hook(), tag + bytes_of("\n12") + tag, tokenizer().vocab()) == Ids{id_of("</s>")});
  CHECK(allowed_ids(call.hook(), tag + bytes_of("\n-"), 3 + '3') == bytes_of("12"));
  CHECK(allows(call, tag + bytes_of("\n12") + tag));
  CHECK_FALSE(allows(call, tag + bytes_of("\n12")));
  CHECK_FALSE(can_begin(compiled("{}"), bytes_of("\"") + tag));
  check_refused([&] { allowed_ids(call.hook(), bytes_of("x"), 300); }, {"ruled it out"});
}

TEST_CASE("the text is free until its marker, however that is spelled") {
  const JsonSchema schema = compiled(R"({"type": "object"})", {.free_until = "</think>"});
  CHECK(allows(schema, bytes_of("so {\" <</think>\n\n{}")));
  CHECK(allows(schema, Ids{id_of("<call>"), id_of("</think>")} + bytes_of("{}")));
  CHECK(allows(schema, bytes_of("</think") + Ids{id_of(">{")} + bytes_of("}")));
  CHECK_FALSE(can_begin(schema, bytes_of("</think") + Ids{id_of(">x")}));
  CHECK_FALSE(allows(schema, bytes_of("{}")));
}

TEST_CASE("a keyword that would not be enforced is refused with its name and place") {
  for (const std::string name : {"not", "if", "contains", "patternProperties", "uniqueItems", "minProperties", "$id",
                                 "dependentRequired", "unevaluatedProperties", "propertyNames", "nullable", "tpye"})
    check_refusal(R"({"properties": {"a/b": {")" + name + R"(": true}}})", {"\" at #/properties/a~1b/" + name});
  check_refusal(R"({"format": "regex"})", {"#/format", "\"regex\" is not supported"});
  check_refusal(R"({"multipleOf": 0.1})", {"#/multipleOf", "whole numbers"});
  check_refusal(R"({"type": "str"})", {"#/type", "\"str\""});
  check_refusal(R"({"minimum": true})", {"#/minimum", "must be a number"});
  check_refusal(R"({"items": 3})", {"#/items must be an object"});
  check_refusal(R"({"const": NaN})", {"invalid JSON"});
  check_refusal(R"({"$ref": "other.json"})", {"#/$ref", "other.json"});
  check_refusal(R"({"$ref": "#/$defs/A"})", {"nothing at #/$defs/A"});
  check_refusal(R"({"oneOf": [{"type": "null"}, {"type": "integer"}, {"type": "number"}]})",
                {"#/oneOf", "branch 1 and branch 2"});
  for (const auto& [pattern, cause] : {std::pair(R"((a)\\1)", "backreference"),
                                       {"(?<=a)b", "lookbehind"},
                                       {"a(?=b)", "lookahead"},
                                       {"^(?=b)a|c", "lookahead"},
                                       {R"(\\bword)", "\\b"},
                                       {"(?i)a", "flags"},
                                       {"(a", "never closed"},
                                       {"[z-a]", "range"},
                                       {"a++", "repeat of nothing"}})
    check_refusal(detail::message(R"({"pattern": ")", pattern, "\"}"), {"#/pattern", cause});
}

TEST_CASE("a schema that nothing satisfies is refused") {
  for (const std::string schema :
       {"false", R"({"enum": []})", R"({"type": "integer", "minimum": 0.1, "maximum": 0.9})",
        R"({"type": "string", "pattern": "^(aa)+$", "minLength": 3, "maxLength": 3})",
        R"({"type": "string", "const": 1})", R"({"type": "array", "minItems": 2, "maxItems": 1})",
        R"({"allOf": [{"type": "null"}, {"type": "array"}]})"})
    check_refusal(R"({"type": "object", "required": ["a"], "properties": {"a": )" + schema + "}}",
                  {"no value satisfies the schema at #/properties/a"});
  check_refusal(R"({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}})", {"no value satisfies"});
}

TEST_CASE("a hostile schema is refused before it takes much time or memory") {
  check_refusal(R"({"anyOf": [{"$ref": "#"}]})", {"$ref leads back to #"});
  check_refusal(R"({"minItems": 1e18})", {"#/minItems", "at most"});
  check_refusal(repeated(R"({"items":)", 200) + "{}" + repeated("}", 200), {"nested more than"});
  check_refusal(R"({"title": ")" + std::string(1 << 20, 'a') + "\"}", {"longer than 1 MiB"});
  check_refusal(R"({"pattern": ")" + repeated("(", 100) + "\"}", {"nested too deeply"});
  check_refusal(R"({"pattern": "^[ab]*a[ab]{40}$"})", {"#/pattern", "too complex"});
  check_refusal(R"({"pattern": "((a{9999}){9999}){9999}"})", {"too complex"});
  check_refusal(R"({"allOf": [)" + repeated(R"({"anyOf": [{}, {}]},)", 60) + "{}]}", {"too complex"});
}

TEST_CASE("readings that double at every level stay bounded") {
  const JsonSchema schema =
      compiled(R"({"type": "array", "items": {"$ref": "#"}, "anyOf": [{"maxItems": 2}, {"maxItems": 3}]})");
  CHECK(allows(schema, bytes_of(repeated("[", 24) + repeated("]", 24))));
}

TEST_CASE("a tokenizer's gaps lead to no dead end") {
  const auto without = [](const Ids& stop_ids, std::string_view schema) {
    return JsonSchema(schema, TokenVocabulary(tokenizer(), stop_ids));
  };
  check_refused([&] { without({}, "{}"); }, {"stop token"});
  check_refused([&] { without(bytes_of("}"), "{}"); }, {"a token for '}'"});
  // A stop id is never part of the text, so these characters lack their leading byte.
  check_refused([&] { without(bytes_of("\xC3"), R"({"const": "é"})"); }, {"cannot spell \"é\""});
  const JsonSchema schema = without(bytes_of("\xC3"), R"({"type": "string", "pattern": "^(aé|c)$"})");
  CHECK(allowed_ids(schema.hook(), bytes_of("\""), 264) == bytes_of("c"));
}

TEST_CASE("threads share a schema, and a full cache is replaced under them without changing a draw") {
  namespace grammar = detail::grammar;
  const std::string text = R"({"type": "array", "minItems": 3, "items": {"type": "array", "minItems": 2}})";
  const auto tokens = std::make_shared<const grammar::TokenIndex>(tokenizer(), Ids{id_of("</s>")});
  const auto cramped =
      std::make_shared<grammar::SharedGrammar>(grammar::Compiler::compile(text, tokens->alphabet), tokens, 100'000);
  std::vector<std::optional<std::string>> drawn(3);
  std::vector<std::thread> threads;
  threads.reserve(drawn.size());
  for (std::size_t seed = 0; seed < drawn.size(); ++seed)
    threads.emplace_back(
        [&, seed] { drawn[seed] = random_document(grammar::Constraint(cramped), tokenizer(), seed, 20'000); });
  for (std::thread& thread : threads) thread.join();
  for (std::size_t seed = 0; seed < drawn.size(); ++seed) {
    CHECK(detail::Json::parse(drawn[seed].value()).size() >= 3);
    CHECK(drawn[seed] == random_document(compiled(text).hook(), tokenizer(), seed, 20'000));
  }
}

}  // namespace quern::test::json_schema
