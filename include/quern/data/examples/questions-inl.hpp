// The definitions for questions.hpp.
#pragma once

#include <algorithm>
#include <charconv>

#include "quern/core/compiled.hpp"
#include "quern/data/examples/questions.hpp"
#include "quern/data/examples/scan.hpp"
#include "quern/text/jinja/letter_case.hpp"

namespace quern {
namespace detail {

class QuestionReader {
 public:
  explicit QuestionReader(const RowField& field) : object_(field) {}

  Question read(RowNotes& notes) {
    const bool has_query = object_.peek({"query"}).has_value();
    if (!has_query && object_.peek({"endings"})) {
      read_hellaswag();
    } else if (!has_query && object_.peek({"answerkey"})) {
      read_arc();
    } else if (!has_query && object_.peek({"question"})) {
      read_mmlu();
    } else {
      if (!has_query)
        object_.field().refuse(
            R"(needs a "query", "choices" and "gold", or the keys of ARC, HellaSwag or MMLU; its keys are )",
            object_.names());
      question_.query = text_of(object_.need({"query"}));
      question_.choices = texts_of(object_.need({"choices"}));
      question_.gold = index_of(object_.need({"gold", "label", "answer"}), question_.choices);
    }
    if (strip(question_.query).empty()) object_.field().refuse("has an empty query");
    object_.take({"id"});
    object_.list_unused(notes.unused_keys);
    return question_;
  }

 private:
  /// A spreadsheet makes a number of "42".
  static std::string text_of(const RowField& field) {
    return field.value().is_number() ? jinja::json_of(field.value()) : std::string(field.text());
  }

  static std::vector<std::string> texts_of(const RowField& field) {
    const RowField list = field.unquoted();
    if (list.size() < 2) field.refuse("must list two or more");
    std::vector<std::string> texts;
    for (std::size_t at = 0; at < list.size(); ++at) {
      if (texts.emplace_back(text_of(list[at])).empty()) list[at].refuse("is empty");
    }
    return texts;
  }

  /// A number counts from 0, also as text. Other text is one of the choices, or a letter.
  static Index index_of(const RowField& field, const std::vector<std::string>& choices) {
    const std::string whole = text_of(field);
    const std::string_view text =
        strip(whole.ends_with(".0") ? std::string_view(whole).substr(0, whole.size() - 2) : whole);
    if (text.empty()) field.refuse("is empty, as in a test set whose answers are not published");
    Index index = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), index).ptr != text.data() + text.size()) {
      index = std::ranges::find(choices, whole) - choices.begin();
      if (index == std::ssize(choices) && text.size() == 1) index = ascii_lower(text)[0] - 'a';
    }
    if (index < 0 || index >= std::ssize(choices))
      field.refuse("is ", whole.substr(0, 40), ", but must be the index of a choice, from 0 to ", choices.size() - 1);
    return index;
  }

  /// As on the Hugging Face hub, with lists of texts and labels, or as first published, with a stem.
  void read_arc() {
    const RowField question = object_.need({"question"});
    const RowField choices =
        question.is_object() ? RowObject(question).need({"choices"}) : object_.need({"choices"}).unquoted();
    std::vector<std::string> labels;
    if (choices.is_object()) {
      question_.choices = texts_of(RowObject(choices).need({"text"}));
      labels = texts_of(RowObject(choices).need({"label"}));
    }
    for (std::size_t at = 0; !choices.is_object() && at < choices.size(); ++at) {
      question_.choices.push_back(text_of(RowObject(choices[at]).need({"text"})));
      labels.push_back(text_of(RowObject(choices[at]).need({"label"})));
    }
    if (labels.size() != question_.choices.size() || labels.size() < 2)
      choices.refuse("needs two or more texts, and a label for each");
    question_.query = message(
        "Question: ", text_of(question.is_object() ? RowObject(question).need({"stem"}) : question), "\nAnswer:");
    const RowField key = object_.need({"answerkey"});
    question_.gold = std::ranges::find(labels, strip(text_of(key))) - labels.begin();
    if (question_.gold == std::ssize(labels)) key.refuse("is not the label of any choice");
  }

  static std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
    std::string result;
    for (const std::string_view part : split_at(text, from)) result.append(part).append(to);
    return result.substr(0, result.size() - to.size());
  }

  /// Its WikiHow rows have marks such as [header] and [step].
  static std::string without_marks(std::string_view whole) {
    std::string text = replaced(strip(whole), " [title]", ". ");
    for (std::size_t at = text.find('['); at != std::string::npos; at = text.find('[', at)) {
      const std::size_t end = text.find_first_of("]\n", at);
      if (end == std::string::npos) break;
      text[end] == ']' ? void(text.erase(at, end + 1 - at)) : void(at = end);
    }
    return replaced(text, "  ", " ");
  }

  void read_hellaswag() {
    jinja::Arena& arena = object_.field().arena();
    const std::optional<RowField> second = object_.take({"ctx_b"});
    const jinja::Text rest = jinja::copied_text(arena, second ? text_of(*second) : "");
    const jinja::Text capitalized = jinja::with_capitals(arena, rest, jinja::Capitals::first);
    question_.query = without_marks(message(text_of(object_.need({"activity_label"})), ": ",
                                            text_of(object_.need({"ctx_a"})), ' ', capitalized.view()));
    for (const std::string& ending : texts_of(object_.need({"endings"})))
      question_.choices.push_back(without_marks(ending));
    question_.gold = index_of(object_.need({"label"}), question_.choices);
    for (const std::string_view key : {"ind", "ctx", "source_id", "split", "split_type"}) object_.take({key});
  }

  /// The choices are listed in the query, and their letters are scored.
  void read_mmlu() {
    std::vector<std::string> texts;
    for (char letter = 'a'; const auto column = object_.take_filled({std::string_view(&letter, 1)}); ++letter)
      texts.push_back(text_of(*column));
    if (texts.size() < 2) texts = texts_of(object_.need({"choices", "options"}));
    if (texts.size() > 26) object_.field().refuse("has more choices than there are letters");
    question_.query = strip(text_of(object_.need({"question"})));
    for (char letter = 'A'; const std::string& text : texts) {
      question_.query += message('\n', letter, ". ", text);
      question_.choices.emplace_back(1, letter++);
    }
    question_.query += "\nAnswer:";
    const RowField answer = object_.need({"answer", "gold", "label"});
    const bool is_letter = std::ranges::count(question_.choices, text_of(answer)) > 0;
    question_.gold = index_of(answer, is_letter ? question_.choices : texts);
    if (const auto subject = object_.take_filled({"subject"})) {
      question_.introduction = message("The following are multiple choice questions (with answers) about ",
                                       replaced(subject->text(), "_", " "), ".\n\n");
    }
  }

  RowObject object_;
  Question question_;
};

}  // namespace detail

QUERN_INLINE std::uint64_t Question::digest() const {
  detail::Digest all;
  all.add(introduction);
  all.add(query);
  for (const std::string& choice : choices) all.add(choice);
  all.add(static_cast<std::uint64_t>(gold));
  return all.value();
}

QUERN_INLINE ExampleSet<Question> read_questions(const Paths& paths, const ExampleOptions& options) {
  using namespace detail;
  return scan_examples<Question>(paths, options, RowKind::question, [](const RowField& field, RowNotes& notes) {
    return QuestionReader(field).read(notes);
  });
}

}  // namespace quern
