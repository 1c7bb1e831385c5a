// What `generate` and `chat` share: the flags that open a model and sample from it, and showing its text.
#pragma once

#include <iostream>
#include <string>
#include <string_view>

#include "compute.hpp"
#include "model_paths.hpp"
#include "quern/quern.hpp"

namespace program {

inline void add_stop_flag(CLI::App& command, quern::GenerateOptions& sampling) {
  // As a list, CLI11 would take the brackets of [INST] for its own.
  command
      .add_option_function<std::string>(
          "--stop", [&sampling](const std::string& text) { sampling.stop_strings.push_back(text); },
          "End before this text; it may be given several times")
      ->trigger_on_parse();
}

struct GenerationFlags {
  std::string model, adapter, json_schema, precision = "auto", cache_type = "auto";
  ComputeFlags compute;
  quern::GenerateOptions sampling{.temperature = 0.8};
  quern::GeneratorOptions engine;
  Index seed = 0;
  bool float_activations = false;

  void add_to(CLI::App& command) {
    command.add_option("--model", model, model_help)->type_name("PATH")->required();
    command.add_option("--adapter", adapter, "A LoRA adapter for it")->check(CLI::ExistingDirectory.description("DIR"));
    add_count(command, "--max-tokens", sampling.max_tokens, "The most tokens to add", 0);
    add_real(command, "--temperature", sampling.temperature, "0 always takes the likeliest token")->default_str("0.8");
    add_count(command, "--top-k", sampling.top_k, "Draw from so many of the likeliest tokens; 0 for all", 0);
    add_real(command, "--top-p", sampling.top_p, "Draw from the likeliest tokens that add up to this probability");
    add_real(command, "--min-p", sampling.min_p, "Draw from tokens with this share of the likeliest one's probability");
    add_real(command, "--repetition-penalty", sampling.repetition_penalty,
             "Above 1, makes repeated tokens less likely");
    add_stop_flag(command, sampling);
    command.add_option("--json-schema", json_schema, "Write only JSON that this schema accepts")->type_name("FILE");
    add_count(command, "--seed", seed, "The seed of the sampling", 0);
    add_count(command, "--context", engine.context, "The most tokens that the model sees; its own context by default");
    add_count(command, "--chunk", engine.chunk, "Prompt tokens a forward pass");
    const auto types = CLI::IsMember({"auto", "f32", "f16", "bf16"});
    command
        .add_option("--precision", precision,
                    "What the model computes in; auto is f32, unless that would widen over 1 GB of weights")
        ->check(types);
    command
        .add_option("--cache-dtype", cache_type, "Of the keys and values; auto is the precision, or f16 if quantized")
        ->check(types);
    command.add_flag("--float-activations", float_activations, "Do not round the inputs of quantized layers to 8 bits");
    add_count(command, "--threads", compute.threads, "Threads to use; all available cores by default", 0);
#ifdef QUERN_CUDA
    add_count(command, "--gpu", compute.gpu, "Which GPU to use; the first by default", 0);
#endif
  }

  quern::GenerateOptions generate_options() const {
    quern::GenerateOptions options = sampling;
    options.seed = static_cast<std::uint64_t>(seed);
    quern::detail::check_options(options);
    return options;
  }

  quern::GeneratorOptions engine_options() const {
    quern::GeneratorOptions options = engine;
    if (cache_type != "auto") options.cache_dtype = dtype_named(cache_type);
    return options;
  }

  quern::Tokenizer open_tokenizer(const std::string& attached) const { return tokenizer_of(model, attached); }

  quern::Decoder<Backend> open_model(Backend& backend) const {
    return quern::load_with_adapter(
        model, adapter, {.precision = dtype(), .frozen = true, .int8_activations = !float_activations}, backend);
  }

 private:
  static quern::DType dtype_named(const std::string& name) {
    return name == "f32" ? quern::DType::f32 : name == "f16" ? quern::DType::f16 : quern::DType::bf16;
  }

  quern::DType dtype() const {
    if (precision != "auto") return dtype_named(precision);
    const quern::ModelSource source = quern::read_model_source(model);
    return source.quantization || 2 * source.config.weights() <= 1e9 ? quern::DType::f32 : source.dtype;
  }
};

inline void show_text(std::string_view text) {
  if (!(std::cout << text << std::flush)) throw quern::SystemError("cannot write to standard output");
}

}  // namespace program
