// A mean, and how far it would move on another sample of the same size.
#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "quern/core/error.hpp"
#include "quern/core/index.hpp"

namespace quern {

/// The true value lies within two standard errors of the mean about 19 times in 20.
struct Estimate {
  double mean = 0;
  double standard_error = 0;  ///< NaN for a single row
  Index rows = 0;
};

/// The total of the sums over that of the counts, such as a loss for a token. The rows are taken to be independent, but
/// not the tokens within one.
inline Estimate estimate_ratio(std::span<const double> sums, std::span<const double> counts) {
  detail::require(!sums.empty() && sums.size() == counts.size(), "cannot estimate from ", sums.size(), " sums and ",
                  counts.size(), " counts");
  const auto rows = static_cast<double>(sums.size());
  const double count = std::accumulate(counts.begin(), counts.end(), 0.0);
  const double mean = std::accumulate(sums.begin(), sums.end(), 0.0) / count;
  double squares = 0;
  for (std::size_t row = 0; row < sums.size(); ++row) squares += std::pow(sums[row] - mean * counts[row], 2);
  return {mean, rows > 1 ? std::sqrt(squares * rows / (rows - 1)) / count : std::nan(""), std::ssize(sums)};
}

inline Estimate estimate_mean(std::span<const double> values) {
  return estimate_ratio(values, std::vector<double>(values.size(), 1));
}

}  // namespace quern
