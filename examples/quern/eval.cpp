// quern eval: a model's loss, its accuracy on questions or pairs, or the score of what it writes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <memory>
#include <numbers>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "commands.hpp"
#include "conversations.hpp"
#include "eval_flags.hpp"
#include "quern/quern.hpp"

namespace program {
namespace eval {

using quern::detail::Json;
using quern::detail::message;
using quern::detail::require;
using Model = quern::Decoder<Backend>;

struct Result {
  Json summary = Json::object();
  std::string text{};
  std::vector<Json> rows{};
};

/// As in "0.4150 ± 0.0349".
std::string with_error(const quern::Estimate& estimate) {
  return message(std::fixed, std::setprecision(4), estimate.mean,
                 estimate.rows > 1 ? message(" ± ", std::fixed, std::setprecision(4), estimate.standard_error) : "");
}

/// The keys that the first release printed come first, in its order and spacing.
std::string summary_line(Json summary) {
  std::string line;
  const auto add = [&](const std::string& key, const Json& value) {
    line += message(line.empty() ? "{\"" : ", \"", key, "\": ");
    const bool is_real = value.is_number_float() && std::isfinite(value.get<double>());
    line += is_real ? message(std::setprecision(9), value.get<double>()) : quern::detail::print_json(value);
  };
  for (const char* key : {"loss", "tokens", "bits_per_byte"}) {
    if (summary.contains(key)) add(key, summary[key]);
    summary.erase(key);
  }
  for (const auto& [key, value] : summary.items()) add(key, value);
  return line + '}';
}

Index limited(const Flags& flags, Index rows) { return flags.limit > 0 ? std::min(flags.limit, rows) : rows; }

quern::ScoreOptions scoring(const Flags& flags, Index length, quern::ProgressBar& bar) {
  quern::ScoreOptions options{.on_progress = [&bar](Index done, Index) { bar.update(done); }};
  if (flags.compute.micro_batch > 0)
    options.batch_tokens = std::min<Index>(flags.compute.micro_batch, 1 << 16) * length;
  else if (!std::same_as<Backend, quern::Cpu>)
    options.batch_tokens = 4096;
  return options;
}

bool names_conversations(const CorpusFlags& corpus) {
  using namespace quern::detail;
  if (corpus.data.empty() || !corpus.dtype.empty()) return false;
  const std::filesystem::path first = corpus.data.front();
  const std::string extension = content_extension(first);
  return is_named_jsonl(first) || is_named_csv(first) || extension == ".json" || extension == ".parquet" ||
         extension == ".arrow" || first == "-" || container_at(first) != Container::none ||
         !saved_dataset_files(first).empty();
}

quern::ConversationDataset open_rows(const Flags& flags, Index length) {
  const quern::ChatFormat format = flags.chat.format_for(tokenizer_of(flags.model, flags.adapter));
  return open_conversations(find_conversation_files(flags.corpus.data, {}), format,
                            {.sequence_length = length,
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

Result measure_loss(const Flags& flags, const Model& model, Index wanted) {
  std::optional<quern::Tokenizer> tokenizer;
  if (model.source()->tokenizer_files.contains("tokenizer.json")) tokenizer = quern::Tokenizer::load(flags.model);
  std::optional<quern::ConversationDataset> conversations;
  if (names_conversations(flags.corpus)) conversations = open_rows(flags, wanted);
  const quern::AnySampleSource source =
      conversations ? quern::AnySampleSource(*conversations)
                    : open_data(flags, flags.corpus.options(wanted, model.vocab(), tokenizer), tokenizer);
  quern::check_ids_if_small(source, model.vocab());

  // A conversation may be several samples.
  std::vector<Index> starts;
  for (Index at = 0; at < source.size(); ++at) {
    if (!conversations || at == 0 || conversations->rows_of(at)[0] != conversations->rows_of(at - 1)[0])
      starts.push_back(at);
  }
  const Index rows = limited(flags, std::ssize(starts));
  starts.push_back(source.size());
  const bool is_text = flags.corpus.data.empty();
  Index bytes = 0;
  const auto samples_of = [&](Index row) {
    std::vector<quern::Sample> samples;
    for (Index at = starts[row]; at < starts[row + 1]; ++at)
      samples.push_back(quern::detail::checked_sample(source, at, model.vocab()));
    for (const quern::TokenId id : samples[0].labels) bytes += is_text && id >= 0 ? tokenizer->byte_length(id) : 0;
    return samples;
  };
  quern::ProgressBar bar(std::cerr, {"eval", rows, conversations ? "rows" : "sequences"});
  Result result;
  std::vector<double> losses, counts;
  Index tokens = 0;
  for (const auto& scores : quern::score_rows(model, rows, samples_of, scoring(flags, source.sequence_length(), bar))) {
    const Index first = starts[losses.size()];
    quern::Score all;
    for (const auto& [sum, count] : scores) all = {all.log_probability + sum, all.tokens + count};
    losses.push_back(-all.log_probability);
    counts.push_back(static_cast<double>(all.tokens));
    tokens += all.tokens;
    if (flags.each_row.empty()) continue;
    result.rows.push_back(
        {{"place", conversations ? conversations->place(conversations->rows_of(first)[0]) : source.locate(first, 0)},
         {"loss", losses.back() / counts.back()},
         {"tokens", all.tokens}});
  }
  bar.finish();
  const quern::Estimate loss = quern::estimate_ratio(losses, counts);
  if (!std::isfinite(loss.mean)) throw quern::Error(flags.model + " gives a loss that is not finite");
  const double bits =
      loss.mean * static_cast<double>(tokens) / std::numbers::ln2 / static_cast<double>(std::max<Index>(bytes, 1));
  result.summary = {{"loss", loss.mean}, {"tokens", tokens}, {"rows", rows}, {"standard_error", loss.standard_error}};
  if (is_text) result.summary["bits_per_byte"] = bits;
  result.text =
      message(std::fixed, std::setprecision(4), "loss ", loss.mean, " nats a token, over ", tokens, " tokens");
  if (is_text) result.text += message(std::fixed, std::setprecision(4), "; ", bits, " bits a byte");
  // Scripts read the line of the result as the first release printed it.
  if (rows > 1 && !flags.json)
    std::cerr << message(std::fixed, std::setprecision(4), "standard error ", loss.standard_error, '\n');
  return result;
}

quern::ExampleOptions example_options(const Flags& flags, Index length) {
  return {.sequence_length = length,
          .raw_text = flags.raw_text,
          .skip_bad_rows = flags.skip_bad_rows,
          .skip_unwritable_rows = flags.skip_unwritable_rows,
          .threads = as_int(flags.compute.threads),
          .field = flags.corpus.field};
}

Files files_of(const std::vector<std::string>& patterns) { return find_conversation_files(patterns, {}); }

template <quern::Example E>
Result result_of(const quern::ChoiceResults& found, const quern::ExampleSet<E>& examples) {
  Result result{{{"accuracy", found.accuracy.mean},
                 {"standard_error", found.accuracy.standard_error},
                 {"accuracy_norm", found.accuracy_norm.mean},
                 {"standard_error_norm", found.accuracy_norm.standard_error},
                 {"rows", examples.size()}},
                message("accuracy ", with_error(found.accuracy), ", or ", with_error(found.accuracy_norm),
                        " normalized by length, over ", examples.size(), " rows")};
  for (const auto& [log_probabilities, gold, picked, picked_norm] : found.rows) {
    result.rows.push_back({{"place", examples.place(std::ssize(result.rows))},
                           {"log_probabilities", log_probabilities},
                           {"gold", gold},
                           {"picked", picked},
                           {"picked_norm", picked_norm},
                           {"correct", picked == gold}});
  }
  return result;
}

void tell_of_own_shots(Index left) {
  require(left > 0, "--shots leaves no row of --data to evaluate; give --shots-from");
  std::cerr << "rows that are among the few-shot examples are not scored, so " << left << " are left to evaluate\n";
}

Result measure_choices(const Flags& flags, const Model& model, Index length) {
  const auto open = [&](const Files& files) {
    return open_examples(files, example_options(flags, length), "", quern::read_questions);
  };
  quern::ExampleSet<quern::Question> questions = open(files_of(flags.corpus.data));
  quern::ChoiceOptions options{.shots = flags.shots, .context = length};
  if (flags.shots > 0) {
    const auto source = flags.shots_from.empty() ? questions : open(files_of({flags.shots_from}));
    std::map<std::string, Index> taken;
    std::set<std::uint64_t> shown;
    for (Index at = 0; at < source.size(); ++at) {
      const quern::Question example = source[at];
      if (++taken[example.introduction] <= flags.shots) shown.insert(options.examples.emplace_back(example).digest());
    }
    std::vector<Index> rest;
    for (Index at = 0; at < questions.size(); ++at) {
      if (!shown.contains(questions[at].digest())) rest.push_back(at);
    }
    if (std::ssize(rest) < questions.size()) tell_of_own_shots(std::ssize(rest));
    questions = questions.select(rest);
  }
  questions = questions.part(0, limited(flags, questions.size()));
  quern::ProgressBar bar(std::cerr, {"eval", questions.size(), "rows"});
  options.scoring = scoring(flags, length, bar);
  const quern::ChoiceResults found =
      quern::evaluate_choices(model, tokenizer_of(flags.model, flags.adapter), questions, options);
  bar.finish();
  if (found.cut > 0)
    std::cerr << "warning: " << found.cut << " rows were longer than " << length << " tokens, and lost their start\n";
  return result_of(found, questions);
}

Result measure_preferences(const Flags& flags, const Model& model, Index length) {
  const quern::ChatFormat format = flags.chat.format_for(tokenizer_of(flags.model, flags.adapter));
  auto pairs = open_examples(
      files_of(flags.corpus.data), example_options(flags, length), in_format(format),
      [&](const Files& files, const auto& options) { return quern::read_preferences(files, format, options); });
  pairs = pairs.part(0, limited(flags, pairs.size()));
  quern::ProgressBar bar(std::cerr, {"eval", pairs.size(), "pairs"});
  const quern::ChoiceResults found = quern::evaluate_preferences(model, pairs, scoring(flags, length, bar));
  bar.finish();
  return result_of(found, pairs);
}

quern::ExampleSet<quern::Prompt> open_prompts(const Flags& flags, const quern::ChatFormat& format, Index length) {
  quern::PromptOptions wanted = quern::prompts_for(flags.reward.rewards(), flags.sampling.max_tokens);
  wanted.replies_are_answers = true;
  const auto open = [&](const Files& files, const quern::PromptOptions& how) {
    return open_examples(
        files, example_options(flags, length), in_format(format),
        [&](const Files& paths, const auto& options) { return quern::read_prompts(paths, format, options, how); },
        !flags.reward.command_line.empty());
  };
  const Files files = files_of(flags.corpus.data);
  if (flags.shots == 0) return open(files, wanted);
  const auto can_be_read_twice = [](const auto& file) {
    return quern::detail::is_folder(file) || std::filesystem::is_regular_file(file);
  };
  require(!flags.shots_from.empty() || std::ranges::all_of(files, can_be_read_twice),
          "--shots needs --shots-from when --data is a pipe");
  const auto source = open(flags.shots_from.empty() ? files : files_of({flags.shots_from}), {0, true, true});
  require(source.size() >= flags.shots, "there are only ", source.size(), " examples, and --shots is ", flags.shots);
  for (Index at = 0; at < flags.shots; ++at) wanted.shots.push_back(source[at]);
  const auto all = open(files, wanted);
  std::vector<Index> rest;
  for (Index at = 0; at < all.size(); ++at) {
    if (std::ranges::count(wanted.shots, all[at].row, &quern::Prompt::row) == 0) rest.push_back(at);
  }
  if (std::ssize(rest) < all.size()) tell_of_own_shots(std::ssize(rest));
  return all.select(rest);
}

Result measure_replies(const Flags& flags, const Model& model, Index length) {
  const quern::ChatFormat format = flags.chat.format_for(tokenizer_of(flags.model, flags.adapter));
  auto prompts = open_prompts(flags, format, length);
  if (const Index dropped = prompts.report().dropped; dropped > 0)
    std::cerr << "warning: " << dropped << " rows are not scored, since their prompts leave no room for --max-tokens\n";
  prompts = prompts.part(0, limited(flags, prompts.size()));
  quern::ProgressBar bar(std::cerr, {"eval", prompts.size(), "rows"});
  const std::vector<quern::Reward> rewards = flags.reward.rewards();
  quern::ReplyOptions options{flags.sampling, [&](Index done, Index) { bar.update(done); }};
  options.sampling.seed = static_cast<std::uint64_t>(flags.seed);
  quern::Generator generator(model, flags.raw_text ? tokenizer_of(flags.model, flags.adapter) : format.tokenizer(),
                             {.max_sequences = flags.compute.micro_batch > 0 ? flags.compute.micro_batch : 32});
  const quern::ReplyResults found = quern::evaluate_replies(generator, prompts, rewards, options);
  bar.finish();

  Result result{{{"rows", prompts.size()}, {"standard_error", found.means[0].standard_error}}};
  for (std::size_t kind = 0; kind < rewards.size(); ++kind) {
    result.summary[rewards[kind].name] = found.means[kind].mean;
    if (kind > 0) result.summary["standard_error_" + rewards[kind].name] = found.means[kind].standard_error;
    result.text += message(rewards[kind].name, ' ', with_error(found.means[kind]), ", ");
  }
  result.text += message("over ", prompts.size(), " rows");
  Index unfinished = 0;
  for (const quern::ReplyResult& row : found.rows) {
    Json& line = result.rows.emplace_back(Json{{"place", prompts.place(std::ssize(result.rows))},
                                               {"text", row.text},
                                               {"answers", row.answers},
                                               {"finished", row.is_finished}});
    for (std::size_t kind = 0; kind < rewards.size(); ++kind) line[rewards[kind].name] = row.scores[kind];
    unfinished += row.is_finished ? 0 : 1;
  }
  if (unfinished > 0) std::cerr << "warning: " << unfinished << " replies were cut off by --max-tokens\n";
  return result;
}

/// It is opened before the work begins, so that a path which cannot be written costs nothing.
std::unique_ptr<quern::AtomicFile> open_row_file(const Flags& flags) {
  if (flags.each_row.empty()) return nullptr;
  Files inputs = quern::find_input_files(flags.corpus.data.empty() ? flags.corpus.text : flags.corpus.data, {}).files;
  inputs.emplace_back(flags.shots_from);
  for (const std::filesystem::path& input : inputs) {
    std::error_code absent;
    require(!std::filesystem::equivalent(input, flags.each_row, absent), "--each-row would replace ", input.string(),
            ", which is an input");
  }
  return std::make_unique<quern::AtomicFile>(flags.each_row);
}

void run(const Flags& flags) {
  const quern::ExitGuard guard;
  const std::unique_ptr<quern::AtomicFile> row_file = open_row_file(flags);
  Backend backend(flags.compute.backend_options());
  const Model model = quern::load_with_adapter(flags.model, flags.adapter,
                                               {.precision = flags.compute.dtype(), .frozen = true}, backend);
  const Index length = flags.seq > 0          ? flags.seq
                       : flags.task == "loss" ? std::min<Index>(model.context(), 2048)
                                              : model.context();
  if (length > model.context())
    std::cerr << "warning: the model is meant for at most " << model.context() << " tokens\n";
  const auto measure = flags.task == "loss"          ? measure_loss
                       : flags.task == "choices"     ? measure_choices
                       : flags.task == "preferences" ? measure_preferences
                                                     : measure_replies;
  const Result result = measure(flags, model, length);
  print_profile(backend, flags.compute);
  std::cout << (flags.json ? summary_line(result.summary) : result.text) << '\n';
  if (!row_file) return;
  for (const Json& row : result.rows) row_file->write(quern::detail::print_json(row) + '\n');
  row_file->commit();
}

}  // namespace eval

void add_eval(CLI::App& app) {
  const auto flags = std::make_shared<eval::Flags>();
  CLI::App& command = *app.add_subcommand("eval", "Measure a model's loss or accuracy");
  flags->add_to(command);
  command.footer(
      "Examples:\n  quern eval --model runs/book/model --text sequel.txt\n  quern eval --model runs/chat --task "
      "choices --data arc.jsonl --shots 5");
  command.callback([flags, &command] {
    flags->settle(command);
    eval::run(*flags);
  });
}

}  // namespace program
