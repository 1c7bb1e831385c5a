// quern prepare: turns text, JSONL and tables into token shards.
#include "quern/data/prepare.hpp"

#include <unistd.h>

#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"
#include "containers.hpp"
#include "signals.hpp"

namespace program {
namespace prepare {

struct Flags {
  quern::PrepareOptions options;
  std::vector<std::string> inputs;
  std::string tokenizer, format = "llmc", input_format = "auto";
};

void print_summary(const quern::PrepareResult& result, const quern::PrepareOptions& options) {
  const quern::CorpusCounts& counts = result.counts;
  if (result.reused_shards > 0) std::cerr << "shards kept from an earlier run: " << result.reused_shards << "\n";
  if (counts.skipped_rows > 0) std::cerr << "warning: bad rows skipped: " << counts.skipped_rows << "\n";
  if (counts.empty_documents > 0) std::cerr << "empty documents left out: " << counts.empty_documents << "\n";
  if (counts.dropped_bytes > 0) std::cerr << "warning: bytes that have no token: " << counts.dropped_bytes << "\n";
  if (result.vocab < options.vocab) std::cerr << "warning: the text is too short for a larger vocabulary\n";
  std::cout << "documents   " << counts.documents << "\ntokens      " << counts.tokens << "\nvocabulary  "
            << result.vocab << "\nshards      " << result.shards.size() << " (" << options.format << ", "
            << result.dtype << ") in " << options.out.string() << "\n";
}

void run(Flags& flags) {
  // prepare can continue after an exit at any point, so a signal need not wait for it.
  const quern::ExitGuard guard =
      exit_resumably_on_signals(::isatty(STDERR_FILENO) != 0 ? "\nstopped; run the same command again to continue\n"
                                                             : "stopped; run the same command again to continue\n");
  quern::PrepareOptions& options = flags.options;
  if (flags.inputs.empty() && ::isatty(STDIN_FILENO) != 0) throw quern::InputError("give --input, or pipe text in");
  options.inputs = flags.inputs.empty() ? quern::Paths("-") : quern::Paths(flags.inputs);
  if (flags.tokenizer == "bytes") options.tokenizer = quern::Tokenizer::bytes();
  if (!options.tokenizer && !flags.tokenizer.empty()) options.tokenizer = quern::Tokenizer::load(flags.tokenizer);
  options.format = quern::shard_format_named(flags.format);
  if (flags.input_format == "text") options.input_format = quern::InputFormat::text;
  if (flags.input_format == "jsonl") options.input_format = quern::InputFormat::jsonl;
  if (flags.input_format == "csv") options.input_format = quern::InputFormat::csv;
  if (flags.input_format == "tsv") options.input_format = quern::InputFormat::tsv;
  options.containers = containers();
  options.log = &std::cerr;
  options.should_stop = [&] { return guard.received() != 0; };

  const quern::PrepareResult result = quern::prepare(options);
  if (!result.complete) throw CLI::RuntimeError(stopped_status);
  print_summary(result, options);
}

}  // namespace prepare

void add_prepare(CLI::App& app) {
  const auto flags = std::make_shared<prepare::Flags>();
  quern::PrepareOptions& options = flags->options;
  CLI::App& command = *app.add_subcommand("prepare", "Turn text, JSONL and tables into token shards for train --data");
  command.option_defaults()->always_capture_default();
  command.add_option("--input", flags->inputs, "Files, folders or globs; - or none for standard input")
      ->default_str("");
  command.add_option("--out", options.out, "The folder for the shards and the tokenizer")->required()->default_str("");
  command.add_option("--tokenizer", flags->tokenizer, "A tokenizer.json, a folder that holds one, or bytes");
  command.add_option("--vocab", options.vocab, "Train a tokenizer of this size instead")->default_str("");
  command.add_option("--sample-bytes", options.sample_bytes, "How much of the text it is trained on");
  command.add_option("--seed", options.seed, "Picks that sample");
  command.add_option("--end-of-text", options.end_of_text,
                     "The token that ends a document, if not the tokenizer's own");
  command.add_option("--format", flags->format, "The shards' format")
      ->check(CLI::IsMember({"llmc", "raw", "megatron", "npy"}));
  command.add_option("--shard-tokens", options.shard_tokens, "Tokens in a shard");
  command
      .add_option("--input-format", flags->input_format, "A text file is one document; the others have one in each row")
      ->check(CLI::IsMember({"auto", "text", "jsonl", "csv", "tsv"}));
  command.add_option("--field", options.field, "The key or column that holds a row's text")
      ->each([&options](const std::string&) { options.needs_field = true; });
  command.add_flag("--skip-bad-rows", options.skip_bad_rows, "Count bad rows and go on");
  command.add_flag("--keep-bytes", options.keep_bytes, "Keep a BOM, UTF-16, CRLF and invalid UTF-8 as they are");
  CLI::Option* resume = command.add_flag("--resume", "Continue an interrupted run, as is done by default");
  command.add_flag("--overwrite", options.overwrite, "Replace what an earlier prepare wrote in --out")
      ->excludes(resume);
  command.add_option("--threads", options.threads, "0 for every core");
  command.footer("Example:\n  quern prepare --input 'corpus/*.jsonl' --vocab 8192 --out data");
  command.callback([flags] { prepare::run(*flags); });
}

}  // namespace program
