// quern finetune: teaches a pretrained model the replies in some conversations, in full or with LoRA.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "commands.hpp"
#include "config.hpp"
#include "conversations.hpp"
#include "finetune_flags.hpp"
#include "lora_tokens.hpp"
#include "quern/io/atomic_folder.hpp"
#include "quern/models/hugging_face/model_files.hpp"
#include "quern/quern.hpp"
#include "quern/tensor/buckets.hpp"
#include "run.hpp"

namespace program {
namespace finetune {

using quern::detail::message;
using quern::detail::require;
using Model = quern::Decoder<Backend>;

/// What checkpoints note. Those of the first release have neither.
constexpr const char* reading_note = "the version of the reading of conversations";
constexpr const char* date_note = "the chat template's date";

quern::ConversationDataset open(const Flags& flags, const Files& files, const quern::ChatFormat& format) {
  return open_conversations(files, format,
                            {.sequence_length = flags.run.seq,
                             .keep_part = flags.keep == "end" ? quern::KeepPart::end : quern::KeepPart::start,
                             .packing = flags.pack ? quern::Packing::in_order : quern::Packing::none,
                             .append_eod = flags.append_eod,
                             .length_multiple = quern::CompilingBackend<Backend> ? flags.run.seq : 1,
                             .skip_bad_rows = flags.skip_bad_rows,
                             .threads = as_int(flags.run.compute.threads),
                             .field = flags.field,
                             .as_first_release = flags.as_first_release,
                             .skip_unwritable_rows = flags.skip_unwritable_rows});
}

/// A resumed run writes its conversations as it began to, and every rank on the same date.
quern::ChatFormat choose_format(Flags& flags, const quern::Tokenizer& tokenizer, Run& run) {
  flags.as_first_release = run.will_resume() && run.recorded_note(reading_note).empty();
  if (const std::string date = run.recorded_note(date_note); flags.chat.date.empty()) flags.chat.date = date;
  quern::ChatFormat format = flags.chat.format_for(tokenizer);
  const std::string date = run.first_ranks(format.date());
  const bool was_named = flags.as_first_release && !flags.chat.chooses_template() && format.name() != "template";
  if (!was_named && date == format.date()) return format;
  flags.chat.date = date;
  if (was_named) flags.chat.format = format.name();
  return flags.chat.format_for(tokenizer);
}

/// The run's flags count samples of the full length, which conversations seldom have.
void fit_to_rows(RunFlags& flags, const quern::ConversationDataset& data, Index ranks) {
  const quern::ConversationReport& report = data.report();
  if (flags.batch == 0) flags.batch = std::clamp<Index>(8 * data.size() / report.sequences, 1, data.size());
  if (data.layout().packed || quern::CompilingBackend<Backend>) return;
  flags.compute.micro_batch =
      flags.compute.micro_batch_rows(quern::detail::ceil_div(flags.batch, ranks), std::min(report.longest, flags.seq));
  flags.eval_tokens =
      std::min<Index>(flags.eval_tokens, Index{1} << 32) * (flags.seq * report.sequences / report.tokens);
}

/// About the tokens of the largest micro-batch. Padding is left out, and few hold more than one of the longest rows.
Index most_tokens(const quern::ConversationDataset& data, Index rows) {
  const Index length = data.sequence_length();
  const Index all = quern::Shape{rows, length}.size();
  if (data.layout().packed || quern::CompilingBackend<Backend>) return all;
  const quern::ConversationReport& report = data.report();
  return std::min(report.longest, length) + (rows - 1) * quern::detail::ceil_div(report.tokens, report.sequences);
}

/// Whether training rounds the base, which must then be read again for the adapter to be merged into it.
bool rounds_base(const Flags& flags, const Run& run) {
  return !flags.quantize.empty() || run.activation_type() != quern::DType::f32;
}

void plan_precision_and_memory(const Flags& flags, const quern::ModelSource& source, Index tokens, Run& run) {
  const int stored_bits = source.quantization ? source.quantization->bits : 0;
  const int bits = stored_bits > 0 || flags.quantize.empty() ? stored_bits : flags.quantize == "q4" ? 4 : 8;
  const double stored_bytes = stored_bits > 0                                               ? (stored_bits + 1) / 8.0
                              : quern::detail::exact_precision(source) == quern::DType::f32 ? 4
                                                                                            : 2;
  const quern::TrainingBytesOptions plan{.tokens = tokens, .lora = flags.lora, .bits = bits};
  run.choose_precision(source.config, plan);
  const bool reads_again = flags.lora.rank > 0 && !flags.no_merge && rounds_base(flags, run);
  run.plan_memory(source.config, plan, true, reads_again ? stored_bytes * source.config.weights() : 0);
}

/// The rows to train on, and those held out if --val-data names none.
std::pair<quern::ConversationDataset, std::optional<quern::AnySampleSource>> hold_out(
    const Flags& flags, const quern::ConversationDataset& data) {
  const double share = flags.run.val_fraction;
  require(share < 1, "--val-fraction must be below 1");
  if (!flags.val_data.empty() || share <= 0 || data.report().kept <= 1) return {data, std::nullopt};
  const auto parts = data.split({1 - share, share});
  return {parts[0], parts[1]};
}

/// It also gives the added tokens that the conversations use.
Task make_task(Flags& flags, const quern::ModelSource& source, const quern::ChatFormat& format, Run& run,
               std::vector<quern::TokenId>& added_in_use) {
  const auto list = [&](const quern::InputOptions& tried) { return find_conversation_files(flags.data, tried); };
  const quern::InputOptions inputs = run.choose_inputs(
      list, [&](const quern::InputOptions& tried) { return hold_out(flags, open(flags, list(tried), format)).first; });
  const Files files = list(inputs);
  const quern::ConversationDataset all = open(flags, files, format);
  added_in_use = added_tokens_in(all, format.tokenizer());
  fit_to_rows(flags.run, all, run.ranks());
  plan_precision_and_memory(flags, source, most_tokens(all, run.micro_batch()), run);
  auto [data, validation] = hold_out(flags, all);
  if (!flags.val_data.empty()) {
    const Files held_out = find_conversation_files(flags.val_data, inputs);
    validation = open(flags, held_out, format);
    warn_of_leak(files, held_out);
  }
  const bool has_epochs = flags.run.steps == 0;
  if (has_epochs) {
    const double steps =
        std::ceil(flags.epochs * static_cast<double>(data.size()) / static_cast<double>(flags.run.batch));
    require(steps >= 1 && steps < 1e15, "--epochs ", flags.epochs, " would make ", steps, " steps");
    flags.run.steps = static_cast<Index>(steps);
    if (steps < 10)
      std::cerr << "warning: " << steps << " steps will teach little; raise --epochs"
                << (flags.pack ? ", or lower --seq\n" : "\n");
  }
  quern::Settings notes;
  if (!flags.as_first_release) notes[reading_note] = "2";
  if (!format.date().empty()) notes[date_note] = format.date();
  return {.training = data,
          .validation = validation,
          .steps = flags.run.steps,
          .details = {{"--model", flags.model},
                      {"the training files", listed(flags.data)},
                      {"the chat format", std::string(format.name())}},
          .notes = notes,
          .sampling = Sampling{format.tokenizer(), {.temperature = 0, .stop_ids = format.stop_ids()}},
          .evaluate_first = true,
          .has_epochs = has_epochs,
          .counted = "supervised tokens"};
}

Model load(const Flags& flags, const quern::ModelSource& source, const quern::NewIds& new_ids, Run& run) {
  // Activations rounded as for decoding, without a rotation, would be noise in the adapter's gradients.
  quern::LoadOptions options{.precision = run.activation_type(),
                             .frozen = flags.lora.rank > 0,
                             .int8_activations = false,
                             .new_ids = new_ids,
                             .int8_training = run.trains_in_int8()};
  if (!flags.quantize.empty()) options.quantization = quern::adapter_base_quantization(flags.quantize == "q4" ? 4 : 8);
  return quern::load_from_source(source, options, run.backend());
}

/// The model that the saved adapter is merged into.
Model model_to_merge(const Flags& flags, const Run& run, const Model& trained, const std::filesystem::path& out) {
  if (!rounds_base(flags, run)) return trained;
  // This refuses an adapter that has diverged, which is not the base's fault.
  static_cast<void>(quern::load_adapter(trained, out / "adapter"));
  try {
    return quern::with_exact_base(trained, out / "adapter");
  } catch (const quern::InputError& error) {
    quern::detail::fail(
        "cannot merge the adapter: ", error.what(), ". It is safe in ", (out / "adapter").string(),
        quern::detail::path_exists(out / "model") ? ", and the model beside it is an earlier one" : "",
        "; to merge it, restore the base that it was trained on and run the same command with --resume");
  }
}

quern::Settings settings_for(const Flags& flags, const Model& model) {
  std::string targets;
  for (const std::string& target : std::set(flags.lora.targets.begin(), flags.lora.targets.end()))
    targets += (targets.empty() ? "" : ",") + target;
  return {{"the base model", model.source()->fingerprint},
          {"--lora-rank", message(flags.lora.rank)},
          {"--lora-alpha", message(flags.lora.alpha.value_or(2 * static_cast<double>(flags.lora.rank)))},
          {"--lora-targets", targets.empty() ? "the default" : targets},
          {"--quantize", flags.quantize.empty() ? "off" : flags.quantize}};
}

Index default_length(const quern::ModelSource& source) { return std::min<Index>(source.config.context, 2048); }

void train(Flags& flags, Run& run) {
  const bool lora = flags.lora.rank > 0;
  // No file is read before the ranks have met, so that they can tell each other of one that is missing.
  const quern::ModelSource source = quern::read_model_source(flags.model);
  if (flags.run.seq == 0) flags.run.seq = default_length(source);
  require(lora || !source.quantization, flags.model,
          " is quantized, so only an adapter can train on it; give --lora-rank");
  if (source.quantization && !flags.quantize.empty())
    std::cerr << "warning: " << flags.model
              << " is quantized already, and --quantize leaves those layers as they are\n";
  require(flags.run.seq <= source.config.usable_context(), "--seq ", flags.run.seq,
          " is more than the model's context of ", source.config.usable_context());
  for (const std::string& warning : quern::detail::left_out_warnings(source)) {
    if (!flags.no_merge) std::cerr << "warning: " << warning << '\n';
  }
  const auto original = quern::Tokenizer::load(flags.model);
  const quern::ChatFormat format = choose_format(flags, original, run);
  const Index added = format.tokenizer().vocab() - original.vocab();
  if (added > 0) std::cerr << "control tokens added to the tokenizer and the model: " << added << '\n';
  if (lora) flags.lora.tokens = named_and_new_tokens(flags.tokens, format.tokenizer(), original.vocab());
  std::vector<quern::TokenId> added_in_use;
  Task task = make_task(flags, source, format, run, added_in_use);

  Model model = load(flags, source, {original.vocab(), added, original.end_of_text()}, run);
  quern::LoraOptions options = flags.lora;
  options.seed = static_cast<std::uint64_t>(flags.run.seed);
  if (lora && flags.tokens.empty() && !flags.as_first_release) add_untrained(model, added_in_use, options.tokens);
  const auto adapter = lora ? model.add_adapter(options) : quern::Adapter<Backend>();
  task.settings = settings_for(flags, model);
  if (!options.tokens.empty()) {
    task.settings["--lora-tokens"] = spelled(options.tokens, format.tokenizer());
    std::cerr << "the rows of these tokens train too: " << task.settings["--lora-tokens"] << '\n';
  }
  if (options.dropout > 0) task.settings["--lora-dropout"] = message(options.dropout);
  if (flags.chat.chooses_template()) task.settings["the chat template"] = flags.chat.digest(format);
  task.base_checksum = model.source()->checksum;
  task.save = [&](const std::filesystem::path& out) {
    if (lora) {
      format.tokenizer().save(out / "adapter");
      quern::save_adapter(adapter, out / "adapter", source);
      // One from before a resume would no longer match the adapter.
      if (flags.no_merge) quern::detail::remove_model_files(out / "model");
      if (flags.no_merge) return out / "adapter";
      std::cerr << "saved " << (out / "adapter").string() << ", and merging it into the model\n";
    }
    const bool copies_files = added == 0 && !quern::detail::needs_plain_class(original.pipeline()) &&
                              format.tokenizer().chat_template() == original.chat_template() &&
                              format.tokenizer().end_of_text() == original.end_of_text();
    quern::save_pretrained(lora ? model_to_merge(flags, run, model, out) : model, out / "model",
                           copies_files ? std::nullopt : std::optional(format.tokenizer()),
                           {.stop_ids = format.stop_ids()});
    return out / "model";
  };
  Optimizer optimizer = run.make_optimizer(model.parameters(), task.steps,
                                           quern::finetuning_recipe(model.config(), run.uses_muon(), lora));
  run.train(model, optimizer, task);
}

void run(Flags flags) {
  require(flags.lora.rank > 0 || (flags.quantize.empty() && !flags.no_merge && !flags.lora.alpha &&
                                  flags.lora.targets.empty() && flags.lora.dropout == 0),
          "the other LoRA flags need a --lora-rank above 0");
  require(flags.lora.dropout < 1, "--lora-dropout must be below 1");
  if (flags.dry_run) {
    if (flags.run.seq == 0) flags.run.seq = default_length(quern::read_model_source(flags.model));
    const quern::ChatFormat format = flags.chat.format_for(quern::Tokenizer::load(flags.model));
    const auto rows = open(flags, find_conversation_files(flags.data, {.output = flags.run.out}), format);
    for (Index at = 0; at < rows.size() && std::cout; ++at) {
      if (flags.show) std::cout << "==> " << rows.locate(at, 0) << " <==\n";
      std::cout << (flags.show ? marked_text(rows.sample(at), format.tokenizer()) : rows.padded(at).json()) << '\n';
    }
    return;
  }
  quern::detail::refuse_output_in_source(flags.model, flags.run.out);
  launch(flags.run, [&](Run& run) { train(flags, run); });
}

}  // namespace finetune

void add_finetune(CLI::App& app) {
  const auto flags = std::make_shared<finetune::Flags>();
  CLI::App& command = *app.add_subcommand("finetune", "Fine-tune a pretrained model on conversations");
  flags->add_to(command);
  command.footer(
      "Example:\n  quern finetune --model SmolLM2-135M-Instruct --data chat.jsonl --lora-rank 16 --out runs/chat");
  command.callback([flags, &command] {
    flags->run.config = config_of(command);
    finetune::run(*flags);
  });
}

}  // namespace program
