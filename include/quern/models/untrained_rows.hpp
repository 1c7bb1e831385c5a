// Finds the ids that a model has never learned, such as the end of a turn in many base models.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "quern/nn/module.hpp"
#include "quern/text/token_id.hpp"

namespace quern {
namespace detail {

/// Marks each id whose row is nearly zero, or nearly another row. Such rows were all pushed the same way as wrong
/// answers, or only decayed.
template <Backend B>
void mark_untrained(const WeightMatrix<B>& matrix, const Op<B>& op, const std::vector<TokenId>& ids,
                    std::vector<bool>& marks) {
  constexpr double nearly = 0.05 * 0.05;  // of squared lengths
  constexpr Index block = 8192;
  const auto rows_of = [&](const std::vector<TokenId>& some) {
    return op.cast(matrix.rows(op.upload(some, {std::ssize(some)})), DType::f32);
  };
  const auto squared_lengths = [&](const Tensor<B>& rows) { return op.sum(rows * rows, along_rows).to_vector(); };
  const Tensor<B> own = rows_of(ids);
  const std::vector<float> own_lengths = squared_lengths(own);
  const Index vocab = matrix.shape()[0];
  double total = 0;
  for (Index first = 0; first < vocab; first += block) {
    std::vector<TokenId> others(std::min(block, vocab - first));
    std::iota(others.begin(), others.end(), first);
    const Tensor<B> rows = rows_of(others);
    const std::vector<float> lengths = squared_lengths(rows), products = op.linear(own, rows).to_vector();
    total += std::accumulate(lengths.begin(), lengths.end(), 0.0);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      for (std::size_t j = 0; j < others.size(); ++j) {
        const double distance = own_lengths[i] + lengths[j] - 2.0 * products[i * others.size() + j];
        if (others[j] != ids[i] && distance <= nearly * own_lengths[i]) marks[i] = true;
      }
    }
  }
  for (std::size_t i = 0; i < ids.size(); ++i)
    marks[i] = marks[i] || own_lengths[i] <= nearly * total / static_cast<double>(vocab);
}

}  // namespace detail

/// Those of the ids that the embedding or the head cannot tell from unused ones. An adapter can teach a model to read
/// or write them only if they are among LoraOptions::tokens.
template <Backend B>
std::vector<TokenId> untrained_ids(const Module<B>& model, const std::vector<TokenId>& ids) {
  if (ids.empty()) return {};
  const NoGradients no_gradients(model.backend());
  std::vector<bool> marks(ids.size());
  for (const WeightMatrix<B>& matrix : model.matrices()) {
    if (!matrix.has_a_row_for_each_id()) continue;
    detail::check_trained_ids(ids, matrix);
    detail::mark_untrained(matrix, Op<B>(model.backend()), ids, marks);
  }
  std::vector<TokenId> untrained;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (marks[i]) untrained.push_back(ids[i]);
  }
  return untrained;
}

}  // namespace quern
