// The extra terms of a step's losses, summed over its micro-batches and ranks.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "quern/dist/communicator.hpp"
#include "quern/io/checksum.hpp"
#include "quern/nn/loss.hpp"

namespace quern::detail {

template <Backend B>
class StepTerms {
 public:
  /// Reads nothing back, since the step is not over.
  void add(const Loss<B>& loss) {
    for (const LossTerm<B>& term : loss.terms) sums_[term.name].push_back(term.sum.detached());
  }

  /// Each term for a token. Every rank calls it.
  template <Communicator C>
  std::map<std::string, double> means(C& ranks, Index tokens) const {
    Checksum names;
    for (const auto& entry : sums_) names.add(entry.first + '\n');
    require_same_on_ranks(ranks, "the list of the loss's terms", names.value());
    std::map<std::string, double> all;
    for (const auto& [name, parts] : sums_) {
      double own = 0;
      for (const Tensor<B>& part : parts) own += part.item();
      for (const double sum : gather_values(ranks, own)) all[name] += sum;
      all[name] /= static_cast<double>(std::max<Index>(tokens, 1));
    }
    return all;
  }

 private:
  std::map<std::string, std::vector<Tensor<B>>> sums_;
};

}  // namespace quern::detail
