// Converting a model's folder, and GGUF's layout. The parity tests run the results in llama.cpp and MLX.
#include "quern/models/convert.hpp"

#include "io/refusal.hpp"
#include "quern/data/inspect.hpp"
#include "quern/models/hugging_face/model_files.hpp"
#include "support/families.hpp"
#include "support/temp_dir.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::conversion {

struct Workspace : TempDir {
  explicit Workspace(const DecoderConfig& config = every_family()[0]) : model(scrambled<Cpu>(config)) {
    save_pretrained(model, path() / "source");
  }
  ConvertResult run(ConvertOptions options) const {
    options.model = path() / (options.model.empty() ? "source" : options.model);
    options.out = path() / options.out;
    return convert<Cpu>(options);
  }
  detail::Json report(const char* name) const {
    return detail::parse_json(inspect(path() / name, {.json = true}), name);
  }

  Decoder<Cpu> model;
};

std::vector<float> logits_of(const Decoder<Cpu>& model) {
  return Op<Cpu>().download<float>(model.logits(std::vector<TokenId>{1, 5, 3}));
}

TEST_CASE("importance finds a loud input, and 4 bits then spare its column") {
  const Decoder<Cpu> model = scrambled<Cpu>(every_family()[0]);
  const Op<Cpu> op;
  std::vector<float> gains(32, 1);
  gains[5] = 100;
  for (const Parameter<Cpu>& parameter : model.parameters()) {
    if (parameter.name() == "model.layers.0.input_layernorm.weight") parameter.assign(op.upload(gains, {32}));
  }
  const WeightMatrix<Cpu>& matrix = *model.find_matrix("model.layers.0.self_attn.q_proj");
  const detail::Importance importance = detail::measure_importance(model);
  CHECK(importance.size() == model.matrices().size() - 1);  // all but the embedding
  CHECK(importance.at(matrix.name())[5] > 31);              // nearly all of the 32 columns' sum
  for (const QuantizationScheme scheme : {QuantizationScheme::symmetric, QuantizationScheme::affine}) {
    const auto column_error = [&](const detail::Importance& given) {
      const auto rounded =
          detail::MatrixAccess<Cpu>::quantized_as(matrix, {.layers = {4, 32, scheme}, .importance = given});
      return length(op.download<float>(op.slice(op.dequantize_weights(rounded) - matrix.dense(), 1, 5, 1)));
    };
    CHECK(column_error(importance) < column_error({}));
  }
  check_refused([&] { op.quantize_weights(matrix.dense(), {4, 32}, op.zeros({32})); }, {"importance", "positive"});
}

TEST_CASE("quantize gives the model that convert writes, and calibrates unless told not to") {
  const Workspace here;
  const auto quantized = [&](const QuantizeOptions& options) {
    Decoder<Cpu> model = load_pretrained<Cpu>(here / "source");
    quantize(model, options);
    return logits_of(model);
  };
  here.run({.out = "q4", .bits = 4});
  const std::vector<float> converted = logits_of(load_pretrained<Cpu>(here / "q4"));
  CHECK(quantized({.bits = 4}) == converted);
  CHECK(quantized({.bits = 4, .calibrate = false}) != converted);
  CHECK(quantized({.bits = 4, .calibration = {{1, 2, 3}}}) != converted);

  Decoder<Cpu> model = here.model;
  const std::vector<float> before = logits_of(model);
  check_refused([&] { quantize(model, {.bits = 3}); }, {"8 or 4 bits, not 3"});
  check_refused([&] { quantize(model, {.bits = 4, .calibration = {{1, 11}}}); }, {"calibration", "is 11"});
  CHECK(logits_of(model) == before);

  save_gguf(model, here / "a.gguf", std::nullopt, {.type = GgufType::q4_0, .name = "m"});
  save_gguf(model, here / "b.gguf", std::nullopt, {.type = GgufType::q4_0, .calibrate = false, .name = "m"});
  CHECK(read_file(here / "a.gguf") != read_file(here / "b.gguf"));
}

TEST_CASE("every family converts, and keeps its number of parameters") {
  for (const DecoderConfig& config : every_family()) {
    const Workspace here(config);
    CHECK(here.run({.out = "q4", .bits = 4, .embedding_bits = 8}).warnings.size() ==
          (config.window > 0 ? 1U : 0U) + (config.architecture().head.cap != 0 ? 1U : 0U));
    CHECK(here.report("q4")["parameters"] == config.weights());
  }
}

