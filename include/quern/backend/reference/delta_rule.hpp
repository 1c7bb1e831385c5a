// The gated delta rule as it is defined: one token at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "quern/backend/reference/elements.hpp"
#include "quern/tensor/kernels/delta_rule.hpp"

namespace quern::detail::reference {

/// A query or a key, and the length that it was divided by.
struct UnitVector {
  explicit UnitVector(std::vector<double> raw)
      : values(std::move(raw)),
        length(std::sqrt(dot(values.data(), values.data(), std::ssize(values)) + kernel::DeltaRuleInputs::eps)) {
    for (double& value : values) value /= length;
  }

  /// Adds the gradient of the raw vector, given that of this one.
  void add_gradient(const std::vector<double>& gradient, double* sums) const {
    const double along = dot(gradient.data(), values.data(), std::ssize(values));
    for (std::size_t i = 0; i < values.size(); ++i) sums[i] += (gradient[i] - along * values[i]) / length;
  }

  std::vector<double> values;
  double length;
};

/// One head's step for one token. Its constructor advances the state.
struct DeltaStep {
  DeltaStep(const kernel::DeltaRuleInputs& in, Index token, Index head, std::vector<double>& state)
      : query(load_run(in.qkv, token * in.channels() + in.query_at(head), in.key_size)),
        key(load_run(in.qkv, token * in.channels() + in.key_at(head), in.key_size)),
        residual(load_run(in.qkv, token * in.channels() + in.value_at(head), in.value_size())),
        starts(in.positions && load_integer(in.positions, token) <= 0),
        decay(std::exp(load(in.log_decays, token * in.heads() + head))),
        strength(load(in.strengths, token * in.heads() + head)) {
    const std::size_t size = residual.size();
    for (std::size_t at = 0; at < state.size(); ++at) {
      state[at] = starts ? 0 : decay * state[at];
      residual[at % size] -= key.values[at / size] * state[at];
    }
    decayed = state;
    out.resize(size);
    for (std::size_t at = 0; at < state.size(); ++at) {
      state[at] += strength * key.values[at / size] * residual[at % size];
      out[at % size] += query.values[at / size] * state[at] / std::sqrt(in.key_size);
    }
  }

  UnitVector query, key;
  std::vector<double> residual, decayed, out;  // `decayed` is the state before this token writes to it
  bool starts;
  double decay, strength;
};

inline Index first_of_state(const kernel::GatedDeltaRule& work, Index sequence, Index head) {
  const Index slot = work.slots ? load_integer(work.slots, sequence) : sequence;
  return (slot * work.inputs.heads() + head) * work.inputs.key_size * work.inputs.value_size();
}

inline void execute(const kernel::GatedDeltaRule& work) {
  const kernel::DeltaRuleInputs& in = work.inputs;
  for (Index task = 0; task < in.batch() * in.heads(); ++task) {
    const Index sequence = task / in.heads(), head = task % in.heads(), first = first_of_state(work, sequence, head);
    std::vector<double> state = load_run(work.states, first, in.key_size * in.value_size());
    for (Index token = sequence * in.length(); token < (sequence + 1) * in.length(); ++token) {
      const DeltaStep step(in, token, head, state);
      for (Index i = 0; i < in.value_size(); ++i)
        store(work.out, (token * in.heads() + head) * in.value_size() + i, step.out[i]);
    }
    for (Index at = 0; work.states && at < std::ssize(state); ++at) store(work.states, first + at, state[at]);
  }
}

inline void execute(const kernel::GatedDeltaRuleBackward& work) {
  const kernel::DeltaRuleInputs& in = work.inputs;
  const Index size = in.value_size(), elements = in.key_size * size;
  std::vector<double> to_qkv(in.qkv.size());
  for (Index task = 0; task < in.batch() * in.heads(); ++task) {
    const Index first = task / in.heads() * in.length(), head = task % in.heads();
    std::vector<double> state(elements), to_state(elements);
    std::vector<DeltaStep> steps;
    steps.reserve(in.length());
    for (Index at = 0; at < in.length(); ++at) steps.emplace_back(in, first + at, head, state);

    for (Index token = first + in.length() - 1; token >= first; --token) {
      const DeltaStep& step = steps[token - first];
      const std::vector<double> to_out = load_run(work.gradient, (token * in.heads() + head) * size, size);
      std::vector<double> to_query(in.key_size), to_key(in.key_size), to_correction(size);
      for (Index at = 0; at < elements; ++at) {
        const Index i = at / size, j = at % size;
        const double correction = step.strength * step.residual[j], from_out = to_out[j] / std::sqrt(in.key_size);
        to_query[i] += (step.decayed[at] + step.key.values[i] * correction) * from_out;
        to_state[at] += step.query.values[i] * from_out;
        to_key[i] += to_state[at] * correction;
        to_correction[j] += to_state[at] * step.key.values[i];
      }
      double to_log_decay = 0;
      for (Index at = 0; at < elements; ++at) {
        const double to_residual = step.strength * to_correction[at % size];
        to_key[at / size] -= step.decayed[at] * to_residual;
        to_state[at] -= step.key.values[at / size] * to_residual;
        to_log_decay += to_state[at] * step.decayed[at];
        to_state[at] = step.starts ? 0 : step.decay * to_state[at];
      }
      double* row = to_qkv.data() + token * in.channels();
      step.query.add_gradient(to_query, row + in.query_at(head));
      step.key.add_gradient(to_key, row + in.key_at(head));
      for (Index j = 0; j < size; ++j) row[in.value_at(head) + j] = step.strength * to_correction[j];
      store(work.log_decay_gradient, token * in.heads() + head, to_log_decay);
      store(work.strength_gradient, token * in.heads() + head, dot(to_correction.data(), step.residual.data(), size));
    }
  }
  store_all(work.qkv_gradient, to_qkv);
}

}  // namespace quern::detail::reference
