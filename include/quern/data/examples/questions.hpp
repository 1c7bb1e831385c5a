// Multiple-choice questions, worded as lm-evaluation-harness words them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quern/data/examples/example_set.hpp"
#include "quern/data/input_files.hpp"

namespace quern {

/// A choice is scored as " " + choice after the query.
struct Question {
  std::string query{};
  std::vector<std::string> choices{};
  Index gold = 0;
  /// Goes before any few-shot examples, which are those that have the same one. MMLU's names the subject.
  std::string introduction{};

  std::uint64_t digest() const;
};

/// A row has a `query`, `choices` and `gold`, or is as ARC, HellaSwag or MMLU are published. Only the options that
/// concern files and broken rows are used.
ExampleSet<Question> read_questions(const Paths& paths, const ExampleOptions& options = {});

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/examples/questions-inl.hpp"
#endif
