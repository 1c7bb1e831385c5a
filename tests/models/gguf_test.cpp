// Writing GGUF files and reading them again. The parity tests check both directions against llama.cpp.
#include "quern/models/gguf.hpp"

#include <catch2/generators/catch_generators.hpp>

#include "io/refusal.hpp"
#include "quern/models/gguf/rotary_rows.hpp"
#include "quern/models/gguf/settings.hpp"
#include "quern/models/hugging_face.hpp"
#include "quern/models/source_identity.hpp"
#include "support/families.hpp"
#include "support/temp_dir.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::gguf_models {

const std::vector<TokenId> ids{3, 1, 4};
const DecoderConfig wide{.vocab = 300, .layers = 1, .width = 256, .heads = 4, .ffn = 256, .context = 16};

TEST_CASE("rotary rows are paired as llama.cpp reads them, and back") {
  const auto bytes = [](std::string_view text) { return std::as_bytes(std::span(text)); };
  CHECK(std::ranges::equal(detail::reorder_rotary_rows(bytes("abcdefghijkl"), 12, 6), bytes("adbecfgjhkil")));
  CHECK(std::ranges::equal(detail::reorder_rotary_rows(bytes("adbecfgjhkil"), 12, 6, true), bytes("abcdefghijkl")));
}

TEST_CASE("each family that llama.cpp has comes back from a GGUF file as the same model") {
  const TempDir folder;
  for (const DecoderConfig& config : every_family()) {
    CAPTURE(name_of(config.family));
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    if (detail::info_of(config.family).gguf.architecture.empty()) {
      check_refused([&] { save_gguf(model, folder / "a.gguf", std::nullopt); }, {"llama.cpp has no architecture"});
      continue;
    }
    save_gguf(model, folder / "a.gguf", std::nullopt, {.type = GgufType::f32});
    const auto loaded = load_pretrained<Cpu>(folder / "a.gguf");
    CHECK(same_within_rounding(loaded.logits(ids).to_vector(), model.logits(ids).to_vector()));
    CHECK(loaded.context() == detail::gguf_context(model.config()));
    save_pretrained(loaded, folder / "again");
    CHECK(load_pretrained<Cpu>(folder / "again").logits(ids).to_vector() == loaded.logits(ids).to_vector());
  }
}

TEST_CASE("each type rounds as finely as its bits allow, and runs as it is, in its own size") {
  const TempDir folder;
  const Decoder<Cpu> model = scrambled<Cpu>(wide);
  for (const detail::BlockLayout& layout : detail::block_layouts) {
    CAPTURE(layout.name);
    const GgufOptions options{.type = layout.type, .embeddings = layout.type, .calibrate = false};
    if (layout.has_level_table()) {
      check_refused([&] { save_gguf(model, folder / "a.gguf", std::nullopt, options); }, {"does not write it"});
      continue;
    }
    save_gguf(model, folder / "a.gguf", std::nullopt, options);
    Cpu backend({.threads = 1});
    const auto loaded = load_pretrained(folder / "a.gguf", {.frozen = true, .int8_activations = false}, backend);
    // A tensor is up to three buffers, and the pool pads each by less than 448 bytes.
    const Index padding = std::ssize(model.parameters()) * 3 * 448;
    CHECK(backend.memory().in_use < std::ssize(read_file(folder / "a.gguf")) + padding);

    // A group of normal weights seldom spans more than 6 deviations, and rounding has an error of step / sqrt(12).
    const std::vector<float> exact = model.matrices()[1].dense().to_vector();
    const double step = 6.0 / ((1 << layout.codes.bits()) - 1);
    CHECK(distance(loaded.matrices()[1].dense().to_vector(), exact) < step / std::sqrt(12) * length(exact));

    save_pretrained(loaded, folder / "floats", {}, {.dtype = DType::f32});
    CHECK(same_within_rounding(loaded.logits(ids).to_vector(),
                               load_pretrained<Cpu>(folder / "floats").logits(ids).to_vector()));
  }
}

