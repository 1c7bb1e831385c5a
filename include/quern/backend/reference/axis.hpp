// Softmax, sorting and running sums.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "quern/backend/reference/layers.hpp"
#include "quern/tensor/kernels/axis.hpp"

namespace quern::detail::reference {

/// The elements that differ only in their index along an axis.
struct Line {
  Index place(const Array& array, Index along) const { return start.with(axis, along).in(array); }

  std::vector<double> read(const Array& array) const {
    std::vector<double> values(array.shape[axis]);
    for (Index i = 0; i < std::ssize(values); ++i) values[i] = load(array, place(array, i));
    return values;
  }

  void write(const Array& array, const std::vector<double>& values) const {
    for (Index i = 0; i < array.shape[axis]; ++i) store(array, place(array, i), values[i]);
  }

  Coordinates start;
  int axis;
};

template <std::invocable<const Line&> Visit>
void for_each_line(const Array& array, int axis, const Visit& visit) {
  const Shape starts = array.shape.with(axis, 1);
  for (Index at = 0; array.size() > 0 && at < starts.size(); ++at) visit(Line{Coordinates(starts, at), axis});
}

inline void execute(const kernel::Softmax& work) {
  for_each_line(work.x, work.axis, [&](const Line& line) {
    std::vector<double> scores = line.read(work.x), probabilities = scores;
    const double log_sum = softmax(probabilities);
    for (double& score : scores) score -= log_sum;
    line.write(work.out, work.log ? scores : probabilities);
  });
}

inline void execute(const kernel::SoftmaxBackward& work) {
  for_each_line(work.y, work.axis, [&](const Line& line) {
    const std::vector<double> y = line.read(work.y);
    std::vector<double> gradient = line.read(work.gradient);
    const double total = work.log ? std::accumulate(gradient.begin(), gradient.end(), 0.0)
                                  : dot(gradient.data(), y.data(), std::ssize(y));
    for (std::size_t i = 0; i < y.size(); ++i)
      gradient[i] = work.log ? gradient[i] - std::exp(y[i]) * total : y[i] * (gradient[i] - total);
    line.write(work.x_gradient, gradient);
  });
}

inline void execute(const kernel::ArgSort& work) {
  for_each_line(work.x, work.axis, [&](const Line& line) {
    const std::vector<double> values = line.read(work.x);
    const double sign = work.descending ? -1 : 1;
    const auto key = [&](double place) {
      const double value = values[static_cast<Index>(place)];
      return std::isnan(value) ? std::tuple(sign, 0.0, place) : std::tuple(0.0, sign * value, place);
    };
    std::vector<double> places(values.size());
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, {}, key);
    line.write(work.out, places);
  });
}

inline void execute(const kernel::CumulativeSum& work) {
  for_each_line(work.x, work.axis, [&](const Line& line) {
    std::vector<double> sums = line.read(work.x);
    const auto add = [&](double a, double b) { return is_float(work.x.dtype) ? a + b : std::fmod(a + b, 0x1p32); };
    if (work.from_end) {
      std::partial_sum(sums.rbegin(), sums.rend(), sums.rbegin(), add);
    } else {
      std::partial_sum(sums.begin(), sums.end(), sums.begin(), add);
    }
    line.write(work.out, sums);
  });
}

}  // namespace quern::detail::reference
