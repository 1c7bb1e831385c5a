// How finetune and eval open conversations and other rows, and what they say about them.
#pragma once

#include <concepts>
#include <filesystem>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "containers.hpp"
#include "data_files.hpp"
#include "flag_names.hpp"
#include "quern/data/conversations/conversation_dataset.hpp"
#include "quern/data/examples/example_set.hpp"
#include "quern/io/progress.hpp"
#include "quern/io/terminal.hpp"

namespace program {

using Files = std::vector<std::filesystem::path>;

inline Files find_conversation_files(const std::vector<std::string>& patterns, quern::InputOptions inputs) {
  inputs.walk_folders = false;
  quern::InputFiles found = quern::find_input_files(patterns, inputs);
  report_passed_over(found.passed_over);
  return std::move(found.files);
}

inline std::function<void(quern::Index, quern::Index)> show_checking(std::optional<quern::ProgressBar>& bar) {
  return [&bar](quern::Index done, quern::Index rows) {
    if (!bar && done < rows) bar.emplace(std::cerr, quern::ProgressOptions{"check", rows, "rows"});
    if (bar) bar->update(done);
  };
}

inline std::string in_format(const quern::ChatFormat& format) {
  return quern::detail::message(", in the ", format.name() == "template" ? "template's" : format.name(), " format");
}

inline void report_rows(const Files& files, const quern::ConversationReport& report, const std::string& how) {
  for (const std::string& fault : report.faults) std::cerr << "skipped " << with_flag_names(fault) << '\n';
  std::cerr << files.front().string() << (files.size() > 1 ? " and others" : "") << how << ": " << report.summary()
            << '\n';
  for (const std::string& warning : report.warnings())
    std::cerr << "warning: " << with_flag_names(quern::detail::printable(warning)) << '\n';
}

/// `read` takes the files and the options. Keys that it leaves go to a reward's command if that `sees_rows`.
template <std::invocable<const Files&, const quern::ExampleOptions&> Read>
auto open_examples(const Files& files, quern::ExampleOptions options, const std::string& how, const Read& read,
                   bool sees_rows = false) {
  std::optional<quern::ProgressBar> bar;
  options.containers = containers();
  options.on_progress = show_checking(bar);
  auto examples = read(files, options);
  bar.reset();
  quern::ConversationReport report = examples.report();
  if (sees_rows) report.unused_keys.clear();
  report_rows(files, report, options.raw_text ? "" : how);
  return examples;
}

inline quern::ConversationDataset open_conversations(const Files& files, const quern::ChatFormat& format,
                                                     quern::ConversationOptions options) {
  std::optional<quern::ProgressBar> bar;
  options.containers = containers();
  options.on_progress = show_checking(bar);
  const quern::ConversationDataset rows(files, format, options);
  bar.reset();
  report_rows(files, rows.report(), in_format(format));
  for (const std::string& end : format.stop_strings())
    std::cerr << "warning: the template ends a turn with " << end << ", which is no token of this tokenizer\n";
  return rows;
}

/// A sample's text, with what is trained between ⟦ and ⟧.
inline std::string marked_text(const quern::Sample& sample, const quern::Tokenizer& tokenizer) {
  std::string text;
  bool was_trained = false;
  for (std::size_t at = 0; at <= sample.inputs.size(); ++at) {
    const bool is_trained = at > 0 && sample.labels[at - 1] != quern::ignored_label;
    if (std::exchange(was_trained, is_trained) != is_trained) text += is_trained ? "⟦" : "⟧";
    // The last id of a conversation that was cut is only a label.
    if (is_trained || at < sample.inputs.size())
      text += tokenizer.token_bytes(is_trained ? sample.labels[at - 1] : sample.inputs[at]);
  }
  return quern::detail::printable(was_trained ? text + "⟧" : text);
}

}  // namespace program
