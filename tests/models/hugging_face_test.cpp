#include "quern/models/hugging_face.hpp"

#include "support/families.hpp"
#include "support/temp_dir.hpp"

namespace quern::test::hugging_face {

const std::vector<TokenId> ids{3, 1, 4, 1, 5, 8, 2, 6};

void patch(const std::filesystem::path& file, const char* changes) {
  detail::Json json = detail::read_json(file);
  json.merge_patch(detail::parse_json(changes, "patch"));
  write_file(file, json.dump());
}

/// Writes the file again with each tensor under the names that `rename` gives it.
template <class Rename>
void rename_tensors(const std::filesystem::path& path, const Rename& rename) {
  const SafetensorsReader file(path);
  SafetensorsWriter renamed;
  for (const std::string& name : file.names()) {
    const StoredTensor tensor = file.tensor(name);
    for (const std::string& to : rename(name)) renamed.add(to, tensor.dtype, tensor.shape, tensor.bytes);
  }
  renamed.save(path);
}

TEST_CASE("a saved model of each family loads with the same configuration and weights, from one file or many") {
  const TempDir folder;  // One for all, so that each save replaces another layout.
  for (const DecoderConfig& config : every_family()) {
    const Decoder<Cpu> model = scrambled<Cpu>(config);
    for (const Index shard_bytes : {Index{9000}, Index{1} << 30}) {
      save_pretrained(model, folder.path(), {}, {.shard_bytes = shard_bytes});
      CHECK(std::filesystem::exists(folder / "model.safetensors") == (shard_bytes > 9000));
      CHECK(std::filesystem::exists(folder / "model.safetensors.index.json") == (shard_bytes == 9000));
      const auto loaded = load_pretrained<Cpu>(folder.path());
      CHECK(loaded.config() == model.config());
      CHECK((all_weights(loaded.parameters()) == all_weights(model.parameters())));
    }
    CHECK(SafetensorsReader(folder / "model.safetensors").contains("lm_head.weight") != config.tie_embeddings);
  }
}

TEST_CASE("saving keeps the source's type, settings and tokenizer, even if its folder is gone") {
  const TempDir folder;
  save_pretrained(Decoder<Cpu>(tiny_decoder), folder / "a", Tokenizer::bytes(), {.dtype = DType::bf16});
  patch(folder / "a/config.json", R"({"pad_token_id": 7})");
  folder.write("a/generation_config.json", R"({"eos_token_id": [2, 5], "temperature": 0.6})");
  folder.write("a/chat_template.jinja", "template");
  const auto model = load_pretrained<Cpu>(folder / "a");
  CHECK(model.stop_ids() == std::vector<TokenId>{2, 5});
  CHECK_THROWS_WITH(save_pretrained(model, folder / "a/../a"), ContainsSubstring("never changes"));
  const std::string weights = read_file(folder / "a/model.safetensors");
  std::filesystem::remove_all(folder / "a");

  save_pretrained(model, folder / "b", {}, {.stop_ids = {5, 9}});
  CHECK((read_file(folder / "b/model.safetensors") == weights));
  CHECK(Tokenizer::load(folder / "b").chat_template() == "template");
  CHECK(detail::read_json(folder / "b/config.json")["pad_token_id"] == 7);
  CHECK(detail::read_json(folder / "b/generation_config.json")["temperature"] == 0.6);
  CHECK(read_model_source(folder / "b").stop_ids == std::vector<TokenId>{2, 5, 9});
  CHECK(read_model_source(folder / "b").fingerprint == model.source()->fingerprint);
  patch(folder / "b/config.json", R"({"rope_theta": 5})");
  CHECK(read_model_source(folder / "b").fingerprint != model.source()->fingerprint);
}

TEST_CASE("a weight too large for f16 is not saved as infinity") {
  const TempDir folder;
  const Decoder<Cpu> model(tiny_decoder);
  model.parameters()[1].assign(Op<Cpu>().full({16}, 7e4));
  CHECK_THROWS_WITH(save_pretrained(model, folder.path(), {}, {.dtype = DType::f16}),
                    ContainsSubstring("input_layernorm.weight has a weight too large"));
}

TEST_CASE("a frozen 16-bit model holds nothing but its 16-bit weights") {
  const TempDir folder;
  const DecoderConfig config{.vocab = 512, .layers = 2, .width = 128};
  save_pretrained(Decoder<Cpu>(config), folder.path(), {}, {.dtype = DType::bf16});
  Cpu backend({.threads = 1});
  const auto model = load_pretrained(folder.path(), {.precision = DType::bf16, .frozen = true}, backend);
  // Buffers are padded, but there is no room for a second copy of even the smallest matrix.
  CHECK(static_cast<double>(backend.memory().peak) < 2 * (config.weights() + 128 * 128));
  CHECK_FALSE(model.logits(ids).is_tracked());
}

TEST_CASE("other spellings of the same tensors load alike") {
  const TempDir folder;
  const Decoder<Cpu> model = scrambled<Cpu>(every_family().back());
  using Names = std::vector<std::string>;
  const auto loads_alike = [&](const auto& rename) {
    save_pretrained(model, folder.path());
    rename_tensors(folder / "model.safetensors", rename);
    return load_pretrained<Cpu>(folder.path()).logits(ids).to_vector() == model.logits(ids).to_vector();
  };
  const std::string embedding = "transformer.wte.weight";
  CHECK(loads_alike([](const std::string& name) { return Names{name.substr(name.find('.') + 1)}; }));
  CHECK(loads_alike([&](const std::string& name) { return Names{name == embedding ? "lm_head.weight" : name}; }));
  CHECK(loads_alike(
      [&](const std::string& name) { return name == embedding ? Names{name, "lm_head.weight"} : Names{name}; }));
  CHECK_THROWS_WITH(loads_alike([](const std::string& name) {
                      return name.ends_with("wpe.weight") ? Names{name, "lm_head.weight"} : Names{name};
                    }),
                    ContainsSubstring("lm_head.weight is f32[40, 32], but must be f32[11, 32]"));
}

TEST_CASE("new rows of a grown embedding and head are the mean of the old, or copies of one") {
  const TempDir folder;
  const Decoder<Cpu> model(tiny_decoder);
  save_pretrained(model, folder / "a");
  save_pretrained(load_pretrained<Cpu>(folder / "a", {.new_ids = {11, 2}}), folder / "b");
  const std::vector<float> before = model.next_logits(ids).to_vector();
  const std::vector<float> after = load_pretrained<Cpu>(folder / "b").next_logits(ids).to_vector();
  REQUIRE(after.size() == 13);
  // Each is a sum of 16 products below 0.1.
  for (int id = 0; id < 11; ++id) CHECK_THAT(after[id], WithinAbs(before[id], 16 * 0x1p-24));
  CHECK_THAT(after[12], WithinAbs(std::accumulate(before.begin(), before.end(), 0.0) / 11, 16 * 0x1p-24));
  const auto copied = load_pretrained<Cpu>(folder / "a", {.new_ids = {9, 1, 4}});  // a spare row
  CHECK(copied.vocab() == 11);
  CHECK_THAT(copied.next_logits(ids).to_vector()[9], WithinAbs(before[4], 16 * 0x1p-24));
}

TEST_CASE("a quantized model of each family loads as it was saved") {
  const TempDir folder;
  for (const DecoderConfig& config : every_family()) {
    const ModelQuantization how{{4, 32, QuantizationScheme::affine, DType::f16}, QuantizationFormat{8, 32}};
    Decoder<Cpu> model = scrambled<Cpu>(config);
    save_pretrained(model, folder / "floats");
    save_pretrained(model, folder / "on-saving", {}, {.quantization = how});
    model.apply_quantization(how);
    save_pretrained(model, folder / "before");
    CHECK((read_file(folder / "before/model.safetensors") == read_file(folder / "on-saving/model.safetensors")));
    const auto loaded = load_pretrained<Cpu>(folder / "before");
    CHECK_FALSE(loaded.matrices()[0].quantized().offsets);
    CHECK(loaded.matrices()[1].quantized().offsets);
    CHECK(loaded.logits(ids).to_vector() == model.logits(ids).to_vector());
    CHECK(load_pretrained<Cpu>(folder / "floats", {.quantization = how}).logits(ids).to_vector() ==
          model.logits(ids).to_vector());
    save_pretrained(loaded, folder / "expanded", {}, {.dequantize = true});
    CHECK(load_pretrained<Cpu>(folder / "expanded").matrices()[1].dense().to_vector() ==
          model.matrices()[1].dense().to_vector());
  }
}

TEST_CASE("groups that do not divide a width are refused by tensor name, and nothing changes") {
  Decoder<Cpu> model({.vocab = 5, .layers = 1, .width = 128, .ffn = 576});
  CHECK_THROWS_WITH(model.apply_quantization({{.group = 128}}),
                    ContainsSubstring("model.layers.0.mlp.down_proj.weight") && ContainsSubstring("32 or 64"));
  CHECK(count_weights(model.parameters()) == model.config().weights());
}

TEST_CASE("a folder that is not exactly a supported model is refused by name") {
  const TempDir folder;
  DecoderConfig config = tiny_decoder;
  config.tie_embeddings = true;
  const auto refusal = [&](const char* changes, const char* words, const char* file = "config.json") {
    save_pretrained(Decoder<Cpu>(config), folder.path(), {}, {.shard_bytes = 9000});
    patch(folder / file, changes);
    CHECK_THROWS_WITH(load_pretrained<Cpu>(folder.path()),
                      ContainsSubstring(words) && ContainsSubstring(folder.path()));
  };
  refusal(R"({"tie_word_embeddings": false})", "no tensor named lm_head.weight");
  refusal(R"({"model_type": "gpt_neox"})", "model_type is \"gpt_neox\"");
  refusal(R"({"rope_scaling": {"rope_type": "proportional"}})", "rope_scaling.rope_type is \"proportional\"");
  refusal(R"({"rope_scaling": {"rope_type": "longrope", "short_mscale": 1.2}})", "rope_scaling.short_mscale is 1.2");
  refusal(R"({"model_type": "gemma3_text", "attn_logit_softcapping": 50})", "attn_logit_softcapping is 50");
  refusal(R"({"model_type": "granitemoehybrid", "num_local_experts": 0, "layer_types": ["attention", "mamba"]})",
          "layer_types[1] is \"mamba\"");
  refusal(R"({"model_type": "granitemoehybrid", "num_local_experts": 8, "layer_types": []})", "num_local_experts is 8");
  refusal(R"({"rope_scaling": {"type": "llama3", "factor": 4}})", "rope_scaling.low_freq_factor is missing");
  refusal(R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor is 0.5");
  refusal(R"({"rope_traditional": true})", "rope_traditional is true");
  refusal(R"({"hidden_act": "gelu"})", "hidden_act is \"gelu\"");
  refusal(R"({"attention_bias": true})", "no tensor named model.layers.0.self_attn.q_proj.bias");
  refusal(R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types[1] is \"sliding_attention\"");
  refusal(R"({"quantization_config": {"quant_method": "gptq"}})", "gptq");
  refusal(R"({"quantization": {"bits": 3, "group_size": 64}})", "quantization.bits is 3");
  refusal(R"({"num_hidden_layers": 1})", "has no place");
  refusal(R"({"vocab_size": 2000000000})", "is f32[11, 16], but must be f32[2000000000, 16]");
  refusal(R"({"hidden_size": null})", "hidden_size is missing");
  refusal(R"({"num_key_value_heads": 3})", "cannot be shared out evenly");
  refusal(R"({"eos_token_id": "two"})", "eos_token_id must be a list", "generation_config.json");
  refusal(R"({"weight_map": {"model.norm.weight": "../x"}})", "beside the index", "model.safetensors.index.json");
  refusal(R"({"weight_map": {"model.norm.weight": "gone"}})", "gone", "model.safetensors.index.json");
  config = every_family().back();
  refusal(R"({"activation_function": "gelu"})", "activation_function is \"gelu\"");
  refusal(R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx is true");
}

TEST_CASE("an adapter loads as it was saved, and one that quern cannot apply exactly is refused") {
  const TempDir folder;
  Decoder<Cpu> model = scrambled<Cpu>(every_family()[0]);
  Adapter<Cpu> adapter = model.add_adapter({.rank = 3, .alpha = 5, .targets = {"lm_head", "up_proj"}});
  adapter.updates.merge(model.add_adapter({.rank = 2, .targets = {"1.self_attn.q_proj"}}).updates);
  scramble(adapter.parameters());
  model.attach(adapter);
  const std::vector<float> adapted = model.logits(ids).to_vector();
  save_adapter(adapter, folder.path());
  patch(folder / "adapter_config.json", R"({"unsloth_training_method": "qlora"})");
  model.detach();
  model.attach(load_adapter(model, folder.path()));
  CHECK(model.logits(ids).to_vector() == adapted);

  CHECK_THROWS_WITH(load_adapter(Decoder<Cpu>(tiny_decoder), folder.path()),
                    ContainsSubstring("up_proj.lora_A.weight is f32[3, 32], but must be"));
  CHECK_THROWS_WITH(load_adapter(Decoder<Cpu>(every_family().back()), folder.path()),
                    ContainsSubstring("not LoRA for a linear layer"));
  for (const auto& [changes, words] :
       {std::pair(R"({"use_dora": true})", "use_dora is true"),
        {R"({"modules_to_save": ["norm"]})", "modules_to_save"},
        {R"({"init_lora_weights": "pissa"})", "pissa"},
        {R"({"peft_type": "IA3"})", "IA3"},
        {R"({"alpha_pattern": {"^model.*": 1}})", "regular expression"},
        {R"({"target_modules": ["up_proj"]})", "does not name model.layers.1.self_attn.q_proj"},
        {R"({"exclude_modules": ["up_proj"]})", "names model.layers.0.mlp.up_proj"},
        {R"({"target_modules": ["lm_head", "up_proj", "q_proj"], "layers_to_transform": [0]})",
         "leaves out model.layers.1."},
        {R"({"r": 4})", "but must be f32[4, 32]"}}) {
    save_adapter(adapter, folder.path());
    patch(folder / "adapter_config.json", changes);
    CHECK_THROWS_WITH(load_adapter(model, folder.path()), ContainsSubstring(words) && ContainsSubstring(folder.path()));
  }
}

TEST_CASE("an adapter merged into a 4-bit base is saved as floats unless asked") {
  const TempDir folder;
  Decoder<Cpu> model = scrambled<Cpu>(every_family()[0], {.int8_activations = false});
  model.apply_quantization({{4, 32}});
  scramble(model.add_adapter().parameters());
  save_pretrained(model, folder / "floats");
  CHECK_FALSE(read_model_source(folder / "floats").quantization);
  CHECK(same_within_rounding(load_pretrained<Cpu>(folder / "floats").logits(ids).to_vector(),
                             model.logits(ids).to_vector()));
  save_pretrained(model, folder / "codes", {}, {.quantization = ModelQuantization{{4, 32}}});
  CHECK(read_model_source(folder / "codes").quantization);
}

}  // namespace quern::test::hugging_face
