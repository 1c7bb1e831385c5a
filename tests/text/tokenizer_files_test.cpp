// Reading and writing tokenizer files, and refusing those that cannot be run exactly.
#include "quern/text/tokenizer/pipeline.hpp"
#include "support/catch.hpp"
#include "support/temp_dir.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::tokenizer_files {

TEST_CASE("the tokenizer of bytes is the one that its saved files describe", "[text]") {
  const TempDir dir;
  const Tokenizer bytes = Tokenizer::bytes();
  bytes.save(dir / "bytes");
  const Tokenizer loaded = Tokenizer::load(dir / "bytes");
  REQUIRE(bytes.vocab() == loaded.vocab());
  std::string text = " <|endoftext|>";
  for (TokenId id = 0; id < bytes.vocab(); ++id) {
    CHECK(bytes.token(id) == loaded.token(id));
    CHECK(bytes.token_bytes(id) == loaded.token_bytes(id));
    CHECK(bytes.is_special(id) == loaded.is_special(id));
    text += static_cast<char>(id);
  }
  const EncodeOptions options{.allow_special = true, .post_process = true};
  const std::vector<TokenId> ids = loaded.encode(text, options);
  CHECK(bytes.encode(text, options) == ids);
  std::vector<TokenId> in_bulk;
  TextEncoder(bytes).append(text, in_bulk, options);
  CHECK(in_bulk == ids);
  CHECK(bytes.decode(ids) == text);
  CHECK(bytes.last_safe_cut(text) == loaded.last_safe_cut(text));
  CHECK(bytes.end_of_text() == loaded.end_of_text());
}

TEST_CASE("a folder's configuration names the roles, and is saved again", "[text]") {
  const TempDir dir;
  const auto file = dir.write("model/tokenizer.json", sentencepiece_json().dump());
  dir.write("model/tokenizer_config.json", R"({"eos_token": {"content": "<|end|>"}, "pad_token": "<unk>",
      "bos_token": null, "model_max_length": 77, "tokenizer_class": "LlamaTokenizer",
      "added_tokens_decoder": {"2": {"content": "</s>"}, "264": {"content": "<|end|>", "special": true}}})");
  dir.write("model/chat_template.jinja", "{{ messages }}");
  Tokenizer::load(dir / "model").save(dir / "new/copy");
  for (const char* name : {"model", "new/copy"}) {
    const Tokenizer tokenizer = Tokenizer::load(dir / name);
    CHECK(tokenizer.end_of_text() == 264);
    CHECK(tokenizer.begin_of_text() == 1);
    CHECK(tokenizer.padding() == 0);
    CHECK(tokenizer.chat_template() == "{{ messages }}");
  }
  CHECK(detail::read_json(dir / "new/copy/tokenizer_config.json")["model_max_length"] == 77);
  CHECK(Tokenizer::load(file).end_of_text() == 2);

  dir.write("model/tokenizer_config.json", R"({"eos_token": "<eot>"})");
  CHECK(Tokenizer::load(dir / "model").end_of_text() == Tokenizer::load(file).vocab());  // added, as in transformers
}

TEST_CASE("special_tokens_map.json overrides only an older configuration, and never a saved one", "[text]") {
  const TempDir dir;
  dir.write("tokenizer.json", sentencepiece_json().dump());
  dir.write("special_tokens_map.json",
            R"({"pad_token": {"content": "<unk>"}, "eos_token": "<s>", "additional_special_tokens": ["</s>"]})");
  dir.write("tokenizer_config.json", R"({"eos_token": "</s>", "added_tokens_decoder": {}})");
  CHECK((Tokenizer::load(dir.path()).end_of_text() == 2 && !Tokenizer::load(dir.path()).padding()));
  dir.write("tokenizer_config.json", R"({"eos_token": "</s>"})");
  const Tokenizer older = Tokenizer::load(dir.path());
  CHECK((older.end_of_text() == 1 && older.padding() == 0));
  older.with_chat_template("", "</s>").save(dir.path());
  CHECK((Tokenizer::load(dir.path()).end_of_text() == 2 && Tokenizer::load(dir.path()).padding() == 0));
  CHECK(detail::read_json(dir / "tokenizer_config.json")["additional_special_tokens"][0] == "</s>");
}

TEST_CASE("a file may be saved with a byte order mark, CRLF or as UTF-16", "[text]") {
  const TempDir dir;
  std::string crlf, utf16 = "\xFF\xFE";
  detail::append_replaced(tiny_json().dump(1), "\n", "\r\n", crlf);
  for (const char letter : crlf) utf16 += {letter, '\0'};
  for (const std::string& bytes : {"\xEF\xBB\xBF" + crlf, utf16}) {
    Tokenizer::load(dir.write("saved.json", bytes)).save(dir / "copy");
    CHECK(Tokenizer::load(dir / "copy").encode("aab") == Ids{0, 2});
    CHECK(read_file(dir / "copy/tokenizer.json").starts_with("{\n"));
  }
}

