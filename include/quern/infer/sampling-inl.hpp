// The definitions for sampling.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "quern/core/compiled.hpp"
#include "quern/infer/sampling.hpp"

namespace quern {
namespace detail {

struct Candidate {
  float score;  ///< a logit, and later a weight
  TokenId id;
};

/// The order in which ids are kept: the likeliest first, and the lowest among equals.
inline constexpr auto is_likelier = [](const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.id < b.id;
};

/// Visits each id whose logit is NaN or above `floor`, which a visit may raise. Few blocks hold one, and a compiler
/// tests a block as vectors.
template <std::invocable<Candidate> Visit>
void for_each_above(std::span<const float> logits, const float& floor, const Visit& visit) {
  constexpr std::size_t block = 64;
  for (std::size_t first = 0; first < logits.size(); first += block) {
    const std::size_t last = std::min(first + block, logits.size());
    if (last - first == block) {
      const float* values = logits.data() + first;
      const float bar = floor;
      std::uint32_t below = 0;
      for (std::size_t i = 0; i < block; ++i) below += values[i] <= bar ? 1 : 0;
      if (below == block) continue;
    }
    for (std::size_t id = first; id < last; ++id) {
      if (!(logits[id] <= floor)) visit(Candidate{logits[id], static_cast<TokenId>(id)});
    }
  }
}

inline Candidate likeliest(std::span<const float> logits) {
  Candidate best{no_logit, 0};
  bool has_nan = false;
  for_each_above(logits, best.score, [&](Candidate candidate) {
    has_nan = has_nan || std::isnan(candidate.score);
    best = candidate;
  });
  if (has_nan || !std::isfinite(best.score)) fail<Error>("cannot sample: the model's logits are not finite");
  return best;
}

/// The `count` likeliest ids above the floor, in order.
inline std::vector<Candidate> top_k_above(std::span<const float> logits, float floor, Index count) {
  std::vector<Candidate> heap;  // with the least likely on top
  for_each_above(logits, floor, [&](Candidate candidate) {
    if (std::ssize(heap) == count) {
      std::pop_heap(heap.begin(), heap.end(), is_likelier);
      heap.pop_back();
    }
    heap.push_back(candidate);
    std::push_heap(heap.begin(), heap.end(), is_likelier);
    if (std::ssize(heap) == count) floor = heap.front().score;
  });
  std::sort_heap(heap.begin(), heap.end(), is_likelier);
  return heap;
}

/// The weights e^((logit - best) / temperature) of all the ids above a floor, summed in blocks of a fixed size. A
/// compiler turns those into vectors, which it cannot do with std::exp.
class BlockWeights {
 public:
  BlockWeights(std::span<const float> logits, float best, float floor, double temperature)
      : logits_(logits), best_(best), floor_(floor), sharpness_(static_cast<float>(std::min(1 / temperature, 1e30))) {
    sums_.reserve(logits.size() / block + 1);
    for (std::size_t first = 0; first < logits.size(); first += block) {
      const Block weights = weights_from(first);
      std::array<float, 8> lanes{};
      for (std::size_t at = 0; at < block; at += lanes.size()) {
        for (std::size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += weights[at + lane];
      }
      sums_.push_back(((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) +
                      ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7])));
    }
  }

  double total() const { return std::accumulate(sums_.begin(), sums_.end(), 0.0); }

  /// The id at which the running sum passes `left`, or `otherwise` if rounding leaves it short.
  TokenId id_at(double left, TokenId otherwise) const {
    std::size_t first = 0;
    for (auto sum = sums_.begin(); sum + 1 != sums_.end() && left >= *sum; first += block) left -= *sum++;
    for (auto id = static_cast<TokenId>(first); const float weight : weights_from(first)) {
      if (weight > 0) otherwise = id;
      left -= weight;
      if (left < 0) break;
      ++id;
    }
    return otherwise;
  }

 private:
  static constexpr std::size_t block = 64;
  using Block = std::array<float, block>;

  Block weights_from(std::size_t first) const {
    Block values;
    if (first + block <= logits_.size()) {
      std::copy_n(&logits_[first], block, values.begin());
    } else {
      std::fill(std::copy(logits_.begin() + first, logits_.end(), values.begin()), values.end(), no_logit);
    }
    const float best = best_, floor = floor_, sharpness = sharpness_;
    for (float& value : values) {
      // A mask, since a compiler will not compute both sides of a branch that could raise a floating-point exception.
      const float scaled = (value - best) * sharpness;
      const std::uint32_t kept = (value > floor ? ~0U : 0U) & (scaled > -80 ? ~0U : 0U);
      const float exponent = std::bit_cast<float>(std::bit_cast<std::uint32_t>(scaled) & kept);
      value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(exponential(exponent)) & kept);
    }
    return values;
  }

