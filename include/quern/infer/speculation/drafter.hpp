// What a source of guesses must do.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <span>

#include "quern/data/batch.hpp"

namespace quern::detail {

inline constexpr int confidence_levels = 8;

struct Guess {
  TokenId id;
  int confidence;  ///< a level, whose true rate of success is learnt as the text goes on
};

class Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  /// How often each level is right, before anything is known.
  virtual std::array<double, confidence_levels> usual_rates() const = 0;
  /// About how long `next` takes.
  virtual double seconds_per_guess() const { return 0; }
  /// Turns to a text, which stays valid until the last `next`, and gives about how long it will take to catch up with
  /// that. It gives nothing if it has no guess, or would need more than `most_seconds`.
  virtual std::optional<double> prepare(std::span<const TokenId> text, double most_seconds) = 0;
  /// The id that follows the text and the guesses so far.
  virtual std::optional<Guess> next() = 0;
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Moves an average time toward a new measurement. A stall counts only as a doubling.
inline void update_average(double& average, double measured) {
  average = average == 0 ? measured : 0.8 * average + 0.2 * std::min(measured, 2 * average);
}

}  // namespace quern::detail
