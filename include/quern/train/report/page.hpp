// The page that shows a run. It needs no other file, no network and no script.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "quern/io/progress.hpp"
#include "quern/io/terminal.hpp"
#include "quern/train/metrics.hpp"
#include "quern/train/report/series.hpp"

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
  Index steps = 0;  ///< at which the run will end
  std::map<std::string, std::string> settings{};

  Index step() const { return last_.step; }

  void add(const StepMetrics& metrics);

  /// The first stays, for comparison with the last few.
  void add(TextSample sample);

  std::string html() const;

 private:
  static constexpr std::size_t most_samples = 6, most_terms = 16;

  std::string heading() const;
  std::string figures() const;
  std::string charts() const;
  std::string samples() const;
  std::string table() const;

  Series loss_, validation_, lr_, throughput_, grad_norm_, skipped_;
  std::map<std::string, Series> terms_;
  StepMetrics last_;
  std::optional<double> last_validation_;
  std::optional<std::pair<Index, double>> best_;
  Index skipped_count_ = 0;
  double tokens_ = 0, seconds_ = 0;
  std::deque<TextSample> samples_;
};

}  // namespace quern::detail::report

#ifndef QUERN_COMPILED
#include "quern/train/report/page-inl.hpp"
#endif
