// Encoding, decoding, control tokens and streams.
#include "quern/text/tokenizer.hpp"

#include "quern/text/tokenizer/pipeline.hpp"
#include "support/catch.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::tokenizer {

TEST_CASE("the bytes tokenizer gives each byte its value", "[text]") {
  const Tokenizer bytes = Tokenizer::bytes();
  std::string text;
  Ids ids;
  for (int byte = 0; byte < 256; ++byte) {
    text += static_cast<char>(byte);
    ids.push_back(byte);
  }
  CHECK(bytes.encode(text) == ids);
  CHECK(bytes.decode(ids) == text);
  CHECK(bytes.encode("").empty());
  CHECK(bytes.vocab() == 256);
  CHECK(bytes.byte_length(200) == 1);
  CHECK_FALSE(bytes.end_of_text());
  CHECK_THROWS_WITH(bytes.decode(Ids{256}), ContainsSubstring("no token with the id 256"));
  CHECK_THROWS_AS(bytes.decode(Ids{-1}), InputError);
}

TEST_CASE("Digits before ByteLevel changes where spaces go", "[text]") {
  detail::Json file = detail::Json::parse(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"vocab": {"a": 0, "Ġ": 1, "1": 2, "ĠĠ": 3, "Ġ1": 4}, "merges": ["Ġ Ġ", "Ġ 1"]}})");
  CHECK(tokenizer_from(file).encode("a  1") == Ids{0, 1, 4});
  const detail::Json digits = {{"type", "Digits"}, {"individual_digits", true}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {digits, file["pre_tokenizer"]}}};
  CHECK(tokenizer_from(file).encode("a  1") == Ids{0, 3, 2});
}

TEST_CASE("bytes without a token are counted every time", "[text]") {
  detail::Json file = tiny_json();
  const Tokenizer tokenizer = tokenizer_from(file);
  CHECK(tokenizer.encode("a?b") == Ids{2});
  CHECK(tokenizer.dropped_bytes() == 1);
  TextEncoder encoder(tokenizer);
  Ids ids{7};
  encoder.append("aéb", ids);
  encoder.append("aéb", ids);
  CHECK(ids == Ids{7, 2, 2});
  CHECK(encoder.dropped_bytes() == 4);

  file["model"]["vocab"]["?"] = 3;
  file["model"]["unk_token"] = "?";
  const Tokenizer with_unknown = tokenizer_from(file);
  CHECK(with_unknown.encode("axyb") == Ids{0, 3, 3, 1});
  CHECK(with_unknown.dropped_bytes() == 2);
}

TEST_CASE("any bytes survive encoding and decoding", "[text]") {
  const std::string text = mixed_text(1, 5000) + std::string("\0\xF4\x90\x80\x80\xC0\x80\xF0\x9F", 9);
  detail::Json undecoded = sentencepiece_json();
  undecoded.erase("decoder");
  for (const Tokenizer& tokenizer :
       {trained_on(text, {.vocab = 600}), tokenizer_from(sentencepiece_json()), tokenizer_from(undecoded)}) {
    CHECK(tokenizer.decode(tokenizer.encode(text)) == text);
    CHECK(tokenizer.dropped_bytes() == 0);
  }
}

TEST_CASE("text spells a control token only on request", "[text]") {
  const Tokenizer tokenizer = tokenizer_from(sentencepiece_json());
  CHECK(tokenizer.encode("<s>") == Ids{259, 3 + '<', 3 + 's', 3 + '>'});
  CHECK(tokenizer.encode("ab</s>", {.allow_special = true}) == Ids{263, 2});
  CHECK(tokenizer.encode("ab", {.post_process = true}) == Ids{1, 263});
  CHECK(tokenizer.encode("ab", {.post_process = true, .continues = true}) == Ids{260, 261});
  CHECK(tokenizer.decode(Ids{1, 263, 262, 2}) == "<s> ab a</s>");
  CHECK(tokenizer.decode(Ids{1, 263, 262, 2}, {.skip_special = true}) == "ab a");
  CHECK(tokenizer.decode(Ids{263}, {.continues = true}) == " ab");
  CHECK(tokenizer.byte_length(263) == 3);
  CHECK(tokenizer.byte_length(1) == 0);
}

TEST_CASE("merges never produce a control token", "[text]") {
  detail::Json file = tiny_json();
  for (const bool ignore_merges : {false, true}) {
    file["model"]["ignore_merges"] = ignore_merges;
    const Tokenizer tokenizer = tokenizer_from(file).with_control_tokens({"ab"});
    CHECK(tokenizer.encode("ab") == Ids{0, 1});
    CHECK(tokenizer.encode("ab", {.allow_special = true}) == Ids{2});
  }
}

TEST_CASE("new control tokens take the next ids", "[text]") {
  const Tokenizer before = tokenizer_from(sentencepiece_json());
  const Tokenizer after = before.with_control_tokens({"</s>", "<|im_end|>", "<|im_end|>", "<é>"});
  CHECK(after.vocab() == 266);
  CHECK(after.find("<|im_end|>") == 264);
  CHECK(after.token_bytes(265) == "<é>");
  CHECK(after.is_special(264));
  CHECK(after.encode("ab <|im_end|>") == before.encode("ab <|im_end|>"));
  CHECK_FALSE(before.find("<|im_end|>"));
  CHECK_THROWS_AS(before.with_control_tokens({"\xFF"}), InputError);
}

