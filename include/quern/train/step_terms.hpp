// The terms and measures of some losses, summed over micro-batches and ranks.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "quern/dist/communicator.hpp"
#include "quern/nn/loss.hpp"

namespace quern::detail {

struct Total {
  double sum = 0;
  Index count = 0;
};

/// By name. The ranks need not have the same names.
struct LossTotals {
  Total loss{};
  Index tokens = 0;
  std::map<std::string, Total> terms{}, measures{};

  /// Adds those of the other ranks, which all call it.
  void gather(const AnyRanks& ranks);

  std::map<std::string, double> term_means() const;
  std::map<std::string, double> measure_means() const;
};

template <Backend B>
class StepTerms {
 public:
  /// Reads nothing back, since the step is not over.
  void add(const Loss<B>& loss) {
    totals_.loss.count += loss.count;
    totals_.tokens += loss.tokens.value_or(loss.count);
    for (const LossTerm<B>& term : loss.terms) unread_.emplace_back(&totals_.terms[term.name], term.sum.detached());
    for (const auto& [name, sum, count] : loss.measures) {
      require(sum && sum.size() == 1 && count >= 0, "the measure \"", name, "\" needs one number and a count");
      totals_.measures[name].count += count;
      unread_.emplace_back(&totals_.measures[name], sum.detached());
    }
  }

  /// Waits for the backend.
  LossTotals& read() {
    for (const auto& [total, sum] : std::exchange(unread_, {})) total->sum += sum.item();
    return totals_;
  }

 private:
  LossTotals totals_;
  std::vector<std::pair<Total*, Tensor<B>>> unread_;
};

}  // namespace quern::detail

#ifndef QUERN_COMPILED
#include "quern/train/step_terms-inl.hpp"
#endif