  /// For x from -80 to 0, within 3e-7: 2^n times a Taylor series of the remainder.
  static float exponential(float x) {
    const auto n = static_cast<std::int32_t>(x * 1.44269504F - 0.5F);
    const float r = x - static_cast<float>(n) * 0.693359375F + static_cast<float>(n) * 2.12194440e-4F;
    const float series =
        1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
    return series * std::bit_cast<float>(static_cast<std::uint32_t>(n + 127) << 23);
  }

  std::span<const float> logits_;
  float best_, floor_, sharpness_;
  std::vector<float> sums_;
};

inline double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.score;
  return total;
}

/// Keeps the fewest heaviest candidates that have this share of the total weight, and always one.
inline void keep_share(std::vector<Candidate>& candidates, double share, double total) {
  std::sort(candidates.begin(), candidates.end(), is_likelier);
  std::size_t kept = 1;
  for (double sum = candidates[0].score; kept < candidates.size() && sum < share * total; ++kept) {
    sum += candidates[kept].score;
  }
  candidates.resize(kept);
}

inline void penalize(std::span<float> logits, std::span<const TokenId> history, float penalty) {
  std::vector<bool> seen(logits.size());
  for (const TokenId id : history) {
    if (id < 0 || id >= std::ssize(logits) || seen[id]) continue;
    seen[id] = true;
    logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
}

QUERN_INLINE TokenScores scores_of(std::span<const float> logits, TokenId id, Index count) {
  const float best = likeliest(logits).score;
  const auto log_total = static_cast<float>(std::log(BlockWeights(logits, best, no_logit, 1).total()));
  TokenScores scores{{id, logits[id] - best - log_total}};
  if (count == 0) return scores;
  for (const Candidate& other : top_k_above(logits, no_logit, count))
    scores.likeliest.push_back({other.id, other.score - best - log_total});
  return scores;
}

}  // namespace detail

QUERN_INLINE TokenId sample_token(std::span<float> logits, std::span<const TokenId> history,
                                  const GenerateOptions& options, Random& random) {
  using detail::Candidate;
  detail::check_options(options);
  if (options.vocab > 0 && options.vocab < std::ssize(logits)) logits = logits.first(options.vocab);
  if (options.repetition_penalty != 1) {
    detail::penalize(logits, history, static_cast<float>(options.repetition_penalty));
  }
  const Candidate best = detail::likeliest(logits);
  if (options.temperature == 0) return best.id;

  // Below e^-40 of the best, all the ids of any vocabulary together weigh less than a float's rounding.
  const double reach = std::min<double>(40 * options.temperature, std::numeric_limits<float>::max() / 2);
  const auto floor_at = [&](double below) {
    return std::nextafter(best.score - static_cast<float>(std::min(below, reach)), detail::no_logit);
  };
  std::vector<Candidate> candidates;
  std::optional<double> total;
  if (options.top_k > 0 && options.top_k < std::ssize(logits)) {
    candidates = detail::top_k_above(logits, floor_at(reach), options.top_k);
  } else {
    double slight = options.min_p;  // No id of a lower weight can be drawn.
    if (options.top_p < 1 || options.min_p == 0) {
      const detail::BlockWeights weights(logits, best.score, floor_at(reach), options.temperature);
      total = weights.total();
      if (options.top_p >= 1) return weights.id_at(random.uniform() * *total, best.id);
      // Those below this weight have less than the rest of the share between them.
      slight = std::max(slight, std::min((1 - options.top_p) * *total / static_cast<double>(logits.size()), 1.0));
    }
    detail::for_each_above(logits, floor_at((0.001 - std::log(slight)) * options.temperature),
                           [&](Candidate candidate) { candidates.push_back(candidate); });
  }
  for (Candidate& candidate : candidates) {
    candidate.score =
        std::exp(static_cast<float>(std::max((candidate.score - best.score) / options.temperature, -80.0)));
  }
  if (options.top_p < 1)
    detail::keep_share(candidates, options.top_p, total ? *total : detail::total_weight(candidates));
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.score < options.min_p; });

  double left = random.uniform() * detail::total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.score;
    if (left < 0) return candidate.id;
  }
  return best.id;
}

}  // namespace quern
