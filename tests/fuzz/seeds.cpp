// The inputs that fuzzing starts from, written by the library's own writers where it has them.
#include <algorithm>
#include <set>

#include "fuzz/targets.hpp"
#include "quern/data/prepare/record.hpp"
#include "quern/data/shards/shard_writer.hpp"
#include "quern/io/gguf.hpp"
#include "quern/io/safetensors.hpp"
#include "quern/models/gguf/export.hpp"
#include "quern/text/chat_format.hpp"
#include "quern/text/unicode/strings.hpp"
#include "text/small_tokenizers.hpp"

namespace quern::test::fuzz {
namespace seeds {

using Texts = std::vector<std::string>;

std::string files(const Texts& contents) {
  std::string input;
  for (const std::string& content : contents) input.append(content).append(separator);
  return input.substr(0, input.size() - separator.size());
}

std::string shard(const TempDir& folder, ShardFormat format, IdType dtype) {
  write_shard(folder / "a.bin", Ids{100, 99, 0, 27, 18, 101}, {format, dtype});
  return read_file(folder / "a.bin");
}

Seeds shards(const TempDir& folder) {
  using enum ShardFormat;
  detail::write_record(folder.path(), {.complete = true, .shards = {{"a.bin", 6}}, .format = raw, .vocab = 256});
  Texts inputs{files({shard(folder, raw, IdType::uint16), "", read_file(folder / detail::record_name)}),
               shard(folder, llmc, IdType::uint16), shard(folder, llmc, IdType::uint32)};
  for (const IdType dtype : {IdType::uint16, IdType::int64}) {
    const std::string ids = shard(folder, megatron, dtype);
    inputs.push_back(files({ids, read_file(folder / "a.idx")}));
  }
  return {inputs, {"\"llmc\"", "\"megatron\"", "\"uint32\"", "\"..\"", "\"*\"", "PAR1", "GGUF", "ustar"}};
}

Seeds npy(const TempDir& folder) {
  using std::string_literals::operator""s;
  return {{shard(folder, ShardFormat::npy, IdType::uint16), shard(folder, ShardFormat::npy, IdType::int64),
           "\x93NUMPY\2\0\x3B\0\0\0{'shape': (2L, 2), \"descr\": '|u1', 'fortran_order': False}\nabcd"s},
          {"True", "'>i4'", "'<u8'", "'<f4'", "[(", "L,", "(0, "}};
}

Seeds safetensors(const TempDir& folder) {
  SafetensorsWriter writer;
  writer.add("w", DType::bf16, {2, 3}, [](std::span<std::byte>) {});
  writer.add("empty", DType::boolean, {0}, [](std::span<std::byte>) {});
  writer.save(folder / "a");
  detail::GgufWriter gguf;
  gguf.set("general.alignment", std::uint32_t{32});
  gguf.set("names", Texts{"a", "b"});
  gguf.add("w", GgufType::q4_0, {1, 32}, [] { return std::vector<std::byte>(18); });
  gguf.save(folder / "b");
  const std::string lines =
      R"({"__metadata__": {"a": "b"}, "u": {"dtype": "U8", "shape": [2, 1], "data_offsets": [0, 2]},)"
      R"( "v": {"dtype": "F32", "shape": [], "data_offsets": [2, 6]}})"
      "\nuuvvvv";
  const std::string index = R"({"weight_map": {"w": "b.safetensors", "u": "a.safetensors"}})";
  return {{read_file(folder / "a"), lines, files({lines, read_file(folder / "a"), index}),
           files({"", "", "", read_file(folder / "b")})},
          {"\"F4\"", "\"I64\"", "\"F6_E2M3\"", "\"..\"", "../"}};
}

Seeds tokenizer(const TempDir& folder) {
  const std::string text = mixed_text(1, 80), roles = R"({"pad_token": {"content": "a"}, "bos_token": "b"})";
  trained_on(text, {.vocab = 266}).save(folder.path());
  const std::string staged = R"({"normalizer": {"type": "NFC"}, "decoder": {"type": "Metaspace", "replacement": "_"},
    "added_tokens": [{"id": 7, "content": "<s>", "special": true, "rstrip": true, "lstrip": false},
                     {"id": 8, "content": "the", "single_word": true, "normalized": true}],
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
                      {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first", "split": false}]},
    "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 7], "sep": ["<s>", 7]},
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "_": 3, "_ab": 4, "?": 5, "1": 6}, "merges": ["a b", "_ ab"],
              "unk_token": "?", "fuse_unk": true, "ignore_merges": false}})";
  detail::Json few_bytes = sentencepiece_json(), byte_level = tiny_json();
  for (int byte = 8; byte < 256; ++byte) few_bytes["model"]["vocab"].erase(detail::fallback_spelling(byte));
  byte_level["pre_tokenizer"] = {{"type", "ByteLevel"}, {"add_prefix_space", true}, {"use_regex", true}};
  const std::string listed =
      R"({"added_tokens_decoder": {"3": {"content": "</s>", "special": true}}, "eos_token": "</s>"})";
  detail::Json expression = tiny_json();
  expression["pre_tokenizer"] = detail::Json::parse(R"json({"type": "Sequence", "pretokenizers": [
    {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(?i:'s|k)|[^\\r\\p{Lu}a-c]{1,3}?b++|\\s+(?!\\S)|\\d*a$"}},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})json");
  return {{files({expression.dump(), text}),
           files({read_file(folder / "tokenizer.json"), text, read_file(folder / "tokenizer_config.json")}),
           files({sentencepiece_json().dump(), text}), files({few_bytes.dump(), text}), files({staged, text + "a"}),
           files({byte_level.dump(), text, listed, roles})},
          {"\"never\"", "\"always\"", "\"Removed\"", "\"dropout\"", "\"#version\"", "e\u0301", "\u1100\u1161"}};
}

Seeds config(const TempDir&) {
  const std::string sizes = R"("vocab_size": 1, "num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2,
    "num_key_value_heads": 1, "intermediate_size": 8, "eos_token_id": [0], "tie_word_embeddings": true})";
  const std::string weights = R"({"lm_head.weight": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]}})"
                              "\nww";
  const auto model = [&](const std::string& json) { return files({"", json, R"({"eos_token_id": 0})", weights}); };
  return {
      {files(
           {R"({"peft_type": "LORA", "trainable_token_indices": {"lm_head": [1]}, "r": 4, "lora_alpha": 8.5, "use_rslora": true, "bias": "none",
             "target_modules": ["up_proj"], "rank_pattern": {"mlp.up_proj": 2}, "alpha_pattern": {"up_proj": 3}})"}),
       model(R"({"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_scaling": {"rope_type": "llama3",
             "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}, )" +
             sizes),
       model(R"({"model_type": "qwen3", "use_sliding_window": true, "sliding_window": 4, "head_dim": 4,
             "layer_types": ["full_attention", "sliding_attention"],
             "quantization": {"bits": 4, "group_size": 32, "lm_head": {"bits": 8, "group_size": 64}}, )" +
             sizes),
       model(R"({"model_type": "phi3", "partial_rotary_factor": 0.5, "sliding_window": 4,
             "rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [2.5]}, )" +
             sizes),
       model(R"({"model_type": "gemma3", "text_config": {"sliding_window_pattern": 2, "rope_parameters":
             {"full_attention": {"rope_type": "yarn", "factor": 2}}, )" +
             sizes + "}"),
       model(R"({"model_type": "lfm2", "full_attn_idxs": [1], "block_ffn_dim_multiplier": 1.5, "conv_L_cache": 2, )" +
             sizes),
       model(R"({"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 2, )" + sizes),
       model(R"({"model_type": "qwen3_moe", "num_experts": 9, "mlp_only_layers": [0], "decoder_sparse_step": 2, )" +
             sizes),
       model(R"({"model_type": "gemma4_text", "vocab_size_per_layer_input": 1, "num_kv_shared_layers": 0,
             "per_layer_config": {"1": {"head_dim": 4}}, "enable_moe_block": true, "num_experts": 2, "top_k_experts": 1,
             "moe_intermediate_size": 4, )" +
             sizes),
       model(R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "layer_norm_epsilon": 1e-5})")},
      {"\"ministral3\"", "\"olmo3\"", "\"smollm3\"", "\"granitemoehybrid\"", "\"nanochat\"", "\"dynamic\"",
       "\"mistral\"", "\"qwen2\"", "\"max_window_layers\"", "\"rope_parameters\"", "\"rope_theta\""}};
}

