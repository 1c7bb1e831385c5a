// quern train: trains a decoder on text, and saves it as a Hugging Face folder.
#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "commands.hpp"
#include "config.hpp"
#include "data_files.hpp"
#include "quern/quern.hpp"
#include "quern/text/tokenizer/tokenizer_files.hpp"
#include "run.hpp"
#include "train_flags.hpp"

namespace program {
namespace train {

using quern::detail::require;

struct Data {
  std::optional<quern::Tokenizer> tokenizer;
  Index vocab;
  quern::AnySequenceSource training, validation;
  std::vector<quern::TokenId> stop_ids;  // what ends the documents, which need not be the tokenizer's end of text
};

Data open_data(const Flags& flags, const std::optional<quern::ModelSource>& base, const quern::InputOptions& inputs) {
  const CorpusFlags& corpus = flags.corpus;
  corpus.require_one();
  require(corpus.field.empty() || corpus.data.empty(), "--field is for --text; shards have no columns");
  const quern::Dataset shards = corpus.data.empty() ? quern::Dataset{} : corpus.find(corpus.data, inputs);
  const bool inherits = base && base->tokenizer_files.contains("tokenizer.json");
  require(!inherits || flags.tokenizer.empty(), flags.init_from, " has its own tokenizer; leave out --tokenizer");
  require(!base || inherits || !flags.tokenizer.empty() || !corpus.data.empty(), flags.init_from,
          " has no tokenizer.json; name its tokenizer with --tokenizer");
  const std::string name = inherits                      ? flags.init_from
                           : !flags.tokenizer.empty()    ? flags.tokenizer
                           : !corpus.data.empty()        ? shards.tokenizer.value_or("").string()
                           : flags.teacher.model.empty() ? "bytes"
                                                         : flags.teacher.tokenizer_path();
  std::optional<quern::Tokenizer> tokenizer;
  if (!name.empty()) tokenizer = name == "bytes" ? quern::Tokenizer::bytes() : quern::Tokenizer::load(name);
  if (inherits || !flags.tokenizer.empty()) require_same_tokenizer(shards, *tokenizer, name);

  const Index rows = base ? base->config.vocab : flags.model.vocab;
  Index ids = tokenizer ? tokenizer->vocab() : rows;
  if (base && tokenizer && tokenizer->text_vocab() <= rows) ids = std::min(ids, rows);
  if (ids == 0) static_cast<void>(quern::PreadShards(shards.shards, shards.dtype));  // They may be no shards at all.
  require(ids > 0, "these shards do not say what their vocabulary is; give --vocab or --tokenizer, or --text for text");
  require(rows == 0 || rows >= ids, base ? "the model's vocabulary of " : "--vocab ", rows,
          " is smaller than the tokenizer, which has ", ids, " ids");
  const Index vocab = std::max(ids, rows);
  const auto options = corpus.options(flags.run.seq, ids, tokenizer);
  const auto all =
      corpus.data.empty() ? corpus.open_text(*tokenizer, options, inputs) : corpus.open_shards(shards, options);
  std::vector<quern::TokenId> stop_ids;
  if (shards.end_of_text) stop_ids.push_back(*shards.end_of_text);
  if (flags.val_data.empty()) {
    const auto split = quern::split_validation(all, flags.run.val_fraction);
    return {tokenizer, vocab, split.training, split.validation, stop_ids};
  }
  const quern::Dataset held_out = corpus.find(flags.val_data, inputs);
  if (tokenizer) require_same_tokenizer(held_out, *tokenizer, name);
  warn_of_leak(shards.shards, held_out.shards);
  return {tokenizer, vocab, all, corpus.open_shards(held_out, options), stop_ids};
}

Model make_model(const Flags& flags, const std::optional<quern::ModelSource>& base, Index vocab, Run& run) {
  quern::DecoderConfig config = base ? base->config : flags.model;
  config.vocab = vocab;
  if (!base) {
    config.context = flags.run.seq;
    config.family = quern::family_named(flags.family);
    require(config.experts.count == 0 || config.family != quern::ModelFamily::llama,
            "--experts needs --family qwen3_moe or gemma4");
    config = config.usual();
  }
  const Index tokens = quern::Shape{run.micro_batch(), flags.run.seq}.size();
  run.choose_precision(config, {.tokens = tokens});
  run.plan_memory(config, {.tokens = tokens});
  const quern::DType precision = run.activation_type();
  const bool int8 = run.trains_in_int8();
  if (base) return quern::load_from_source(*base, {.precision = precision, .int8_training = int8}, run.backend());
  const auto seed = static_cast<std::uint64_t>(flags.run.seed);
  return Model(config, {.seed = seed, .precision = precision, .int8_training = int8}, run.backend());
}

std::optional<quern::ModelSource> open_base(const Flags& flags) {
  if (flags.init_from.empty()) return std::nullopt;
  quern::ModelSource base = quern::read_model_source(flags.init_from);
  require(!base.quantization, flags.init_from,
          " is quantized, so its weights cannot be trained; use quern finetune --lora-rank");
  require(base.config.architecture().embedding.positions == 0 || flags.run.seq <= base.config.context, "--seq ",
          flags.run.seq, " is more than the ", base.config.context, " positions that ", flags.init_from, " has");
  if (flags.run.seq > base.config.context) {
    std::cerr << "warning: the result will keep the context of " << base.config.context
              << " tokens; to lengthen it, raise max_position_embeddings in the base's config.json\n";
  }
  for (const std::string& warning : quern::detail::left_out_warnings(base)) std::cerr << "warning: " << warning << '\n';
  quern::detail::refuse_output_in_source(base.folder, flags.run.out);
  return base;
}

void train_decoder(Flags flags, Run& run) {
  if (!flags.init_from.empty()) resolve_whole_model(flags.init_from);
  flags.teacher.resolve();
  const std::optional<quern::ModelSource> base = open_base(flags);
  const quern::InputOptions inputs =
      run.choose_inputs([&](const quern::InputOptions& tried) { return flags.corpus.files(tried); },
                        [&](const quern::InputOptions& tried) { return open_data(flags, base, tried).training; });
  const Data data = open_data(flags, base, inputs);
  require(flags.run.sample_tokens <= 0 || data.tokenizer, "--sample-tokens needs a tokenizer");
  flags.teacher.prepare(data.tokenizer, data.vocab, flags.run.out, run);
  const Model model = make_model(flags, base, data.vocab, run);

  Optimizer optimizer =
      run.make_optimizer(model.parameters(), flags.run.steps,
                         quern::pretraining_recipe(model.config(), run.uses_muon(), base.has_value()));

  quern::Settings settings = settings_of(model.config());
  // Runs of the first release were all of Llamas, and do not say so.
  if (!base && model.config().family != quern::ModelFamily::llama)
    settings["--family"] = quern::name_of(model.config().family);
  if (base) settings["the fingerprint of --init-from"] = base->fingerprint;
  if (flags.corpus.separate_documents) settings["--separate-documents"] = "on";
  const bool copies_files = base && base->tokenizer_files.contains("tokenizer.json") &&
                            !quern::detail::needs_plain_class(data.tokenizer.value().pipeline());
  const std::optional<quern::Tokenizer> written = copies_files ? std::nullopt : data.tokenizer;
  const auto save = [&](const std::filesystem::path& out) {
    quern::save_pretrained(model, out / "model", written, {.stop_ids = data.stop_ids});
    return out / "model";
  };
  quern::Settings details{
      {"the training files", listed(flags.corpus.data.empty() ? flags.corpus.text : flags.corpus.data)}};
  if (base) details["--init-from"] = flags.init_from;
  std::optional<Sampling> sampling;
  const auto prompt = [&] {
    return prompt_in(quern::detail::sample_of(data.validation.size() > 0 ? data.validation : data.training, 0), 16);
  };
  if (data.tokenizer) sampling = Sampling{*data.tokenizer, {.temperature = 0.8, .ignore_eos = true}, prompt};
  Task task{
      .steps = flags.run.steps,
      .settings = settings,
      .details = details,
      .sampling = sampling,
      .evaluate_first = base.has_value(),
      .prefetch = !flags.corpus.data.empty(),
      .base_checksum = base ? model.source()->checksum : "",
      .save = save,
      .describe = [&](const auto& checkpoint) { quern::describe_model(model, checkpoint, written, data.stop_ids); }};
  flags.teacher.teach(task, data.training, data.validation, flags.run.eval_tokens, run);
  run.train(model, optimizer, task);
}

}  // namespace train

void add_train(CLI::App& app) {
  const auto flags = std::make_shared<train::Flags>();
  CLI::App& command = *app.add_subcommand("train", "Train a model on text or token shards");
  flags->add_to(command);
  command.footer("Example:\n  quern train --text book.txt --layers 2 --seq 64 --batch 32 --steps 300 --out runs/book");
  command.callback([flags, &command] {
    pin_model(command, "--init-from", flags->init_from);
    pin_model(command, "--teacher", flags->teacher.model);
    flags->run.config = config_of(command);
    launch(flags->run, [&](Run& run) { train::train_decoder(*flags, run); });
  });
}

}  // namespace program