TEST_CASE("convert says how much quantizing has changed the model") {
  const Workspace here;
  const ModelChange at_8 = here.run({.out = "q8", .bits = 8}).change.value_or(ModelChange{});
  const ModelChange at_4 = here.run({.out = "q4.gguf", .bits = 4}).change.value_or(ModelChange{});
  CHECK(at_8.tokens == 40);
  CHECK((at_8.divergence > 0 && at_4.divergence > at_8.divergence));
  CHECK_FALSE(here.run({.out = "copy"}).change);
  // (1/2, 1/2) against (1/4, 3/4), and then two that are the same.
  const ModelChange known =
      detail::compare_logits(std::vector{0.0F, 0.0F, 1.0F, 2.0F}, std::vector{0.0F, std::log(3.0F), 5.0F, 6.0F}, 2);
  CHECK_THAT(known.divergence, WithinAbs(std::log(4.0 / 3) / 4, 0x1p-22));
  CHECK(known.agreement == 0.5);
}

TEST_CASE("an adapter merged into a 4-bit base stays in floating point unless asked") {
  const Workspace here;
  here.run({.out = "q4", .bits = 4});
  Decoder<Cpu> base = load_pretrained<Cpu>(here / "q4", {.int8_activations = false});
  const Adapter<Cpu> adapter = base.add_adapter({.rank = 2});
  std::vector<Parameter<Cpu>> trained = base.parameters();
  std::erase_if(trained, [](const auto& parameter) { return parameter.frozen(); });
  scramble(trained);
  save_adapter(adapter, here / "adapter");
  CHECK(here.report("adapter")["kind"] == "adapter");

  here.run({.model = "q4", .out = "merged", .adapter = here / "adapter"});
  CHECK(here.report("merged")["dtype"] == "F32");
  CHECK(same_within_rounding(logits_of(load_pretrained<Cpu>(here / "merged")), logits_of(base)));
  CHECK(here.run({.model = "q4", .out = "again", .adapter = here / "adapter", .bits = 8}).warnings.size() == 1);
  CHECK(read_model_source(here / "again").quantization->bits == 8);
}

TEST_CASE("convert loses nothing but an earlier result, and leaves nothing partial") {
  const Workspace here;
  here.write("notes/a.txt", "mine");
  here.run({.out = "copy/"});
  here.run({.out = "a.gguf"});
  const std::string earlier = read_file(here / "a.gguf");
  const auto refused = [&](const ConvertOptions& options, const std::string& cause) {
    check_refused([&] { here.run(options); }, {cause});
  };
  refused({.out = "source/../source", .overwrite = true}, "never changes");
  refused({.out = ".", .overwrite = true}, "never changes");
  refused({.out = "notes", .overwrite = true}, "not a model's folder");
  refused({.out = "notes/a.txt", .format = ModelFormat::gguf}, "not a GGUF file");
  refused({.out = "copy"}, "`overwrite`");
  refused({.out = "new", .group = 32}, "`bits`");
  refused({.out = "new.gguf", .bits = 4, .group = 64}, "their own groups");
  refused({.out = "new", .gguf_type = GgufType::q4_k}, "only a GGUF file");
  refused({.out = "new", .bits = 4, .group = 128}, "embed_tokens.weight");
  const auto interrupt = [](Index done, Index total) { detail::require(2 * done < total, "interrupted"); };
  refused({.out = "a.gguf", .bits = 8, .on_progress = interrupt}, "interrupted");
  refused({.out = "copy", .bits = 8, .overwrite = true, .on_progress = interrupt}, "interrupted");
  CHECK(detail::list_folder(here.path()).size() == 4);
  CHECK(read_file(here / "a.gguf") == earlier);
  CHECK(logits_of(load_pretrained<Cpu>(here / "copy")) == logits_of(here.model));

  for (const char* name : {"copy/model.gguf", "copy/additional_chat_templates/notes.md"}) {
    here.write(name, "mine");
    refused({.out = "copy", .overwrite = true}, std::string(name) + " is no part of the model");
    std::filesystem::remove(here / name);
  }
  here.write("copy/.1-0" + std::string(detail::partial_suffix), "of a save that was killed");
  here.run({.out = "copy", .dtype = DType::bf16, .overwrite = true});
  CHECK(read_model_source(here / "copy").dtype == DType::bf16);

  const auto kept = here.write("copy/notes.md", "mine");
  std::filesystem::create_directory_symlink(here / "copy", here / "link");
  detail::remove_model_files(here / "link");
  CHECK((!detail::is_link(here / "link") && read_model_source(here / "copy").dtype == DType::bf16));
  detail::remove_model_files(here / "copy");
  CHECK(detail::list_folder(here / "copy") == std::vector{kept});
}

const DecoderConfig with_room_for_bytes{.vocab = 300, .layers = 1, .width = 32, .heads = 2, .context = 8};