Seeds chat_template(const TempDir&) {
  // The rest of the language, in a template that still writes ChatML.
  const std::string features = R"({#- note #}{% macro f(a, b=2) %}{{ a * b // 3 % 2 }}{% endmacro %}
{%- set ns = namespace(x=[1, {'k': "\u00e9"}]) %}{% set unused %}{{ f(1) ~ strftime_now('%Y') }}
{% for k, v in messages[0].items() if k is string %}{% set ns.x = ns.x + [v[::-1] | trim] %}{{ loop.index0 }}
{% if not loop.last and k in 'role' %}{% continue %}{% elif v.split('e') | length > 9 %}{% break %}{% endif %}{% endfor %}
{{ range(1, 4) | join(',') | replace(',', '') if tools is none else messages | selectattr('role', 'eq', 'user') }}
{% endset %})";
  const std::string tools =
      R"({{ tools | tojson(indent=1) if tools }}{% for m in messages %}<|im_start|>{{ m.role | title }}
{% generation %}{{ m.thinking | indent }}{{ m.content }}{% for c in m.tool_calls | map(attribute='function') %}{{ '%s' % c.name }}
{{ c.arguments | dictsort }}{% endfor %}{% endgeneration %}<|im_end|>{% endfor %}{{ '<think>' if add_generation_prompt }})";
  const std::string reply =
      R"(<think>a</think><tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call><function=f>)"
      R"(<parameter=x>1</parameter></function></tool_call><tool_call>[a.f(x=[1, {'a': null}])]</tool_call>)";
  return {{ChatMlFormat{.reasoning = ChatMlFormat::Reasoning::opened_by_prompt}.jinja(), Llama3Format().jinja(),
           MistralFormat{.system_last = true}.jinja(), PlainFormat().jinja(), features + ChatMlFormat().jinja(),
           files({tools, reply})},
          {"{{ ",
           " }}",
           "{% ",
           " %}",
           "|default(1)",
           "|reverse",
           "|list",
           "|first",
           "|sort",
           "|unique",
           "|safe",
           "|int",
           "|upper",
           ".get(1)",
           ".format(1)",
           ".splitlines()",
           ".rsplit('a', 1)",
           " is odd",
           "[-1]",
           "[::-2]",
           " * 3",
           " ** 2",
           "enable_thinking",
           "raise_exception('a')",
           "{% raw %}",
           "{% endraw %}",
           "{% call f() %}",
           "{% endcall %}",
           "caller()",
           "[TOOL_CALLS]",
           "[ARGS]"}};
}

