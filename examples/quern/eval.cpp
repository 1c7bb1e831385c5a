// quern eval: the loss of a model on text, token shards or conversations.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <memory>
#include <numbers>
#include <optional>
#include <string>

#include "chat_flags.hpp"
#include "commands.hpp"
#include "compute.hpp"
#include "conversations.hpp"
#include "corpus.hpp"
#include "quern/quern.hpp"

namespace program {
namespace eval {

struct Flags {
  CorpusFlags corpus;
  ChatFlags chat;
  ComputeFlags compute;
  std::string model, adapter;
  Index seq = 0;
  bool json = false, skip_bad_rows = false, skip_unwritable_rows = false;
};

bool names_conversations(const CorpusFlags& corpus) {
  using namespace quern::detail;
  if (corpus.data.empty() || !corpus.dtype.empty()) return false;
  const std::filesystem::path first = corpus.data.front();
  const std::string extension = content_extension(first);
  return is_named_jsonl(first) || is_named_csv(first) || extension == ".json" || extension == ".parquet" ||
         extension == ".arrow" || first == "-" || container_at(first) != Container::none ||
         !saved_dataset_files(first).empty();
}

/// An adapter's own tokenizer has the chat template that it was trained with.
quern::ConversationDataset open_rows(const Flags& flags, Index length) {
  const bool has_own = !flags.adapter.empty() && quern::detail::path_exists(flags.adapter + "/tokenizer.json");
  const quern::ChatFormat format = flags.chat.format_for(quern::Tokenizer::load(has_own ? flags.adapter : flags.model));
  return open_conversations(find_conversation_files(flags.corpus.data, {}), format,
                            {.sequence_length = length,
                             .packing = quern::Packing::in_order,
                             .length_multiple = quern::CompilingBackend<Backend> ? length : 1,
                             .skip_bad_rows = flags.skip_bad_rows,
                             .threads = as_int(flags.compute.threads),
                             .field = flags.corpus.field,
                             .skip_unwritable_rows = flags.skip_unwritable_rows});
}

quern::AnySequenceSource open_data(const Flags& flags, const quern::TokenSourceOptions& options,
                                   const std::optional<quern::Tokenizer>& tokenizer) {
  quern::detail::require(flags.chat.format == "auto" && !flags.chat.chooses_template() && !flags.skip_bad_rows,
                         "the chat format's flags and --skip-bad-rows are for conversations, given as --data");
  quern::detail::require(flags.corpus.field.empty() || flags.corpus.data.empty(), "--field has no use with shards");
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
  const auto model = quern::load_with_adapter(flags.model, flags.adapter,
                                              {.precision = flags.compute.dtype(), .frozen = true}, backend);
  std::optional<quern::Tokenizer> tokenizer;
  if (model.source()->tokenizer_files.contains("tokenizer.json")) tokenizer = quern::Tokenizer::load(flags.model);
  const Index wanted = flags.seq > 0 ? flags.seq : std::min<Index>(model.context(), 2048);
  if (wanted > model.context())
    std::cerr << "warning: the model is meant for at most " << model.context() << " tokens\n";
  std::optional<quern::ConversationDataset> rows;
  if (names_conversations(flags.corpus)) rows = open_rows(flags, wanted);
  const quern::AnySampleSource source =
      rows ? quern::AnySampleSource(*rows)
           : open_data(flags, flags.corpus.options(wanted, model.vocab(), tokenizer), tokenizer);
  const Index length = source.sequence_length();
  quern::check_ids_if_small(source, model.vocab());

  const bool is_text = flags.corpus.data.empty();
  quern::ProgressBar bar(std::cerr, {"eval", rows ? rows->report().supervised : source.size() * length, "tokens"});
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
  CLI::App& command = *app.add_subcommand("eval", "Measure a model's loss on text, token shards or conversations");
  command.add_option("--model", flags->model, "A Hugging Face folder, a GGUF file, or a pulled OWNER/NAME")
      ->type_name("PATH")
      ->required();
  command.add_option("--adapter", flags->adapter, "A LoRA adapter to apply")
      ->type_name("DIR")
      ->check(CLI::ExistingDirectory.description(""));
  flags->corpus.add_to(command, "Token shards, or conversations, of which the replies count");
  flags->chat.add_to(command);
  command.add_flag("--skip-bad-rows", flags->skip_bad_rows, "Count broken conversations and go on");
  command.add_flag("--skip-unwritable-rows", flags->skip_unwritable_rows,
                   "Count those that the template cannot write, and go on");
  add_count(command, "--seq", flags->seq, "Tokens a sequence; the model's context, up to 2048, by default");
  command.add_flag("--json", flags->json, "Print one JSON object");
  flags->compute.add_to(command);
  command.footer("Example:\n  quern eval --model runs/book/model --text sequel.txt");
  command.callback([flags] { eval::run(*flags); });
}

}  // namespace program
