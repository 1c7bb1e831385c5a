// quern convert: quantizes a model, merges an adapter into it, or writes it for llama.cpp.
#include "quern/models/convert.hpp"

#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "commands.hpp"
#include "compute.hpp"
#include "model_paths.hpp"
#include "quern/io/progress.hpp"
#include "signals.hpp"

namespace program {
namespace convert {

struct Flags {
  ComputeFlags compute;
  std::string model, out, merge, format, quantize, embeddings, scheme, dtype;
  Index group = 0;
  bool no_calibration = false, no_comparison = false, overwrite = false;
};

const std::map<std::string, quern::GgufType> k_quants{
    {"q4_k_m", quern::GgufType::q4_k}, {"q5_k_m", quern::GgufType::q5_k}, {"q6_k", quern::GgufType::q6_k}};

quern::ConvertOptions options_of(const Flags& flags) {
  using quern::DType, quern::ModelFormat, quern::QuantizationScheme;
  const auto bits = [](const std::string& name) { return name == "q8" ? 8 : name == "q4" ? 4 : 0; };
  quern::ConvertOptions options{.model = flags.model,
                                .out = flags.out,
                                .adapter = flags.merge,
                                .bits = bits(flags.quantize),
                                .embedding_bits = bits(flags.embeddings),
                                .group = flags.group,
                                .calibrate = !flags.no_calibration,
                                .overwrite = flags.overwrite};
  if (k_quants.contains(flags.quantize)) options.gguf_type = k_quants.at(flags.quantize);
  options.measure_change = !flags.no_comparison;
  if (!flags.format.empty()) options.format = flags.format == "gguf" ? ModelFormat::gguf : ModelFormat::safetensors;
  if (!flags.scheme.empty())
    options.scheme = flags.scheme == "affine" ? QuantizationScheme::affine : QuantizationScheme::symmetric;
  if (!flags.dtype.empty())
    options.dtype = flags.dtype == "f32" ? DType::f32 : flags.dtype == "f16" ? DType::f16 : DType::bf16;
  return options;
}

void run(const Flags& flags) {
  survive_failed_writes();
  const quern::ExitGuard guard;
  Backend backend(flags.compute.backend_options());
  quern::ConvertOptions options = options_of(flags);
  std::optional<quern::ProgressBar> bar;
  options.on_progress = [&](Index done, Index total) {
    if (!bar) bar.emplace(std::cerr, quern::ProgressOptions{"convert", total, "weights"});
    bar->update(done);
  };
  const quern::ConvertResult report = quern::convert(options, backend);
  if (bar) bar->finish();
  for (const std::string& warning : report.warnings) std::cerr << "warning: " << warning << '\n';
  std::cout << "wrote " << flags.out << ": " << quern::detail::format_quantity(static_cast<double>(report.bytes), "B")
            << ", " << std::fixed << std::setprecision(2) << report.bits_per_weight << " bits a weight\n";
  if (!report.change) return;
  std::cout << "against the source, on " << report.change->tokens << " tokens: KL divergence " << std::setprecision(4)
            << report.change->divergence << ", and the same likeliest token at " << std::setprecision(1)
            << 100 * report.change->agreement << "%\n";
}

}  // namespace convert

void add_convert(CLI::App& app) {
  const auto flags = std::make_shared<convert::Flags>();
  CLI::App& command = *app.add_subcommand("convert", "Quantize a model, merge an adapter, or write GGUF for llama.cpp");
  const auto add_choice = [&](const char* name, std::string& value, const std::vector<std::string>& choices,
                              const char* help) {
    command.add_option(name, value, help)->check(CLI::IsMember(choices));
  };
  command.add_option("--model", flags->model, model_help)->type_name("PATH")->required();
  command.add_option("--out", flags->out, "The folder or GGUF file to write")->type_name("PATH")->required();
  add_choice("--format", flags->format, {"safetensors", "gguf"}, "By default gguf if --out ends in .gguf");
  command.add_option("--merge", flags->merge, "A LoRA adapter to merge in")->type_name("ADAPTER");
  add_choice("--quantize", flags->quantize, {"q8", "q4", "q4_k_m", "q5_k_m", "q6_k"},
             "Store the matrices in fewer bits; the last three are for GGUF");
  add_count(command, "--group", flags->group, "Weights that share a scale: 32, 64 (the default) or 128; 32 in GGUF");
  add_choice("--scheme", flags->scheme, {"symmetric", "affine"}, "By default affine at 4 bits, except in GGUF");
  add_choice("--embeddings", flags->embeddings, {"q8", "q4"}, "Other bits for the embedding and the output head");
  add_choice("--dtype", flags->dtype, {"f32", "bf16", "f16"}, "Of the floats; by default the source's, or f16 in GGUF");
  command.add_flag("--no-calibration", flags->no_calibration, "Round to 4 bits without first running the model");
  command.add_flag("--no-comparison", flags->no_comparison, "Do not measure how much quantizing changed the model");
  command.add_flag("--overwrite", flags->overwrite, "Replace a model's folder at --out");
  add_count(command, "--threads", flags->compute.threads, "Threads to use; all available cores by default", 0);
  command.footer(
      "Examples:\n  quern convert --model runs/chat/model --quantize q4 --out chat-q4\n"
      "  quern convert --model base --merge runs/lora/adapter --quantize q4_k_m --out chat.gguf");
  command.callback([flags] {
    resolve_model(flags->model, flags->merge);
    convert::run(*flags);
  });
}

}  // namespace program