/// Models of a layer or two, whose bytes are mostly metadata. Between them they have both kinds of tokenizer, and
/// floats, groups and blocks.
Seeds gguf(const TempDir& folder) {
  const auto model = [&](DecoderConfig config, GgufType type, const Tokenizer* tokenizer) {
    config.heads = 1;
    config.layers = std::max<Index>(config.layers, 1);
    const auto ones = [](const TensorSpec& tensor, DType dtype) {
      return std::vector(bytes_of(dtype, tensor.shape().size()), std::byte{0x3C});
    };
    detail::GgufExport{config.resolved(), nullptr, tokenizer, {.type = type, .calibrate = false}, 1, ones, {}}.save(
        folder / "a.gguf");
    return read_file(folder / "a.gguf");
  };
  const Tokenizer merging = Tokenizer::from_json(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}})")
                                .with_control_tokens({"<s>"})
                                .with_chat_template("t", "<s>");
  const Tokenizer scoring = Tokenizer::from_json(sentencepiece_json().dump());
  const RopeScaling yarn{.factor = 2, .high_turns = 32, .kind = RopeScalingKind::yarn};
  const RopeScaling longrope{.kind = RopeScalingKind::longrope, .short_divisors = {1}, .long_divisors = {2}};
  return {
      {model({.vocab = 4, .width = 32, .ffn = 32, .rope_scaling = RopeScaling{}}, GgufType::q5_0, &merging),
       model({.vocab = 4, .width = 32, .ffn = 32, .family = family_named("ministral3"), .rope_scaling = yarn},
             GgufType::q4_1, &merging),
       model({.vocab = 4, .width = 2, .ffn = 2, .family = family_named("phi3"), .rope_scaling = longrope},
             GgufType::f32, &merging),
       model({.vocab = scoring.vocab(), .width = 2, .ffn = 2, .window = 3, .family = family_named("gemma3")},
             GgufType::f16, &scoring),
       model({.vocab = 4, .width = 2, .ffn = 2, .family = family_named("qwen3_moe"), .experts = {2, 1, 2}},
             GgufType::f16, &merging),
       model({.vocab = 4, .layers = 2, .width = 2, .ffn = 2, .family = family_named("lfm2"), .recurrent_layers = {0}},
             GgufType::f16, &merging),
       model({.vocab = 4, .layers = 2, .width = 2, .ffn = 2, .window = 3, .family = family_named("gemma4")},
             GgufType::f16, &merging)},
      {"qwen2", "olmo2", "granite", "smollm3", "gpt2", "tekken", "linear", "split.count"}};
}