TEST_CASE("a merged model stops where its adapter's chat format ends a turn") {
  const Workspace here(with_room_for_bytes);
  const ChatFormat format = ChatFormat::named("chatml", Tokenizer::bytes().with_control_tokens({"<|endoftext|>"}));
  // as in Qwen's base models
  const Tokenizer tokenizer =
      format.tokenizer().with_chat_template(format.tokenizer().chat_template(), "<|endoftext|>");
  Decoder<Cpu> base = load_pretrained<Cpu>(here / "source");
  save_adapter(base.add_adapter({.rank = 2}), here / "adapter");
  tokenizer.save(here / "adapter");
  here.run({.out = "merged", .adapter = here / "adapter"});
  CHECK(read_model_source(here / "merged").stop_ids == Ids{256, tokenizer.find("<|im_end|>").value_or(-1)});
  here.run({.out = "merged.gguf", .adapter = here / "adapter"});
  CHECK(detail::GgufFile(here / "merged.gguf").metadata["tokenizer.ggml.eot_token_id"] ==
        tokenizer.find("<|im_end|>").value_or(-1));

  tokenizer.with_chat_template("{{ 1 }}", "<|endoftext|>").save(here / "adapter");
  here.run({.out = "unknown", .adapter = here / "adapter"});
  CHECK(read_model_source(here / "unknown").stop_ids == Ids{256});
}

TEST_CASE("named chat templates are kept in a folder, by a saved tokenizer and in GGUF") {
  const Workspace here(with_room_for_bytes);
  Tokenizer::bytes().save(here / "source");
  here.write("source/chat_template.jinja", "plain");
  here.write("source/additional_chat_templates/tool-use.jinja", "tools");
  const std::map<std::string, std::string> both{{"default", "plain"}, {"tool-use", "tools"}};
  here.run({.model = "source/", .out = "copy"});
  here.run({.out = "copy", .overwrite = true});
  CHECK(Tokenizer::load(here / "copy").chat_templates() == both);
  Tokenizer::load(here / "copy").save(here / "saved");
  CHECK(Tokenizer::load(here / "saved").chat_templates() == both);
  Tokenizer::bytes().save(here / "copy");
  CHECK(Tokenizer::load(here / "copy").chat_templates().empty());

  std::filesystem::create_directory_symlink(here / "source/additional_chat_templates",
                                            here / "saved/additional_chat_templates");
  Tokenizer::bytes().save(here / "saved");
  CHECK(Tokenizer::load(here / "saved").chat_templates().empty());
  CHECK(Tokenizer::load(here / "source").chat_templates() == both);
  Tokenizer::bytes().with_chat_template("plain", "a").save(here / "saved");
  here.write("saved/additional_chat_templates/tool-use.jinja", "tools");
  CHECK(Tokenizer::load(here / "saved").chat_templates() == both);

  here.run({.out = "from-Phi3.gguf"});
  const detail::Json keys = detail::GgufFile(here / "from-Phi3.gguf").metadata;
  CHECK(keys["tokenizer.chat_template"] == "plain");
  CHECK(keys["tokenizer.chat_template.tool_use"] == "tools");
  CHECK(keys["tokenizer.chat_templates"] == detail::Json::array({"tool_use"}));
  CHECK(keys["general.name"] == "model");
}

TEST_CASE("convert warns of what llama.cpp tokenizes differently in some texts") {
  const Workspace here(with_room_for_bytes);
  const auto warnings = [&](const detail::Json& file) {
    tokenizer_from(file).save(here / "source");
    std::string all;
    for (const std::string& warning : here.run({.out = "a.gguf"}).warnings) all += warning;
    return all;
  };
  detail::Json file = sentencepiece_json();
  CHECK(warnings(file).empty());
  for (const char* flag : {"lstrip", "rstrip", "single_word", "normalized"}) {
    detail::Json flagged = file;
    flagged["added_tokens"][2][flag] = true;
    CHECK_THAT(warnings(flagged), ContainsSubstring("other ids around </s>"));
  }
  file.erase("normalizer");
  file["pre_tokenizer"] = {{"type", "Metaspace"}, {"replacement", "▁"}, {"split", true}};
  CHECK(warnings(file).empty());
  file["model"]["vocab"]["▁▁"] = 264;
  file["model"]["merges"].push_back(detail::Json::array({"▁", "▁"}));
  CHECK_THAT(warnings(file), ContainsSubstring("merges across spaces"));
  file["pre_tokenizer"]["split"] = false;
  CHECK(warnings(file).empty());
}

TEST_CASE("what llama.cpp would run differently is refused") {
  const TempDir folder;
  DecoderConfig config = every_family()[4];
  const Tokenizer unsplit = Tokenizer::from_json(R"({"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}})");
  check_refused([&] { save_gguf(Decoder<Cpu>(config), folder / "a", unsplit); }, {"llama.cpp has no tokenizer"});
  check_refused([&] { save_gguf(Decoder<Cpu>(config), folder / "a", Tokenizer::bytes()); }, {"256 ids", "only 11"});
  config.attention_bias = true;
  check_refused([&] { save_gguf(Decoder<Cpu>(config), folder / "a", std::nullopt); }, {"attention_bias"});
}

}  // namespace quern::test::conversion
