// Error bounds of the gated delta rule, in its recurrent form or in chunks of up to 64 tokens.
//
// They are in Euclidean norms. With unit keys, strengths from 0 to 2 and no decay above 1, a step never lengthens a
// state or its gradient, so the errors that the tokens bring in only add up, as they decay.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "quern/backend/reference/delta_rule.hpp"
#include "quern/testing/bounds/roundoff.hpp"

namespace quern::detail::conformance {

inline double length_of(const Values& values) {
  return std::sqrt(reference::dot(values.data(), values.data(), std::ssize(values)));
}

/// The largest that a decaying sum of a head's terms becomes. It decays at half the rate, which covers the error of a
/// span's exponent, since x exp(-x) < exp(-x / 2).
class DecayingSum {
 public:
  explicit DecayingSum(double start = 0) : sum_(start), largest_(start) {}

  void add(const reference::DeltaStep& step, double term) {
    sum_ = (step.starts ? 0 : std::sqrt(step.decay) * sum_) + term;
    largest_ = std::max(largest_, sum_);
  }
  double largest() const { return largest_; }

 private:
  double sum_, largest_;
};

/// One head of one sequence.
struct DeltaRuleScale {
  DeltaRuleScale(const kernel::DeltaRuleInputs& in, Index sequence, Index head, Values state) {
    const bool goes_on = in.length() > 0 && (!in.positions || load(in.positions, sequence * in.length()) > 0);
    DecayingSum terms(goes_on ? length_of(state) : 0), tokens;
    for (Index at = 0; at < in.length(); ++at) {
      const reference::DeltaStep& step = steps.emplace_back(in, sequence * in.length() + at, head, state);
      terms.add(step, std::max(step.strength, 1.0) * length_of(step.residual));
      tokens.add(step, 1);
    }
    // A term passes a normalization, two dot products, a span's sum and exp, and the sums of a chunk and its solution.
    const auto chunk = static_cast<double>(std::min<Index>(in.length(), 64));
    const double roundoffs =
        static_cast<double>(2 * in.key_size + in.value_size()) + 3 * chunk + exp_roundoffs + rsqrt_roundoffs;
    magnitude = terms.largest();
    relative_error = roundoffs * wide_roundoff(in.qkv) * tokens.largest();
  }

  std::vector<reference::DeltaStep> steps;
  double magnitude;       ///< of the state, and of the terms that it is a sum of
  double relative_error;  ///< of the state or its gradient
};

inline Bounds error_bounds(const kernel::GatedDeltaRule& work, const kernel::GatedDeltaRule& /*exact*/) {
  const kernel::DeltaRuleInputs& in = work.inputs;
  const Index size = in.value_size(), elements = in.key_size * size;
  Values out(work.out.size()), states(work.states ? work.states.size() : 0);
  for (Index task = 0; task < in.batch() * in.heads(); ++task) {
    const Index sequence = task / in.heads(), head = task % in.heads();
    const Index first = reference::first_of_state(work, sequence, head);
    const DeltaRuleScale scale(in, sequence, head, reference::load_run(work.states, first, elements));
    const double error = scale.relative_error * scale.magnitude;
    for (Index token = sequence * in.length(); token < (sequence + 1) * in.length(); ++token)
      std::fill_n(out.begin() + (token * in.heads() + head) * size, size, error / std::sqrt(in.key_size));
    if (work.states) std::fill_n(states.begin() + first, elements, error);
  }
  return {out, states};
}

/// The state's gradient follows the same recurrence backward, with the outputs' gradients for its terms. The other
/// gradients are products of it and the state, which have an error each: two such for a key and a decay.
inline Bounds error_bounds(const kernel::GatedDeltaRuleBackward& work, const kernel::GatedDeltaRuleBackward& exact) {
  const kernel::DeltaRuleInputs& in = work.inputs;
  const Index size = in.value_size();
  Values qkv(in.qkv.size()), log_decays(in.log_decays.size()), strengths(in.strengths.size());
  for (Index task = 0; task < in.batch() * in.heads(); ++task) {
    const Index first = task / in.heads() * in.length(), head = task % in.heads();
    const DeltaRuleScale scale(in, task / in.heads(), head, Values(in.key_size * size));
    DecayingSum terms;
    for (Index at = in.length() - 1; at >= 0; --at) {
      const Index token = first + at;
      const Values to_out = reference::load_run(work.gradient, (token * in.heads() + head) * size, size);
      const Values to_value = reference::load_run(exact.qkv_gradient, token * in.channels() + in.value_at(head), size);
      terms.add(scale.steps[std::min(at + 1, in.length() - 1)],
                length_of(to_out) / std::sqrt(in.key_size) + length_of(to_value));
    }
    const double error = scale.relative_error * terms.largest(), product_error = 2 * error * scale.magnitude;
    for (Index token = first; token < first + in.length(); ++token) {
      const reference::DeltaStep& step = scale.steps[token - first];
      double* row = qkv.data() + token * in.channels();
      for (Index i = 0; i < in.key_size; ++i) {
        row[in.query_at(head) + i] += product_error / step.query.length;
        row[in.key_at(head) + i] += 2 * product_error / step.key.length;
      }
      std::fill_n(row + in.value_at(head), size, error * std::max(step.strength, 1.0));
      log_decays[token * in.heads() + head] = 2 * product_error;
      strengths[token * in.heads() + head] = product_error;
    }
  }
  return {qkv, log_decays, strengths};
}

}  // namespace quern::detail::conformance