// NOLINTBEGIN(bugprone-suspicious-missing-comma): a seed is several lines
Seeds jsonl(const TempDir&) {
  using std::string_literals::operator""s;
  return {
      {R"({"id": [1, {"a": -2.5e3}, NaN], "text": "a\n\u00e9\ud83d\ude00"})"s + "\r\n\xEF\xBB\xBF" + R"({"text": ""})",
       R"({"messages": [{"role": "system", "content": [{"type": "text", "text": "s"}]}, {"role": "user", "content": 4},)"
       R"( {"role": "assistant", "content": "<think>t</think>a", "weight": 1, "reasoning_content": null}]})"
       "\n"
       R"([{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}])",
       "[\n"
       R"({"instruction": "i", "input": NaN, "output": "o", "history": [["q", "a"]], "system": "s"},)"
       "\n{\n"
       R"("prompt": [{"role": "user", "content": "q"}], "completion": "a", "label": true})"
       "\n]",
       R"({"tools": "[{\"name\": \"f\"}]", "messages": [{"role": "assistant", "train": 1, "tool_calls": [{"function": {"name": "f", )"
       R"("arguments": "{}"}}]}, {"from": "observation", "value": [1]}, {"from": "function_call", "value": "{\"name\": \"f\"}"}]})",
       R"({"prompt": "q", "chosen": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], )"
       R"("rejected": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "b"}]})",
       R"({"chosen": "it is a", "rejected": "it is b"})",
       R"({"question": "q", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"})",
       R"({"activity_label": "l", "ctx_a": "[a] [title] b", "ctx_b": "c", "endings": ["d", "e"], "label": "1"})",
       files({"", "text,prompt,output\r\n\"a\"\"\nb\",c,d\n,,\ne,f,g"}),
       "\xFF\xFE{\0\"\0t\0e\0x\0t\0\"\0:\0\"\0=\xD8\0\xDE\"\0}\0\n\0"s},
      {"\"tool_calls\"", "\"question\"", "\"context\"", "Infinity", "\\u", "\r", "{\n"}};
}
// NOLINTEND(bugprone-suspicious-missing-comma)

Seeds checkpoint(const TempDir&) {
  const std::filesystem::path stored = QUERN_SOURCE_DIR "/tests/fixtures/checkpoint-v1";
  const std::string metrics =
      R"({"step": 1, "loss": 2.5, "grad_norm": null, "tokens": 8, "seconds": 0.1, "skipped": true})";
  return {{files({read_file(stored / "checkpoint.json"), read_file(stored / "weights.safetensors"),
                  read_file(stored / "optimizer.safetensors")}),
           files({"", "", R"({"__metadata__": {"quern_optimizer_version": "1", "steps": "7"}})", metrics + "\n"})},
          {"\"val_loss\"", "\"lr\"", "\"lr_scale\""}};
}

Seeds schema(const TempDir& /*folder*/) {
  return {
      {R"({"type": "object", "required": ["a"], "additionalProperties": {"type": ["null", "boolean"]}, "properties": {
             "a": {"type": "array", "prefixItems": [{"const": [1, {"b": null}]}], "items": {"$ref": "#"}, "maxItems": 3},
             "b": {"enum": ["x", "é\n", 1.5, null]}}})",
       R"({"$defs": {"N": {"type": "number", "minimum": -12.5, "exclusiveMaximum": 300}}, "oneOf": [
             {"allOf": [{"$ref": "#/$defs/N"}, {"multipleOf": 3}]}, {"type": "string", "format": "date"}]})",
       R"({"anyOf": [{"type": "string", "pattern": "^(?!b)(?:[a-c\\d]{2,4}|\\u00e9+?|[^\\s語])*x$", "minLength": 3,
             "maxLength": 12}, {"type": "array", "minItems": 2, "items": {"type": "integer", "exclusiveMinimum": 7}}]})"},
      {"(?=", "\\\\p{L}", "\\\\W", "{9,}", "\"email\"", "\"ipv6\"", "\"uri\"", "\"maximum\"", "\"discriminator\"",
       "1e-30"}};
}

