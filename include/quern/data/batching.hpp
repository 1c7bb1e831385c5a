// Making training and evaluation batches, as values or in a caller's buffers.
#pragma once

#include <algorithm>
#include <concepts>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "quern/data/batch.hpp"
#include "quern/data/sampling/sampler.hpp"
#include "quern/data/sources/sample_source.hpp"
#include "quern/io/mapping.hpp"

namespace quern {

/// Row i holds the sampler's position sample_offset + (micro_step * world_size + rank) * batch_size + i.
struct TrainingBatchOptions {
  Index micro_step = 0;
  Index batch_size = 1;
  Index rank = 0;
  Index world_size = 1;
  Index sample_offset = 0;
  /// How many samples from sample_offset on are real. Rows past them are fillers, which carry no weight.
  std::optional<Index> sample_count{};
  Index vocab = 0;  ///< every id must be below it; 0 leaves the check to the source
};

/// Row i holds sequence (batch_index * world_size + rank) * batch_size + i. Rows past the end carry no weight.
struct EvaluationBatchOptions {
  Index batch_index = 0;
  Index batch_size = 1;
  Index rank = 0;
  Index world_size = 1;
  Index vocab = 0;  ///< every id must be below it; 0 leaves the check to the source
};

namespace detail {

template <class Buffer>
using BufferElement = typename decltype(std::span(std::declval<Buffer&>()))::element_type;

}  // namespace detail

/// A span, vector or array of signed 32-bit or 64-bit integers that can be written.
template <class Buffer>
concept IdBuffer = std::signed_integral<detail::BufferElement<Buffer>> &&
                   !std::is_const_v<detail::BufferElement<Buffer>> && sizeof(detail::BufferElement<Buffer>) >= 4;

namespace detail {

/// The rows of one rank's batch: `real` samples from position `first` on, and then fillers.
struct RowPlan {
  Index rows, real, first, vocab;
};

RowPlan plan_rows(const TrainingBatchOptions& options);
RowPlan plan_rows(const EvaluationBatchOptions& options, Index sequences);

template <SampleSource Source, PermutationPolicy Permutation>
auto order_of(const Source& source, const Sampler<Permutation>& sampler) {
  require(sampler.size() == static_cast<Index>(source.size()), "the sampler is for ", sampler.size(),
          " sequences, but the source has ", source.size());
  return [&sampler](Index position) { return sampler[position]; };
}

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b);

/// The buffers of one batch. `positions` may be empty.
template <std::signed_integral Input, std::signed_integral Label, std::signed_integral Position>
struct RowBuffers {
  std::span<Input> inputs;
  std::span<Label> labels;
  std::span<Position> positions;

