// A line chart as SVG, whose colours come from the page's style sheet.
#pragma once

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <string>
#include <vector>

#include "quern/train/report/series.hpp"

namespace quern::detail::report {

/// A scale from `low` to `high`, with round numbers to mark on it.
class Axis {
 public:
  Axis(double low, double high, bool logarithmic, double least_gap = 0) : logarithmic_(logarithmic) {
    low_ = warped(low);
    high_ = warped(high);
    if (high_ - low_ <= 1e-4 * std::abs(high_)) {  // a flat line
      const double margin = high_ == 0 ? 1 : std::abs(high_) / 10;
      low_ -= low_ == 0 ? 0 : margin;
      high_ += margin;
    }
    const double rough = std::max((high_ - low_) / 6, logarithmic ? 1 : least_gap);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    gap_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
  }

  /// Extends the scale to the next marks.
  void round_outwards() {
    low_ = gap_ * std::floor(low_ / gap_ + 1e-6);
    high_ = gap_ * std::ceil(high_ / gap_ - 1e-6);
  }

  /// 0 at the low end and 1 at the high one.
  double share(double value) const { return (warped(value) - low_) / (high_ - low_); }

  std::vector<double> marks() const {
    std::vector<double> values;
    for (Index i = std::llround(std::ceil(low_ / gap_ - 1e-6)); static_cast<double>(i) <= high_ / gap_ + 1e-6; ++i) {
      const double place = static_cast<double>(i) * gap_;
      values.push_back(logarithmic_ ? std::pow(10, place) : place);
    }
    return values;
  }

 private:
  double warped(double value) const { return logarithmic_ ? std::log10(value) : value; }

  bool logarithmic_;
  double low_, high_, gap_;
};

/// As in "0.002", "1.5k", "20M" or "1e+30".
inline std::string mark_label(double value) {
  const double size = std::abs(value);
  if (size >= 1e6 && size < 1e9) return message(value / 1e6, 'M');
  return size >= 1e3 && size < 1e6 ? message(value / 1e3, 'k') : message(value);
}

/// A series, and how it is drawn.
struct Curve {
  const Series* series = nullptr;
  std::string colour{};    ///< a class of the style sheet
  std::string label{};     ///< in the legend, if there are several curves
  bool is_sparse = false;  ///< Each value was measured on its own, and gets a dot however many there are.
};

struct ChartOptions {
  std::string title{}, unit{};
  std::vector<Curve> curves{};
  const Series* faults = nullptr;  ///< whose steps are marked on the axis
  Index first_step = 0, last_step = 1;
  bool wide = false;
  bool from_zero = false;      ///< If not, values that span decades get a logarithmic scale.
  bool is_comparison = false;  ///< It always has a legend, and no bands, which would hide each other.
};

class Chart {
 public:
  explicit Chart(const ChartOptions& options)
      : options_(options),
        width_(options.wide ? 960 : 464),
        height_(options.wide ? 320 : 220),
        steps_(static_cast<double>(options.first_step), static_cast<double>(options.last_step), false, 1),
        values_(value_axis()) {}

  std::string html() const {
    std::string legend, curves;
    bool needs_legend = options_.is_comparison;
    for (const Curve& one : options_.curves) {
      const Buckets buckets = shown(one.series);
      if (buckets.empty()) continue;
      needs_legend = needs_legend || one.is_sparse;
      legend += message(legend.empty() ? "" : " ", "<i class=\"", one.colour, "\">", one.label, "</i>");
      curves += curve(buckets, one);
    }
    return message(
        options_.wide ? "<figure class=\"wide\">" : "<figure>", "<figcaption><b>", options_.title, "</b> <span>",
        options_.unit, logarithmic_ ? options_.unit.empty() ? "on a log scale" : ", on a log scale" : "", "</span>",
        needs_legend ? legend : "", "</figcaption>\n",
        curves.empty() ? "<p>No finite value yet.</p>"
                       : message(R"(<svg role="img" aria-label=")", options_.title, R"( by step" viewBox="0 0 )",
                                 width_, ' ', height_, "\">\n", grid(), curves, faults(), "</svg>"),
        "</figure>\n");
  }

 private:
  using Buckets = std::vector<Bucket>;
  static constexpr int left = 54, right = 20, top = 10, bottom = 26;

  Buckets shown(const Series* series) const {
    Buckets buckets = series != nullptr ? series->buckets() : Buckets();
    std::erase_if(buckets, [&](const Bucket& bucket) { return bucket.first_step < options_.first_step; });
    return buckets;
  }

  Axis value_axis() {
    double low = std::numeric_limits<double>::max(), high = -low;
    for (const Curve& one : options_.curves) {
      for (const Bucket& bucket : shown(one.series)) {
        low = std::min(low, options_.is_comparison ? bucket.mean() : bucket.least);
        high = std::max(high, options_.is_comparison ? bucket.mean() : bucket.most);
      }
    }
    if (low > high) return {0, 1, false};
    logarithmic_ = !options_.from_zero && low > 0 && high >= 100 * low;
    Axis axis(options_.from_zero ? std::min(low, 0.0) : low, high, logarithmic_);
    axis.round_outwards();
    return axis;
  }

  static std::string pixels(double place) { return message(std::fixed, std::setprecision(1), place); }
  std::string x(double step) const { return pixels(left + steps_.share(step) * (width_ - left - right)); }
  std::string y(double value) const { return pixels(top + (1 - values_.share(value)) * (height_ - top - bottom)); }

  std::string grid() const {
    std::string svg;
    for (const double value : values_.marks()) {
      svg +=
          message(R"(<path class="grid" d="M)", left, ' ', y(value), 'H', width_ - right, R"("/><text class="y" x=")",
                  left - 8, R"(" dy="4" y=")", y(value), "\">", mark_label(value), "</text>\n");
    }
    for (const double step : steps_.marks())
      svg += message("<text x=\"", x(step), "\" y=\"", height_ - 6, "\">", mark_label(step), "</text>\n");
    return svg;
  }

  /// The means, over a band from the least to the most where buckets hold several steps. A few, and sparse ones, get a
  /// dot each.
  std::string curve(const Buckets& buckets, const Curve& style) const {
    std::string means, upper, lower, dots;
    bool has_band = false;
    for (const Bucket& bucket : buckets) {
      const std::string across = x(bucket.step()), up = y(bucket.mean());
      means += message(across, ',', up, ' ');
      upper += message(across, ',', y(bucket.most), ' ');
      lower.insert(0, message(across, ',', y(bucket.least), ' '));
      has_band = has_band || (bucket.count > 1 && !options_.is_comparison);
      const bool is_crowded = buckets.size() > 40;
      if (is_crowded && !style.is_sparse) continue;
      dots += message("<circle r=\"", is_crowded ? 2 : 3, "\" cx=\"", across, "\" cy=\"", up, "\"><title>step ",
                      std::llround(bucket.step()), ": ", bucket.mean(), "</title></circle>");
    }
    return message("<g class=\"", style.colour, "\">",
                   has_band ? message("<polygon points=\"", upper, lower, "\"/>") : "", "<polyline points=\"", means,
                   "\"/>", dots, "</g>\n");
  }

  std::string faults() const {
    std::string path;
    for (const Bucket& bucket : shown(options_.faults))
      path += message('M', x(bucket.step()), ' ', height_ - bottom, "v-10");
    return path.empty() ? "" : message(R"(<path class="fault" d=")", path, "\"/>\n");
  }

  ChartOptions options_;
  int width_, height_;
  bool logarithmic_ = false;
  Axis steps_, values_;
};

}  // namespace quern::detail::report
