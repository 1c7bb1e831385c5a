// The page that shows a run. It needs no other file, no network and no script.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>

#include "quern/io/progress.hpp"
#include "quern/io/terminal.hpp"
#include "quern/train/report/history.hpp"

namespace quern::detail::report {

/// What the model wrote after a prompt.
struct TextSample {
  Index step = 0;
  std::string prompt{}, text{};
};

/// Its size, and the time to print it, do not grow with the run.
class Page {
 public:
  std::string title{}, status{}, error{};
  std::string unit = "nats a token";  ///< of the loss
  std::string command{};              ///< that starts such a run
  Index steps = 0;                    ///< at which the run will end
  std::map<std::string, std::string> settings{};

  Index step() const { return history_.last.step; }

  void add(const StepMetrics& metrics) { history_.add(metrics); }

  /// The first stays, for comparison with the last few.
  void add(TextSample sample);

  std::string html() const;

 private:
  static constexpr std::size_t most_samples = 6;

  std::string heading() const;
  std::string figures() const;
  std::string charts() const;
  std::string samples() const;
  std::string table() const;

  History history_;
  std::deque<TextSample> samples_;
};

}  // namespace quern::detail::report

#ifndef QUERN_COMPILED
#include "quern/train/report/page-inl.hpp"
#endif
