// The definitions for prompts.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/data/examples/prompt_reader.hpp"
#include "quern/data/examples/prompts.hpp"

namespace quern {
namespace detail {

class TaskReader : PromptReader {
 public:
  TaskReader(const RowField& field, ChatRow& row) : PromptReader(field, row) {}

  Prompt read(const ChatFormat& format, const ExampleOptions& options, const PromptOptions& wanted, RowNotes& notes) {
    if (const auto rejected = object_.take_filled(rejected_keys)) rejected->refuse("has no use with a prompt");
    if (const auto choices = object_.peek({"choices", "endings"});
        choices && object_.peek({"query", "question", "ctx_a"}))
      choices->refuse("would not be part of the prompt");
    read_prompt(options.field);
    Prompt prompt{.answers = read_answers(wanted.replies_are_answers), .row = jinja::json_of(object_.field().value())};
    if (turns_.empty()) object_.field().refuse(R"(needs a "prompt" or "messages"; its keys are )", keys());
    if (prompt.answers.empty() && wanted.needs_answer)
      object_.field().refuse(R"(has no "answer" to check a reply against; its keys are )", keys());
    if (wanted.check_answer) std::ranges::for_each(prompt.answers, wanted.check_answer);
    const bool is_raw = options.raw_text && is_text_;
    finish(format, is_raw, notes);
    prompt.text = turns_.back().content;
    is_raw ? encode_text(format.tokenizer(), wanted.shots, prompt) : encode_turns(format, wanted.shots, prompt);
    notes.tokens = std::ssize(prompt.ids);
    notes.whole = notes.tokens + std::max<Index>(wanted.reply_tokens - 1, 0);
    notes.is_dropped = notes.whole > options.sequence_length;
    return prompt;
  }

 private:
  std::vector<std::string> read_answers(bool takes_replies) {
    auto answer = object_.take_filled({"answer", "answers", "ground_truth", "solution", "gold", "target"});
    if (const auto rules = object_.peek({"reward_model"}); !answer && rules && rules->is_object())  // verl's
      answer = RowObject(*object_.take({"reward_model"})).take_filled({"ground_truth"});
    const bool ends_with_reply = !turns_.empty() && turns_.back().role == ChatRole::assistant;
    const auto reply = answer ? std::nullopt : object_.take_filled(reply_keys);
    if ((reply || ends_with_reply) && !takes_replies)
      object_.field().refuse("has a reply, where the model is to write its own");
    std::vector<std::string> answers;
    if (ends_with_reply) {
      if (!answer && !reply) answers.push_back(turns_.back().content);
      turns_.pop_back();
    }
    if (!answer) answer = reply;
    if (answer && answer->path(false) == object_.peek({"answers"}).value_or(object_.field()).path(false)) {
      if (answer->value().is_string() && Json::accept(answer->text())) answer = answer->unquoted();  // a cell of CSV
      if (answer->is_object()) answer = RowObject(*answer).need({"text"});                           // SQuAD's
    }
    if (answer && answer->is_vacant()) answer.reset();
    const bool is_list = answer && answer->is_list() && !(*answer)[0].is_object();
    for (std::size_t at = 0; answer && at < (is_list ? answer->size() : 1); ++at) {
      const RowField one = is_list ? (*answer)[at] : *answer;
      answers.push_back(messages_.text_of(one.is_list() && one.size() == 1 && MessageReader::is_message(one[0])
                                              ? RowObject(one[0]).need({"content", "value"})
                                              : one));
    }
    return answers;
  }

  static const std::string& answer_of(const Prompt& shot) {
    require(!shot.answers.empty(), "an example for few-shot prompts needs an answer");
    return shot.answers[0];
  }

  void encode_text(const Tokenizer& tokenizer, const std::vector<Prompt>& shots, Prompt& prompt) const {
    std::string text;
    for (const Prompt& shot : shots) text += message(shot.text, ' ', answer_of(shot), "\n\n");
    prompt.ids = encode_start(tokenizer, text + prompt.text, true);
    if (!shots.empty()) prompt.stop_strings = {"\n\n"};  // The model would go on to write the next example.
  }

  void encode_turns(const ChatFormat& format, const std::vector<Prompt>& shots, Prompt& prompt) const {
    const auto is_system = [](const ChatMessage& turn) { return turn.role == ChatRole::system; };
    const auto after_rules = std::ranges::find_if_not(turns_, is_system);
    require(after_rules != turns_.end(), "the prompt has only a system message");
    Conversation all(turns_.begin(), after_rules);
    for (const Prompt& shot : shots) {
      if (shot.conversation.empty()) all.push_back({ChatRole::user, shot.text});
      all.insert(all.end(), std::ranges::find_if_not(shot.conversation, is_system), shot.conversation.end());
      all.push_back({ChatRole::assistant, answer_of(shot)});
    }
    all.insert(all.end(), after_rules, turns_.end());
    prompt.ids = format.prompt(all, row_.context);
    prompt.stop_ids = format.stop_ids();
    prompt.stop_strings = format.stop_strings();
    prompt.conversation = turns_;
  }
};

}  // namespace detail

QUERN_INLINE std::uint64_t Prompt::digest() const {
  detail::Digest all;
  all.add(ids);
  for (const std::string& answer : answers) all.add(answer);
  all.add(row);
  return all.value();
}

QUERN_INLINE ExampleSet<Prompt> read_prompts(const Paths& paths, const ChatFormat& format,
                                             const ExampleOptions& options, const PromptOptions& wanted) {
  using namespace detail;
  return scan_examples<Prompt>(paths, options, RowKind::prompt,
                               [format, options, wanted](const RowField& field, RowNotes& notes) {
                                 ChatRow row;
                                 return TaskReader(field, row).read(format, options, wanted, notes);
                               });
}

}  // namespace quern