Seeds request(const TempDir&) {
  const std::string chat =
      R"({"model": "m", "messages": [{"role": "developer", "content": [{"type": "text", "text": "s"}]},
    {"role": "assistant", "content": null, "reasoning_content": "r", "tool_calls": [{"id": "1", "type": "function",
      "function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"role": "tool", "tool_call_id": "1", "content": "c"}],
    "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": {"type": "object"}}}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "f"}}]}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1.5, "a"]}}},
    "logprobs": true, "top_logprobs": 2, "max_completion_tokens": 9, "chat_template_kwargs": {"enable_thinking": false}})";
  const std::string completion =
      R"({"prompt": [[1, 2], "a"], "n": 2, "best_of": 2, "seed": -3, "temperature": 0.5, "top_p": 1,
    "top_k": 4, "min_p": 0, "presence_penalty": -1, "repetition_penalty": 1.1, "logit_bias": {"7": -100}, "stop": ["a"],
    "stream": true, "stream_options": {"include_usage": true}, "echo": false, "logprobs": 1, "suffix": "", "user": "u"})";
  return {
      {chat, files({"", completion}),
       files({"", "",
              R"(<think> r </think> a <tool_call>{"name": "f", "arguments": {}}</tool_call> b [TOOL_CALLS]f[ARGS]{})"}),
       files({"", "", R"(<|channel>thought r<channel|><|tool_call>call:f{x:[1,<|"|>a<|"|>]}<tool_call|>)"}),
       files({"", "", "<|channel|>analysis<|message|>r<|end|> to=functions.f<|message|>{}<|end|><|message|>a"})},
      {"<tool_call>", "</tool_call>", "</think>", "<|python_tag|>", "<|end|>", "NaN", "\"refusal\"", "\"modalities\""}};
}

/// Numbers at the edges, JSON's words, and each short string of the inputs.
void add_common_words(Seeds& seeds) {
  std::set<std::string> words{"-1",
                              "0",
                              "1e300",
                              "0.5",
                              "2147483647",
                              "4294967296",
                              "9223372036854775807",
                              "18446744073709551615",
                              "null",
                              "true",
                              "false",
                              "[]",
                              "{}",
                              "\"\"",
                              "\\u0000",
                              "\xFF\xFF\xFF\x7F",
                              std::string(separator)};
  for (const std::string& input : seeds.inputs) {
    const std::vector<std::string_view> parts = detail::split_at(input, "\"");
    for (std::size_t quoted = 1; quoted < parts.size(); quoted += 2) {
      const std::string_view word = parts[quoted];
      if (word.size() > 2 && word.size() < 40 && !word.starts_with("<0x"))
        words.insert(detail::message('"', word, '"'));
    }
  }
  seeds.words.insert(seeds.words.end(), words.begin(), words.end());
}

}  // namespace seeds

Seeds seeds_for(const Target& target) {
  constexpr std::array makers{seeds::shards, seeds::npy,           seeds::safetensors, seeds::tokenizer,
                              seeds::config, seeds::chat_template, seeds::jsonl,       seeds::checkpoint,
                              seeds::gguf,   seeds::schema,        seeds::request};  // in the order of targets()
  Seeds made = makers.at(&target - targets().data())(TempDir());
  seeds::add_common_words(made);
  return made;
}

}  // namespace quern::test::fuzz
