// quern eval: the loss of a model on text or token shards.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <memory>
#include <numbers>
#include <optional>
#include <string>

#include "commands.hpp"
#include "compute.hpp"
#include "corpus.hpp"
#include "quern/quern.hpp"

namespace program {
namespace eval {

struct Flags {
  CorpusFlags corpus;
  ComputeFlags compute;
  std::string model, adapter;
  Index seq = 0;
  bool json = false;
};

quern::AnySequenceSource open_data(const Flags& flags, const quern::TokenSourceOptions& options,
                                   const std::optional<quern::Tokenizer>& tokenizer) {
  if (flags.corpus.data.empty()) {
    if (!tokenizer) throw quern::InputError(flags.model + " has no tokenizer.json, so it takes --data but not --text");
    return flags.corpus.open_text(*tokenizer, options, {}, flags.seq == 0);
  }
  const quern::Dataset shards = flags.corpus.find(flags.corpus.data, {});
  if (tokenizer) require_same_tokenizer(shards, *tokenizer, flags.model + "'s");
  return flags.corpus.open_shards(shards, options);
}

void run(const Flags& flags) {
  flags.corpus.require_one();
  Backend backend(flags.compute.backend_options());
  auto model = quern::load_pretrained(flags.model, {.precision = flags.compute.dtype(), .frozen = true}, backend);
  if (!flags.adapter.empty()) model.attach(quern::load_adapter(model, flags.adapter));
  std::optional<quern::Tokenizer> tokenizer;
  if (model.source()->tokenizer_files.contains("tokenizer.json")) tokenizer = quern::Tokenizer::load(flags.model);
  const Index wanted = flags.seq > 0 ? flags.seq : std::min<Index>(model.context(), 2048);
  if (wanted > model.context())
    std::cerr << "warning: the model is meant for at most " << model.context() << " tokens\n";
  const quern::AnySequenceSource source =
      open_data(flags, flags.corpus.options(wanted, model.vocab(), tokenizer), tokenizer);
  const Index length = source.sequence_length();
  quern::check_ids_if_small(source, model.vocab());

  const bool is_text = flags.corpus.data.empty();
  quern::ProgressBar bar(std::cerr, {"eval", source.size() * length, "tokens"});
  Index tokens = 0, bytes = 0;
  const auto count = [&](const quern::Batch& batch) {
    for (const quern::TokenId id : batch.labels) bytes += is_text && id >= 0 ? tokenizer->byte_length(id) : 0;
    bar.update(tokens += batch.supervised());
  };
  const auto result = quern::evaluate(model, source, {flags.compute.micro_batch_rows(source.size(), length), count});
  bar.finish();
  print_profile(backend, flags.compute);
  if (!std::isfinite(result.loss)) throw quern::Error(flags.model + " gives a loss that is not finite");

  const double bits =
      result.loss * static_cast<double>(tokens) / std::numbers::ln2 / static_cast<double>(std::max<Index>(bytes, 1));
  if (flags.json) {
    std::cout << std::setprecision(9) << "{\"loss\": " << result.loss << ", \"tokens\": " << tokens;
    if (is_text) std::cout << ", \"bits_per_byte\": " << bits;
    std::cout << "}\n";
  } else {
    std::cout << std::fixed << std::setprecision(4) << "loss " << result.loss << " nats a token, over " << tokens
              << " tokens";
    if (is_text) std::cout << "; " << bits << " bits a byte";
    std::cout << '\n';
  }
}

}  // namespace eval

void add_eval(CLI::App& app) {
  const auto flags = std::make_shared<eval::Flags>();
  CLI::App& command = *app.add_subcommand("eval", "Measure a model's loss on text or token shards");
  command.add_option("--model", flags->model, "A Hugging Face folder, or a GGUF file")->type_name("PATH")->required();
  command.add_option("--adapter", flags->adapter, "A LoRA adapter to apply")
      ->type_name("DIR")
      ->check(CLI::ExistingDirectory.description(""));
  flags->corpus.add_to(command);
  add_count(command, "--seq", flags->seq, "Tokens a sequence; the model's context, up to 2048, by default");
  command.add_flag("--json", flags->json, "Print one JSON object");
  flags->compute.add_to(command);
  command.footer("Example:\n  quern eval --model runs/book/model --text sequel.txt");
  command.callback([flags] { eval::run(*flags); });
}

}  // namespace program
