// Checks each training step of a backend against the Cpu backend. It needs no test library.
//
// Two independent runs cannot be held to a rounding bound. AdamW divides each gradient by its own size, so where one is
// as small as its rounding error, the two weights can differ by the whole learning rate after one step. Each half of a
// step is therefore checked from the same input: the gradients from the same weights, and the update from the same
// gradients.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "quern/backend/cpu.hpp"
#include "quern/models/decoder.hpp"
#include "quern/optim/optimizer.hpp"

namespace quern::test {

/// The relative error between two backends' gradients. Roundings add as a random walk. A layer has 12 results in a row,
/// forward and again backward, on each of the two backends. In bf16 each is rounded once; in f32 each is a sum of up to
/// as many rounded terms as the batch has tokens.
inline double gradient_bound(DType precision, Index layers, Index tokens) {
  const double results = 12.0 * static_cast<double>(layers) * 2 * 2;
  return precision == DType::bf16 ? std::sqrt(results) * 0x1p-8
                                  : std::sqrt(results * static_cast<double>(tokens)) * 0x1p-24;
}

/// The errors of a step are shares of their bounds, so each must be at most 1.
struct StepErrors {
  double cpu_loss = 0, device_loss = 0;
  double loss = 0;           ///< after all the updates so far
  double gradients = 0;      ///< the worst parameter's
  double adamw_weights = 0;  ///< the worst element's

  bool within_bounds() const { return loss <= 1 && gradients <= 1 && adamw_weights <= 1; }
};

/// Follows a model that trains on another backend, with the default Muon and AdamW. That model takes nothing from it.
class CpuTwin {
 public:
  /// The arguments are those that the other model and its optimizer were made with.
  CpuTwin(const DecoderConfig& config, const ModelOptions<Cpu>& options, const OptimizerOptions& optimizer_options)
      : layers_(config.layers),
        same_weights_(config, options, cpu_),
        same_gradients_(config, options, cpu_),
        optimizer_(same_gradients_.parameters(), optimizer_options) {}

  /// For f32 models in which terms cancel, so that a gradient magnifies roundings more than `gradient_bound` assumes. A
  /// norm of the delta rule's nearly empty state does, and so do the few gains that come before a norm.
  void measure_conditioning() { measures_conditioning_ = true; }

  /// Has the other model take a step, and compares it.
  template <Backend B>
  StepErrors step(const Decoder<B>& model, Optimizer<Muon, AdamW, B>& optimizer, const Batch& batch) {
    const std::vector<Parameter<B>>& actual = model.parameters();
    const std::vector<Parameter<Cpu>> probes = same_weights_.parameters(), followers = same_gradients_.parameters();
    for (std::size_t i = 0; i < actual.size(); ++i) {
      probes[i].assign(to_cpu(actual[i].master()));
      probes[i].clear_gradient();
    }
    same_weights_.loss(batch).backward();
    const Index tokens = batch.rows * batch.length;
    const std::vector<double> magnified =
        measures_conditioning_ ? magnification(batch) : std::vector<double>(actual.size());
    same_gradients_.loss(batch).backward();  // for the loss and the count of tokens; its gradients are replaced

    // The gradients are read after the step, so that a tracing backend runs all of it as one program.
    model.loss(batch).backward();
    std::vector<Tensor<B>> gradients(actual.size());
    std::ranges::transform(actual, gradients.begin(), &Parameter<B>::gradient);
    StepErrors errors{.device_loss = optimizer.step().loss.item()};

    const double bound = gradient_bound(actual[0].value().dtype(), layers_, tokens);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (actual[i].frozen()) continue;
      const Tensor<Cpu> gradient = to_cpu(gradients[i]);
      // As in gradient_bound: forward and backward on two backends, and a sum's roundings in each result.
      const double measured = magnified[i] * std::sqrt(2.0 * 2 * static_cast<double>(tokens)) * 0x1p-24;
      keep_worst(errors.gradients,
                 relative_distance(gradient.to_vector(), probes[i].gradient().to_vector()) / std::max(bound, measured));
      followers[i].set_gradient(gradient);
    }