  void check(Index rows, Index length) const {
    const Index size = checked_product(rows, length, "the batch");
    for (const Index given :
         {Index{std::ssize(inputs)}, Index{std::ssize(labels)}, positions.empty() ? size : std::ssize(positions)}) {
      require(given == size, "a batch of ", rows, " x ", length, " needs buffers of ", size, " ids, not ", given);
    }
    require(!overlap(std::as_bytes(inputs), std::as_bytes(labels)) &&
                !overlap(std::as_bytes(inputs), std::as_bytes(positions)) &&
                !overlap(std::as_bytes(labels), std::as_bytes(positions)),
            "a batch's inputs, labels and positions each need storage of their own");
  }
};

template <Labels Convention, SequenceSource Source, std::invocable<Index> Order, std::signed_integral... Ids>
void copy_rows(const Source& source, const Order& order, const RowPlan& plan, const RowBuffers<Ids...>& buffers) {
  const Index length = source.sequence_length();
  buffers.check(plan.rows, length);
  const auto& [inputs, labels, positions] = buffers;
  const std::optional<TokenId> document_end = document_end_of(source);
  std::vector<TokenId> ids(length + 1);
  for (Index row = 0; row < plan.real; ++row) {
    const Index index = order(plan.first + row);
    source.read(index, ids);
    if (plan.vocab > 0) check_id_range(ids, plan.vocab, [&](Index offset) { return locate_in(source, index, offset); });
    std::copy_n(ids.begin(), length, inputs.begin() + row * length);
    std::copy_n(ids.begin() + (Convention == Labels::shifted ? 1 : 0), length, labels.begin() + row * length);
  }
  std::fill(inputs.begin() + plan.real * length, inputs.end(), 0);
  std::fill(labels.begin() + plan.real * length, labels.end(), ignored_label);
  for (Index row = 0; row < plan.rows && !positions.empty(); ++row) {
    std::int32_t next = 0;
    for (Index at = row * length; at < (row + 1) * length; ++at) {
      positions[at] = next;
      next = row < plan.real && inputs[at] == document_end ? 0 : next + 1;
    }
  }
}

template <Labels Convention, SequenceSource Source, std::invocable<Index> Order, std::signed_integral... Ids>
void fill_rows(const Source& source, const Order& order, const RowPlan& plan, const RowBuffers<Ids...>& buffers) {
  CheckedReads::together([&] { copy_rows<Convention>(source, order, plan, buffers); });
}

template <LabelledSource Source, std::invocable<Index> Order>
std::vector<Sample> read_samples(const Source& source, const Order& order, const RowPlan& plan) {
  std::vector<Sample> samples(plan.rows);
  for (Index row = 0; row < plan.real; ++row)
    samples[row] = checked_sample(source, order(plan.first + row), plan.vocab);
  return samples;
}

/// Cuts or pads each sample to `length`. Padding goes on with the last document, and no real token attends to it.
template <Labels Convention, std::signed_integral... Ids>
void lay_out(const std::vector<Sample>& samples, Index length, const RowBuffers<Ids...>& buffers) {
  const auto& [inputs, labels, positions] = buffers;
  std::fill(inputs.begin(), inputs.end(), 0);
  std::fill(labels.begin(), labels.end(), ignored_label);
  const Index shift = Convention == Labels::shifted ? 0 : 1;
  for (Index row = 0; row < std::ssize(samples); ++row) {
    const Sample& sample = samples[row];
    const Index size = std::min<Index>(std::ssize(sample.inputs), length), first = row * length;
    std::copy_n(sample.inputs.begin(), size, inputs.begin() + first);
    std::copy_n(sample.labels.begin(), std::max<Index>(size - shift, 0), labels.begin() + first + shift);
    for (Index at = 0, next = 0; at < length && !positions.empty(); ++at, ++next) {
      if (at < std::ssize(sample.positions)) next = sample.positions[at];
      positions[first + at] = static_cast<std::int32_t>(next);
    }
  }
}

template <Labels Convention, LabelledSource Source, std::invocable<Index> Order, std::signed_integral... Ids>
void fill_rows(const Source& source, const Order& order, const RowPlan& plan, const RowBuffers<Ids...>& buffers) {
  buffers.check(plan.rows, source.sequence_length());
  lay_out<Convention>(read_samples(source, order, plan), source.sequence_length(), buffers);
}

template <Labels Convention>
RowBuffers<TokenId, TokenId, std::int32_t> allocate(BasicBatch<Convention>& batch, bool with_positions) {
  const Index size = checked_product(batch.rows, batch.length, "the batch");
  require(size <= std::numeric_limits<std::int32_t>::max(), "a batch of ", batch.rows, " x ", batch.length,
          " tokens is too large");
  batch.inputs.resize(size);
  batch.labels.resize(size);
  if (with_positions) batch.positions.resize(size);
  return {batch.inputs, batch.labels, batch.positions};
}

template <Labels Convention, SequenceSource Source, std::invocable<Index> Order>
BasicBatch<Convention> make_batch(const Source& source, const Order& order, const RowPlan& plan) {
  BasicBatch<Convention> batch{plan.rows, static_cast<Index>(source.sequence_length())};
  fill_rows<Convention>(source, order, plan, allocate(batch, document_end_of(source).has_value()));
  return batch;
}

/// The batch ends after its last label, since nothing later can change the loss.
template <Labels Convention, LabelledSource Source, std::invocable<Index> Order>
BasicBatch<Convention> make_batch(const Source& source, const Order& order, const RowPlan& plan) {
  require(plan.rows <= 1 << 24, "a batch of ", plan.rows, " rows is too large");
  const std::vector<Sample> samples = read_samples(source, order, plan);
  Index needed = 1;
  for (const auto& [inputs, labels, positions] : samples) {
    const auto last = std::find_if(labels.rbegin(), labels.rend(), [](TokenId id) { return id != ignored_label; });
    needed = std::max<Index>(needed, labels.rend() - last + (Convention == Labels::shifted ? 0 : 1));
  }
  const SampleLayout layout = layout_of(source);
  BasicBatch<Convention> batch{plan.rows,
                               std::min<Index>(round_up(needed, layout.length_multiple), source.sequence_length())};
  lay_out<Convention>(samples, batch.length, allocate(batch, layout.packed));
  return batch;
}

template <IdBuffer Inputs, IdBuffer Targets, IdBuffer Positions>
RowBuffers<BufferElement<Inputs>, BufferElement<Targets>, BufferElement<Positions>> buffers_of(Inputs& inputs,
                                                                                               Targets& labels,
                                                                                               Positions& positions) {
  return {inputs, labels, positions};
}

}  // namespace detail

