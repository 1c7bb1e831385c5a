// The fused layers other than attention.
#pragma once

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "quern/backend/reference/arithmetic.hpp"
#include "quern/tensor/kernels/fused.hpp"

namespace quern::detail::reference {

/// Turns scores into probabilities, and returns log(sum(exp(scores))).
inline double softmax(std::vector<double>& scores) {
  double largest = -std::numeric_limits<double>::infinity();
  for (const double score : scores) largest = larger(largest, score);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - largest);
  for (double& score : scores) score = std::exp(score - largest) / sum;
  return largest + std::log(sum);
}

inline double inverse_rms(const std::vector<double>& row, double eps) {
  return 1 / std::sqrt(dot(row.data(), row.data(), std::ssize(row)) / static_cast<double>(row.size()) + eps);
}

inline std::vector<double> gains_or_ones(const Array& gain, Index width) {
  return gain ? load_all(gain) : std::vector<double>(width, 1);
}

inline void execute(const kernel::RmsNorm& work) {
  const Index width = work.x.shape[-1];
  const auto gain = gains_or_ones(work.gain, width);
  for (Index first = 0; first < work.x.size(); first += width) {
    const auto x = load_run(work.x, first, width);
    const double scale = inverse_rms(x, work.eps);
    for (Index i = 0; i < width; ++i) store(work.out, first + i, x[i] * scale * gain[i]);
  }
}

inline void execute(const kernel::RmsNormBackward& work) {
  const Index width = work.x.shape[-1];
  const auto gain = gains_or_ones(work.gain, width);
  std::vector<double> gain_gradient(width);
  for (Index first = 0; first < work.x.size(); first += width) {
    const auto x = load_run(work.x, first, width);
    const auto gradient = load_run(work.gradient, first, width);
    const auto addend = load_run(work.addend, first, width);
    const double scale = inverse_rms(x, work.eps);
    double along_x = 0;
    for (Index i = 0; i < width; ++i) along_x += gradient[i] * gain[i] * x[i] * scale / static_cast<double>(width);
    for (Index i = 0; i < width; ++i) {
      store(work.x_gradient, first + i, addend[i] + scale * (gradient[i] * gain[i] - x[i] * scale * along_x));
      gain_gradient[i] += gradient[i] * x[i] * scale;
    }
  }
  store_all(work.gain_gradient, gain_gradient);
}

inline double mean_of(const std::vector<double>& row) {
  return std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(row.size());
}

/// Brings a row to a mean of 0 and a variance of 1, and returns the factor.
inline double standardize(std::vector<double>& row, double eps) {
  const double mean = mean_of(row);
  for (double& value : row) value -= mean;
  const double scale = inverse_rms(row, eps);
  for (double& value : row) value *= scale;
  return scale;
}

inline void execute(const kernel::LayerNorm& work) {
  const Index width = work.x.shape[-1];
  for (Index first = 0; first < work.x.size(); first += width) {
    auto normed = load_run(work.x, first, width);
    standardize(normed, work.eps);
    for (Index i = 0; i < width; ++i) store(work.out, first + i, normed[i] * load(work.gain, i) + load(work.bias, i));
  }
}

inline void execute(const kernel::LayerNormBackward& work) {
  const Index width = work.x.shape[-1];
  std::vector<double> gain_gradient(width), bias_gradient(width);
  for (Index first = 0; first < work.x.size(); first += width) {
    auto normed = load_run(work.x, first, width);
    const double scale = standardize(normed, work.eps);
    const auto addend = load_run(work.addend, first, width);
    auto pulled = load_run(work.gradient, first, width);
    for (Index i = 0; i < width; ++i) {
      gain_gradient[i] += pulled[i] * normed[i];
      bias_gradient[i] += pulled[i];
      pulled[i] *= load(work.gain, i);
    }
    const double mean = mean_of(pulled);
    const double along = dot(pulled.data(), normed.data(), width) / static_cast<double>(width);
    for (Index i = 0; i < width; ++i) {
      store(work.x_gradient, first + i, addend[i] + scale * (pulled[i] - mean - normed[i] * along));
    }
  }
  store_all(work.gain_gradient, gain_gradient);
  store_all(work.bias_gradient, bias_gradient);
}

inline void execute(const kernel::Rope& work) {
  const Index half = work.x.shape[3] / 2;
  const Index heads = work.x.shape[2];
  for (Index head = 0; head * 2 * half < work.x.size(); ++head) {
    const auto x = load_run(work.x, head * 2 * half, 2 * half);
    for (Index i = 0; i < half; ++i) {
      const Index angle = (head / heads * half + i) % work.cos.size();
      const double cos = load(work.cos, angle);
      const double sin = work.inverse ? -load(work.sin, angle) : load(work.sin, angle);
      store(work.out, head * 2 * half + i, x[i] * cos - x[half + i] * sin);
      store(work.out, head * 2 * half + half + i, x[half + i] * cos + x[i] * sin);
    }
  }
}