    errors.cpu_loss = optimizer_.step().loss.item();
    if (optimizer_.steps() == 1) first_loss_ = errors.cpu_loss;
    // Logits of order 1 have the gradients' error, and so has what the steps have gained. Muon raises the directions in
    // which a gradient is only rounding noise up to a thousandfold, but the loss does not depend on those.
    const double gained = std::abs(first_loss_ - errors.cpu_loss);
    errors.loss = std::abs(errors.device_loss - errors.cpu_loss) / (bound * (1 + gained));

    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (Muon::affinity(actual[i].role()) > AdamW::affinity(actual[i].role())) continue;
      keep_worst(errors.adamw_weights, adamw_error(actual[i].master().to_vector(), followers[i].master().to_vector()));
    }
    return errors;
  }

 private:
  template <Backend B>
  Tensor<Cpu> to_cpu(const Tensor<B>& tensor) {
    return Op<Cpu>(cpu_).upload(tensor.to_vector(), tensor.shape());
  }

  /// Each gradient's relative change, for a random relative change of every weight, and so of every forward result.
  std::vector<double> magnification(const Batch& batch) {
    constexpr double change = 0x1p-17;  // far above rounding, and seldom enough to pick another expert
    constexpr int trials = 4;
    const Op<Cpu> op(cpu_);
    const std::vector<Parameter<Cpu>>& exact = same_weights_.parameters();
    const Decoder<Cpu> nudged(same_weights_.config(), {}, cpu_);
    std::vector<double> factors(exact.size());
    for (int trial = 0; trial < trials; ++trial) {
      for (std::size_t i = 0; i < exact.size(); ++i) {
        nudged.parameters()[i].assign(exact[i].master() * (op.random_normal(exact[i].shape()) * change + 1));
        nudged.parameters()[i].clear_gradient();
      }
      nudged.loss(batch).backward();
      for (std::size_t i = 0; i < exact.size(); ++i) {
        if (exact[i].frozen()) continue;
        const double moved =
            relative_distance(nudged.parameters()[i].gradient().to_vector(), exact[i].gradient().to_vector());
        factors[i] = std::hypot(factors[i], moved / change / std::sqrt(trials));
      }
    }
    return factors;
  }

  /// NaN is worse than any number.
  static void keep_worst(double& worst, double error) {
    worst = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(worst, error);
  }

  static double relative_distance(const std::vector<float>& actual, const std::vector<float>& expected) {
    double distance = 0, norm = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      distance += std::pow(double{actual[i]} - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    return std::sqrt(distance / norm);
  }

  /// Both optimizers had the same gradients, but each clipped them by its own norm: a sum over N weights, with a
  /// relative error d = sqrt(N) u for the unit roundoff u. That outweighs the rule's own few roundings. The mean and
  /// the root of the variance are then each off by d times the same average of |gradient|, and by Cauchy-Schwarz that
  /// average is at most `reach` times the root. So a step differs by at most 2 d lr reach, for any eps. Each backend
  /// also rounds the weight once a step.
  double adamw_error(const std::vector<float>& actual, const std::vector<float>& expected) const {
    const AdamW rule;
    const auto [beta1, beta2] = rule.betas;
    const double reach = (1 - beta1) / std::sqrt((1 - beta2) * (1 - beta1 * beta1 / beta2));
    const double clipping = std::sqrt(count_weights(optimizer_.parameters())) * 0x1p-24;
    const auto steps = static_cast<double>(optimizer_.steps());
    double worst = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const double largest_weight = std::abs(expected[i]) + steps * rule.lr * reach;
      const double bound = steps * (2 * clipping * rule.lr * reach + 2 * 0x1p-24 * largest_weight);
      keep_worst(worst, std::abs(double{actual[i]} - expected[i]) / bound);
    }
    return worst;
  }

  Cpu cpu_{{.threads = 1}};
  Index layers_;
  Decoder<Cpu> same_weights_;    // takes the other model's weights before each step
  Decoder<Cpu> same_gradients_;  // keeps its own weights, and updates them with the other model's gradients
  Optimizer<Muon, AdamW, Cpu> optimizer_;
  double first_loss_ = 0;
  bool measures_conditioning_ = false;
};

}  // namespace quern::test