TEST_CASE("the wrong file is named as such", "[text]") {
  const TempDir dir;
  CHECK_THROWS_WITH(Tokenizer::load(dir / "absent.json"), ContainsSubstring("absent.json"));
  CHECK_THROWS_WITH(Tokenizer::load(dir.path()), ContainsSubstring("holds no tokenizer.json"));
  CHECK_THROWS_WITH(Tokenizer::load(dir.write("tokenizer.model", "\n\x0E")), ContainsSubstring("SentencePiece"));
  CHECK_THROWS_WITH(Tokenizer::load(dir.path()), ContainsSubstring("save it again"));
  CHECK_THROWS_WITH(Tokenizer::load(dir.write("cut.json", "{\n\"model\": {")), ContainsSubstring("cut.json, line 2"));
  for (const char* other : {R"({"eos_token": "</s>"})", R"({"the": 0, "model": 1})", "[]"}) {
    CHECK_THROWS_WITH(Tokenizer::from_json(other), ContainsSubstring("not a tokenizer.json"));
  }
}

TEST_CASE("what is unknown or inconsistent is refused by name", "[text]") {
  const std::pair<const char*, const char*> changes[] = {
      {R"({"model": {"type": "Unigram"}})", "model has the type \"Unigram\""},
      {R"({"model": {"dropout": 0.1}})", "model.dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
      {R"({"model": {"unk_token": "<unk>"}})", "model.unk_token"},
      {R"({"model": {"ignore_merges": "true"}})", "model.ignore_merges must be true or false"},
      {R"({"model": {"vocab": {"c": 1}}})", "gives the id 1 to \"b\" and \"c\""},
      {R"({"model": {"vocab": {"c": -1}}})", "model.vocab gives \"c\" the id -1"},
      {R"({"model": {"vocab": {"c": 2000000000}}})", "far beyond its size"},
      {R"({"model": {"merges": ["a b", "b a"]}})", "model.merges[1] needs the token \"ba\""},
      {R"({"model": {"merges": [["a"]]}})", "model.merges[0] must be two tokens"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}})",
       "normalizers[0] has the type \"NFKC\""},
      {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}})", "\" +\""},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "\"Whitespace\""},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\bx"}, "behavior": "Isolated"}})",
       "it has \\b at byte 2"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "x"}, "behavior": "Removed", "invert": true}})",
       "Removed"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "odd"}})", "\"odd\""},
      {R"({"post_processor": {"type": "BertProcessing"}})", "\"BertProcessing\""},
      {R"({"post_processor": {"type": "RobertaProcessing", "cls": ["x", 9]}})", "cls[1] is 9"},
      {R"({"decoder": {"type": "WordPiece"}})", "\"WordPiece\""},
      {R"({"added_tokens": [{"id": 7, "content": "<s>"}]})", "the id 7, but its place makes it 3"},
      {R"({"added_tokens": [{"id": 3}]})", "added_tokens[0].content is missing"},
      {R"({"preTokenizer": {"type": "ByteLevel"}})", "unknown key \"preTokenizer\""},
      {R"({"version": "2.0"})", "version is \"2.0\""}};
  for (const auto& [change, expected] : changes) {
    CAPTURE(change);
    detail::Json file = tiny_json();
    file.merge_patch(detail::Json::parse(change));
    CHECK_THROWS_WITH(tokenizer_from(file), ContainsSubstring(expected));
  }
}

TEST_CASE("a value of any wrong type is read or gives an InputError", "[text]") {
  detail::Json whole = sentencepiece_json();
  for (int byte = 0; byte < 256; ++byte) whole["model"]["vocab"].erase(detail::fallback_spelling(byte));
  const detail::Json leaves = whole.flatten();
  int refused = 0;
  for (auto leaf = leaves.begin(); leaf != leaves.end(); ++leaf) {
    for (detail::Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back()) {
      for (const detail::Json& value : detail::Json::parse(R"([null, -1, 1.5, "", [], {}, [[]]])")) {
        detail::Json file = whole;
        file[place] = value;
        try {
          const Tokenizer tokenizer = tokenizer_from(file);
          CHECK_NOTHROW(tokenizer.decode(tokenizer.encode("ab c<s>", {.allow_special = true, .post_process = true})));
        } catch (const InputError&) {
          ++refused;
        }
      }
    }
  }
  CHECK(refused > 0);
}

}  // namespace quern::test::tokenizer_files