inline void execute(const kernel::Swiglu& work) {
  for (Index at = 0; at < work.out.size(); ++at) {
    const double gate = load(work.gate, at);
    store(work.out, at, gate * sigmoid(gate) * load(work.up, at));
  }
}

inline void execute(const kernel::SwigluBackward& work) {
  for (Index at = 0; at < work.gate.size(); ++at) {
    const double gate = load(work.gate, at);
    const double up = load(work.up, at);
    const double gradient = load(work.gradient, at);
    store(work.gate_gradient, at, gradient * up * sigmoid(gate) * (1 + gate * (1 - sigmoid(gate))));
    store(work.up_gradient, at, gradient * gate * sigmoid(gate));
  }
}

inline double gelu_gate(double x) { return sigmoid(kernel::Gelu::slope * (x + kernel::Gelu::cubic * x * x * x)); }

/// The derivative of what the gate's sigmoid is taken of.
inline double gelu_steepness(double x) { return kernel::Gelu::slope * (1 + 3 * kernel::Gelu::cubic * x * x); }

inline void execute(const kernel::Gelu& work) {
  for (Index at = 0; at < work.x.size(); ++at) store(work.out, at, load(work.x, at) * gelu_gate(load(work.x, at)));
}

inline void execute(const kernel::GeluBackward& work) {
  for (Index at = 0; at < work.x.size(); ++at) {
    const double x = load(work.x, at);
    const double gate = gelu_gate(x);
    store(work.x_gradient, at, load(work.gradient, at) * (gate + gate * (1 - gate) * x * gelu_steepness(x)));
  }
}

inline void execute(const kernel::CrossEntropy& work) {
  const Index vocab = work.logits.shape[1];
  for (Index row = 0; row < work.labels.size(); ++row) {
    const Index label = load_integer(work.labels, row);
    std::vector<double> scores = load_run(work.logits, row * vocab, vocab);
    const double truth = label >= 0 && label < vocab ? scores[label] : std::numeric_limits<double>::quiet_NaN();
    const double loss = softmax(scores) - truth;
    store(work.losses, row, label < 0 ? 0 : loss);
    for (Index id = 0; id < vocab; ++id)
      store(work.logits, row * vocab + id, label < 0 ? 0 : scores[id] - (id == label ? 1 : 0));
  }
}

inline double head_score(const kernel::LinearLogProbabilities& work, double logit) {
  return (work.cap > 0 ? work.cap * std::tanh(logit / work.cap) : logit) / work.temperature;
}

/// Stores the gradients, for the factors times `sign`, and returns the rows' log-probabilities.
inline std::vector<double> score_head(const kernel::LinearLogProbabilities& work, double sign) {
  const Index vocab = work.weight.shape[0];
  const Index width = work.weight.shape[1];
  const auto x = load_all(work.x);
  const auto weight = load_all(work.weight);
  std::vector<double> results(work.labels.size()), x_gradient(x.size()), weight_gradient(weight.size());
  for (Index row = 0; row < work.labels.size(); ++row) {
    const Index label = load_integer(work.labels, row);
    if (label < 0) continue;
    std::vector<double> logits(vocab), scores(vocab);
    for (Index id = 0; id < vocab; ++id) {
      logits[id] = dot(x.data() + row * width, weight.data() + id * width, width);
      scores[id] = head_score(work, logits[id]);
    }
    results[row] = label < vocab ? scores[label] : std::numeric_limits<double>::quiet_NaN();
    results[row] -= softmax(scores);
    const double factor = sign * (work.factors ? load(work.factors, row) : 1) / work.temperature;
    for (Index id = 0; id < vocab; ++id) {
      const double slope = work.cap > 0 ? 1 - std::pow(std::tanh(logits[id] / work.cap), 2) : 1;
      const double error = factor * slope * ((id == label ? 1 : 0) - scores[id]);
      for (Index i = 0; i < width; ++i) {
        x_gradient[row * width + i] += error * weight[id * width + i];
        weight_gradient[id * width + i] += error * x[row * width + i];
      }
    }
  }
  store_all(work.x_gradient, x_gradient);
  store_all(work.weight_gradient, weight_gradient);
  return results;
}

inline void execute(const kernel::LinearLogProbabilities& work) { store_all(work.out, score_head(work, 1)); }

inline void execute(const kernel::LinearCrossEntropy& work) {
  double loss = 0;
  for (const double result :
       score_head({{}, work.x_gradient, work.weight_gradient, work.x, work.weight, work.labels}, -1))
    loss -= result;
  store(work.loss, 0, loss);
}

}  // namespace quern::detail::reference