TEST_CASE("an adapter on a Q4_K_M file has the gradients that it has on the same weights as floats") {
  const TempDir folder;
  save_gguf(scrambled<Cpu>(wide), folder / "a.gguf", std::nullopt, {.type = GgufType::q4_k});
  save_pretrained(load_pretrained<Cpu>(folder / "a.gguf"), folder / "floats", {}, {.dtype = DType::f32});
  const bool int8 = GENERATE(false, true);
  const auto gradients_on = [&](const char* name) {
    auto model =
        load_pretrained<Cpu>(folder / name, {.frozen = true, .int8_activations = false, .int8_training = int8});
    scramble(model.add_adapter({.rank = 2}).parameters());
    return gradients_of(model, {random_batch(2, 16, wide.vocab)});
  };
  const std::vector<float> on_blocks = gradients_on("a.gguf"), on_floats = gradients_on("floats");
  // In int8 both round the same floats. In f32, sums of 256 terms are taken in another order, some 64 times over.
  CHECK(distance(on_blocks, on_floats) <= (int8 ? 0 : 128 * 0x1p-24) * length(on_floats));
}

TEST_CASE("a GGUF file carries the tokenizer, the template, the sampling and the model card") {
  const TempDir folder;
  const std::string text = mixed_text(1, 500);
  for (const Tokenizer& tokenizer :
       {trained_on(text, {.vocab = 290}).with_control_tokens({"<s>"}), tokenizer_from(sentencepiece_json())}) {
    save_pretrained(Decoder<Cpu>(wide), folder / "source", tokenizer.with_chat_template("{{ 1 }}", "<s>"));
    folder.write("source/generation_config.json", R"({"temperature": 0.6, "top_k": 20, "top_p": 0.95})");
    folder.write(
        "source/README.md",
        "---\nlicense: 'mit'\ntags:\n- a\n- b\nlanguage: [en, fr]\nbase_model: org/base\n---\nlicense: none\n");
    const std::filesystem::path path = folder / "caf\xE9.gguf";
    save_gguf(load_pretrained<Cpu>(folder / "source"), path, Tokenizer::load(folder / "source"));

    const Tokenizer again = Tokenizer::load(path);
    const EncodeOptions fully{.allow_special = true, .post_process = true};
    CHECK(again.encode(text, fully) == tokenizer.encode(text, fully));
    CHECK(std::tuple(again.vocab(), again.chat_template(), again.end_of_text()) ==
          std::tuple(tokenizer.vocab(), "{{ 1 }}", tokenizer.find("<s>")));
    CHECK(read_model_source(path).generation_config_json == R"({"temperature":0.6,"top_k":20,"top_p":0.95})");
    const detail::Json keys = detail::GgufFile(path).metadata;
    CHECK(keys["general.name"] == "caf\uFFFD");
    CHECK(keys["general.license"] == "mit");
    CHECK(keys["general.tags"] == detail::Json::array({"a", "b"}));
    CHECK(keys["general.languages"] == detail::Json::array({"en", "fr"}));
    CHECK(keys["general.base_model.0.name"] == "base");
  }
}

TEST_CASE("a GGUF file that is not exactly a supported model is refused by name") {
  const TempDir folder;
  save_gguf(Decoder<Cpu>(wide), folder / "a.gguf", Tokenizer::bytes(), {.type = GgufType::q6_k});
  const std::string whole = read_file(folder / "a.gguf");
  // Overwrites what lies so many bytes after the start of some text.
  const auto refusal = [&](std::string_view after, std::size_t skip, std::string_view bytes, const std::string& cause) {
    std::string changed = whole;
    changed.replace(whole.find(after) + skip, bytes.size(), bytes);
    check_refused([&] { load_pretrained<Cpu>(folder.write("b.gguf", changed)); }, {"b.gguf", cause});
  };
  refusal("general.architecture", 32, "mamba", "general.architecture is \"mamba\", but quern reads llama, qwen2");
  refusal("token_embd.weight", 37, "\x10", "token_embd.weight is IQ2_XXS");
  refusal("blk.0.ffn_up", 6, "x", "no tensor named blk.0.ffn_up.weight");
  refusal("llama.feed_forward_length", 30, "\x02", "is [256,256], but must be [512,256]");
  refusal("output.weight\x02", 0, "x", "no tensor named blk.0.attn_output.weight");
  refusal("dbrx", 0, "jais", "tokenizer.ggml.pre is \"jais\"");
  refusal("dbrx", 3, "\xF8", "tokenizer.ggml.pre is \"dbr\uFFFD\"");
  const detail::GgufFile file(folder / "a.gguf");
  const std::string_view block = detail::as_text(file.bytes_of(file.tensors[0]).first(210));
  refusal(block, 209, "\x7C", "token_embd.weight is not finite: block 0");
  check_refused([&] { save_gguf(load_pretrained<Cpu>(folder / "a.gguf"), folder / "a.gguf", std::nullopt); },
                {"never changes"});
}

}  // namespace quern::test::gguf_models
