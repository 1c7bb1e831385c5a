// Showing how far long work has come: a bar on a terminal, plain lines elsewhere.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "quern/core/index.hpp"
#include "quern/io/terminal.hpp"

namespace quern {
namespace detail {

/// Three significant digits and a metric prefix, as in "12.3 MB" or "950 steps".
inline std::string format_quantity(double value, std::string_view unit) {
  std::size_t power = 0;
  for (; value >= 999.5 && power < 6; ++power) value /= 1000;
  const bool whole = power == 0 && value == std::floor(value);
  const int decimals = whole || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  const std::string_view prefix = power == 0 ? "" : std::string_view("kMGTPE").substr(power - 1, 1);
  const std::string number = message(std::fixed, std::setprecision(decimals), value);
  return unit.size() == 1 ? message(number, ' ', prefix, unit) : message(number, prefix, unit.empty() ? "" : " ", unit);
}

/// As in "0:07" or "12:03:09".
inline std::string format_duration(double seconds) {
  const auto whole = static_cast<Index>(std::clamp(seconds + 0.5, 0.0, 1e12));
  const auto two_digits = [](Index value) { return message(':', value / 10, value % 10); };
  if (whole < 3600) return message(whole / 60, two_digits(whole % 60));
  return message(whole / 3600, two_digits(whole / 60 % 60), two_digits(whole % 60));
}

/// The width of the terminal behind a stream, or 0 if there is none that can redraw a line.
inline int terminal_columns(const std::ostream& stream) {
  const int descriptor = &stream == &std::cout                            ? STDOUT_FILENO
                         : &stream == &std::cerr || &stream == &std::clog ? STDERR_FILENO
                                                                          : -1;
  const char* kind = std::getenv("TERM");
  if (::isatty(descriptor) == 0 || (kind != nullptr && std::string_view(kind) == "dumb")) return 0;
  winsize size{};
  return ::ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace detail

/// What a ProgressBar counts.
struct ProgressOptions {
  std::string label{};
  Index total = 0;               ///< 0 if unknown
  std::string unit = "steps";    ///< "B" counts bytes
  Index start = 0;               ///< work done before, which does not count towards the rate
  double line_seconds = 5;       ///< the time between plain lines
  std::optional<int> columns{};  ///< the bar's line width, or 0 for plain lines; by default the stream decides
};

/// Reports the count, rate, time left and a status text. It is meant for one thread.
class ProgressBar {
 public:
  explicit ProgressBar(std::ostream& stream, ProgressOptions options = {})
      : stream_(stream), options_(std::move(options)), done_(options_.start) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  /// Leaves the cursor on a new line, so that an error message does not join the bar.
  ~ProgressBar() {
    if (drawn_) stream_.rdbuf()->sputc('\n');
  }

  /// Sets the work done in all. It is cheap to call often, since it shows only some of the calls.
  void update(Index done, std::string_view status = {}) {
    done_ = done;
    status_ = status;
    stale_ = true;
    if (!shown_at_ || seconds() - *shown_at_ >= (drawn_ ? 0.1 : options_.line_seconds)) show();
  }

  /// Redraws a bar that is on a terminal now, as before a long wait.
  void refresh() {
    if (drawn_) show();
  }

  /// Prints a line above the bar.
  void print(std::string_view line) { print(stream_, line); }

  /// Prints a line to another stream, which may share the terminal.
  void print(std::ostream& stream, std::string_view line) {
    if (drawn_) redraw("");
    stream << line << '\n' << std::flush;
    if (drawn_) show();
  }

  /// Shows the last state and ends its line.
  void finish() {
    if (stale_) show();
    if (std::exchange(drawn_, false)) stream_ << '\n' << std::flush;
  }

 private:
  using Clock = std::chrono::steady_clock;

  double seconds() const { return std::chrono::duration<double>(Clock::now() - started_).count(); }
  double fraction() const { return std::clamp(static_cast<double>(done_) / options_.total, 0.0, 1.0); }

  std::string figures(bool with_rate) const {
    const auto& unit = options_.unit;
    const bool known = options_.total > 0;
    std::string text = known ? detail::message(static_cast<int>(100 * fraction()), "%  ") : "";
    if (unit == "B") {
      text += detail::format_quantity(done_, unit) + (known ? "/" + detail::format_quantity(options_.total, unit) : "");
    } else {
      text += detail::message(done_, known ? detail::message('/', options_.total) : "", ' ', unit);
    }
    const double elapsed = seconds();
    if (done_ > options_.start && elapsed > 0) {
      const double rate = (done_ - options_.start) / elapsed;
      text += with_rate ? detail::message("  ", detail::format_quantity(rate, unit), "/s  ") : "  ";
      text += done_ < options_.total ? detail::format_duration((options_.total - done_) / rate) + " left"
                                     : "in " + detail::format_duration(elapsed);
    }
    return status_.empty() ? text : detail::message(text, "  ", status_);
  }

  void redraw(std::string_view line) {
    TerminalGuard::write_control(stream_, detail::message('\r', detail::printable(line), "\x1B[K"));
    stream_.flush();
  }

  void show() {
    const int columns = options_.columns ? *options_.columns : detail::terminal_columns(stream_);
    std::string line = options_.label.empty() ? "" : options_.label + " ";
    std::string rest = figures(true);
    // The rate follows from the count and the time left, so it gives way before the status is cut.
    if (columns > 0 && std::ssize(line) + std::ssize(rest) >= columns) rest = figures(false);
    const Index cells = std::min<Index>(30, columns - std::ssize(line) - std::ssize(rest) - 4);
    if (options_.total > 0 && cells >= 5) {
      const auto full = static_cast<Index>(fraction() * cells);
      line += detail::message('[', std::string(full, '='), std::string(cells - full, ' '), "] ");
    }
    line += rest;
    drawn_ = columns > 0;
    if (drawn_) {
      redraw(line.substr(0, columns - 1));  // A line that wraps cannot be redrawn.
    } else {
      stream_ << line + '\n' << std::flush;
    }
    shown_at_ = seconds();
    stale_ = false;
  }

  std::ostream& stream_;
  ProgressOptions options_;
  Index done_;
  std::string status_;
  Clock::time_point started_ = Clock::now();
  std::optional<double> shown_at_;
  bool drawn_ = false;  // the cursor is on the bar's line
  bool stale_ = false;
};

}  // namespace quern