TEST_CASE("a stream decodes whole characters", "[text]") {
  detail::Json file = detail::Json::parse(R"({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"merges": []}})");
  file["model"]["vocab"] = {{detail::spell_bytes("\xE2\x82"), 0}, {detail::spell_bytes("\xAC"), 1}, {"a", 2}};
  StreamDecoder decoder(tokenizer_from(file));
  CHECK(decoder.push(0).empty());
  CHECK(decoder.push(1) == "€");
  CHECK(decoder.push(0).empty());
  CHECK(decoder.push(2) == "\xE2\x82\x61");
  CHECK(decoder.push(0).empty());
  CHECK(decoder.finish() == "\xE2\x82");

  StreamDecoder spaced(tokenizer_from(sentencepiece_json()), {.skip_special = true});
  CHECK(spaced.push(1).empty());
  CHECK(spaced.push(263) == "ab");
  CHECK(spaced.push(263) == " ab");
}

TEST_CASE("a stream encodes to the ids of the whole, and holds little back", "[text]") {
  const std::string text = mixed_text(2, 20000);
  detail::Json composing = sentencepiece_json();
  composing["normalizer"] = {{"type", "NFC"}};
  composing["pre_tokenizer"] = {{"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", "first"}};
  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), trained_on(text, {.vocab = 900}),
                                     tokenizer_from(sentencepiece_json()), tokenizer_from(composing)}) {
    for (const bool allow_special : {false, true}) {
      StreamEncoder encoder(tokenizer, {.allow_special = allow_special});
      Ids ids;
      const auto keep = [&](const Ids& more) {
        REQUIRE(more.size() < 300);
        ids.insert(ids.end(), more.begin(), more.end());
      };
      for (std::size_t at = 0; at < text.size(); at += 37) keep(encoder.push(text.substr(at, 37)));
      keep(encoder.finish());
      CHECK(ids == tokenizer.encode(text, {.allow_special = allow_special}));
    }
  }
}

TEST_CASE("a word is cut only where no merge reaches", "[text]") {
  const Tokenizer tokenizer = trained_on(std::string(1000, 'a'), {.vocab = 262});
  CHECK(tokenizer.last_safe_cut(std::string(1000, 'a')) == 0);
  CHECK(tokenizer.last_safe_cut(std::string(500, 'b') + std::string(500, 'a')) == 500);
}

TEST_CASE("one enormous word streams in bounded pieces", "[text]") {
  const std::vector<std::vector<std::string>> alphabets = {{"a"}, {"a", "b"}, {"ж", "語"}, {"=", "'"}};
  for (const std::vector<std::string>& alphabet : alphabets) {
    Random random(6);
    std::string text = "\n\n ", words;
    while (text.size() < 100000) text += alphabet[random.below(alphabet.size())];
    for (int letter = 1; letter < 9000; ++letter)
      words += letter % 9 == 0 ? " " : alphabet[random.below(alphabet.size())];
    const Tokenizer tokenizer = trained_on(words, {.vocab = 400});
    StreamEncoder encoder(tokenizer);
    Ids ids;
    for (std::size_t at = 0; at <= text.size() + 5003; at += 5003) {
      const Ids more = at < text.size() ? encoder.push(text.substr(at, 5003)) : encoder.finish();
      CHECK(tokenizer.decode(more).size() < 20000);
      ids.insert(ids.end(), more.begin(), more.end());
    }
    CHECK(ids == tokenizer.encode(text));
  }
}

TEST_CASE("a word is not cut where its next letter could move the tokens", "[text]") {
  // The later a pair is in the alphabet, the sooner it merges, so a run of the alphabet pairs up from its end.
  detail::Json file = detail::Json::parse(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"vocab": {"z": 0, "aa": 1}, "merges": []}})");
  const std::string alphabet = "abcdefghijklmnopqrstuvwxyz";
  for (int at = 24; at >= 0; --at) {
    file["model"]["vocab"].update({{alphabet.substr(at, 1), 2 + 2 * at}, {alphabet.substr(at, 2), 3 + 2 * at}});
    file["model"]["merges"].push_back(alphabet.substr(at, 2).insert(1, " "));
  }
  file["model"]["merges"].push_back("a a");
  const Tokenizer tokenizer = tokenizer_from(file);
  const detail::BpeModel& model = tokenizer.pipeline().model;
  CHECK(model.settled_size(std::string(5000, 'a')) == 4992);
  CHECK(model.settled_size(std::string(5000, 'a') + alphabet.substr(1, 20)) == 0);
}

TEST_CASE("threads share a tokenizer", "[text]") {
  const Tokenizer tokenizer = trained_on(mixed_text(3, 5000), {.vocab = 500});
  std::vector<Ids> results(64);
  ThreadPool(4).for_each(64, [&](Index index, int) { results[index] = tokenizer.encode(mixed_text(index, 300)); });
  for (std::size_t index = 0; index < results.size(); ++index) {
    Ids alone;
    TextEncoder(tokenizer).append(mixed_text(index, 300), alone);
    CHECK(results[index] == alone);
  }
}

}  // namespace quern::test::tokenizer