/// One rank's batch for one micro-step. It has positions if the source is packed or has a document_end.
template <Labels Convention = Labels::shifted, SampleSource Source, PermutationPolicy Permutation>
BasicBatch<Convention> training_batch(const Source& source, const Sampler<Permutation>& sampler,
                                      const TrainingBatchOptions& options) {
  return detail::make_batch<Convention>(source, detail::order_of(source, sampler), detail::plan_rows(options));
}

/// One rank's batch of a pass in file order.
template <Labels Convention = Labels::shifted, SampleSource Source>
BasicBatch<Convention> evaluation_batch(const Source& source, const EvaluationBatchOptions& options) {
  return detail::make_batch<Convention>(source, std::identity(), detail::plan_rows(options, source.size()));
}

/// How many evaluation batches each rank takes to cover the source. It is the same for all, so that none waits.
template <SampleSource Source>
Index evaluation_batch_count(const Source& source, Index batch_size, Index world_size = 1) {
  detail::plan_rows({.batch_size = batch_size, .world_size = world_size});
  return detail::ceil_div(source.size(), batch_size * world_size);
}

/// Writes training_batch into buffers of batch_size * sequence_length elements. `positions` may be left out.
template <Labels Convention = Labels::shifted, SampleSource Source, PermutationPolicy Permutation, IdBuffer Inputs,
          IdBuffer Targets, IdBuffer Positions = std::span<TokenId>>
void fill_training_batch(const Source& source, const Sampler<Permutation>& sampler, const TrainingBatchOptions& options,
                         Inputs&& inputs, Targets&& labels, Positions&& positions = {}) {
  detail::fill_rows<Convention>(source, detail::order_of(source, sampler), detail::plan_rows(options),
                                detail::buffers_of(inputs, labels, positions));
}

/// Writes evaluation_batch into buffers of batch_size * sequence_length elements. `positions` may be left out.
template <Labels Convention = Labels::shifted, SampleSource Source, IdBuffer Inputs, IdBuffer Targets,
          IdBuffer Positions = std::span<TokenId>>
void fill_evaluation_batch(const Source& source, const EvaluationBatchOptions& options, Inputs&& inputs,
                           Targets&& labels, Positions&& positions = {}) {
  detail::fill_rows<Convention>(source, std::identity(), detail::plan_rows(options, source.size()),
                                detail::buffers_of(inputs, labels, positions));
}

}  // namespace quern

#ifndef QUERN_COMPILED
#include "quern/data/batching-inl.hpp"
#endif
