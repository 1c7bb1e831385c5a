// The declaration of Op, which is the list of what quern can compute. The files beside this one define its members.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/tensor/ops/options.hpp"
#include "quern/tensor/tape.hpp"

namespace quern {

template <Backend B>
struct BlockKernel;

/// Elements that lie side by side in the host's memory: a vector, an array or a span.
template <class R>
concept ElementRange = std::ranges::contiguous_range<R> && Element<std::ranges::range_value_t<R>>;

/// The only door to a backend. An op checks its operands, has the backend run a kernel, and puts its gradient rule on
/// the tape if an operand is tracked. Types are never promoted, and a negative axis counts from the end. An op may
/// write its result over an operand that is moved in and that nothing else refers to.
template <Backend B>
class Op {
 public:
  using Tensor = quern::Tensor<B>;
  using Operand = quern::Operand<B>;

  Op() : Op(default_backend<B>()) {}
  explicit Op(B& backend) : backend_(&backend) {}
  B& backend() const { return *backend_; }

  // Making tensors, and moving elements to and from the host.

  Tensor empty(const Shape& shape, DType dtype = DType::f32) const;
  Tensor full(const Shape& shape, double value, DType dtype = DType::f32) const;
  Tensor zeros(const Shape& shape, DType dtype = DType::f32) const { return full(shape, 0, dtype); }
  /// Each element is its index along `axis`.
  Tensor iota(const Shape& shape, int axis, DType dtype = DType::i32) const;
  /// A copy of row-major values.
  template <ElementRange Values>
  Tensor upload(const Values& values, const Shape& shape) const;
  /// 64-bit ids as i32. One that does not fit is an error.
  template <std::ranges::contiguous_range Ids>
    requires WideId<std::ranges::range_value_t<Ids>>
  Tensor upload(const Ids& ids, const Shape& shape) const;
  template <HostElement T>
  Tensor upload(std::initializer_list<T> values, const Shape& shape) const {
    return upload(std::span(values.begin(), values.size()), shape);
  }
  Tensor upload_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype) const;
  template <HostElement T>
  std::vector<T> download(const Tensor& x) const;
  std::vector<std::byte> download_bytes(const Tensor& x) const;
  /// A tensor in the caller's memory, which must outlive it. It is read-only if the elements are const.
  template <ElementRange Values>
  Tensor borrow(Values&& values, const Shape& shape) const
    requires BorrowingBackend<B> && std::ranges::borrowed_range<Values>;
  template <DenseMatrix Matrix>
  Tensor borrow(Matrix& matrix) const
    requires BorrowingBackend<B>;
  template <detail::OneOf<std::byte, const std::byte> Byte>
  Tensor borrow_bytes(std::span<Byte> bytes, const Shape& shape, DType dtype) const
    requires BorrowingBackend<B>;

  // Random tensors. Each call takes the next draw of the backend's stream, and is the same on every backend.

  /// Starts the stream again. The streams of one seed are independent. `train` has its own, for each micro-batch.
  void seed(std::uint64_t seed, std::uint64_t stream = 0) const;
  Tensor random_bits(const Shape& shape) const { return random("random_bits", RandomKind::bits, shape, DType::u32); }
  /// f32 on [0, 1).
  Tensor random_uniform(const Shape& shape) const {
    return random("random_uniform", RandomKind::uniform, shape, DType::f32);
  }
  /// f32 with mean 0 and variance 1.
  Tensor random_normal(const Shape& shape) const {
    return random("random_normal", RandomKind::normal, shape, DType::f32);
  }
  /// Booleans that are true with this probability.
  Tensor random_bernoulli(const Shape& shape, double probability) const {
    return random("random_bernoulli", RandomKind::bernoulli, shape, DType::boolean, probability);
  }
  /// False under EvaluationMode or NoGradients.
  bool is_training() const { return backend_->random_state().is_training; }
  /// In training, sets each element to 0 with probability `rate`, and divides the others by 1 - rate. Otherwise x.
  Tensor dropout(Tensor x, double rate) const;

  // Changing a tensor. The tape does not follow these.

  /// Overwrites `target` with a tensor of its shape, cast to its type.
  void assign(const Tensor& target, const Tensor& source) const;
  void update_slice(const Tensor& target, const Tensor& update, int axis, Index start) const;
  /// The offset is an integer scalar on the backend, and is clamped into range.
  void update_slice(const Tensor& target, const Tensor& update, int axis, const Tensor& offset) const;
  /// Stores each sequence's last tokens [batch, rows, heads, size] in a ring cache [rings, capacity, heads, size].
  /// The lengths count the new tokens too, and their slots pick the rings.
  void update_cache(const Tensor& cache, const Tensor& update, const SequenceLengths<B>& lengths) const;

  // Elementwise, with NumPy's broadcasting. kernel::Unary and kernel::Binary say which types each takes.

  Tensor negate(Tensor x) const { return unary("negate", UnaryKind::negate, std::move(x)); }
  Tensor abs(Tensor x) const { return unary("abs", UnaryKind::abs, std::move(x)); }
  Tensor sign(Tensor x) const { return unary("sign", UnaryKind::sign, std::move(x)); }
  Tensor floor(Tensor x) const { return unary("floor", UnaryKind::floor, std::move(x)); }
  Tensor ceil(Tensor x) const { return unary("ceil", UnaryKind::ceil, std::move(x)); }
  Tensor round(Tensor x) const { return unary("round", UnaryKind::round, std::move(x)); }
  Tensor exp(Tensor x) const { return unary("exp", UnaryKind::exp, std::move(x)); }
  Tensor expm1(Tensor x) const { return unary("expm1", UnaryKind::expm1, std::move(x)); }
  Tensor log(Tensor x) const { return unary("log", UnaryKind::log, std::move(x)); }
  Tensor log1p(Tensor x) const { return unary("log1p", UnaryKind::log1p, std::move(x)); }
  Tensor sqrt(Tensor x) const { return unary("sqrt", UnaryKind::sqrt, std::move(x)); }
  Tensor rsqrt(Tensor x) const { return unary("rsqrt", UnaryKind::rsqrt, std::move(x)); }
  Tensor sin(Tensor x) const { return unary("sin", UnaryKind::sin, std::move(x)); }
  Tensor cos(Tensor x) const { return unary("cos", UnaryKind::cos, std::move(x)); }
  Tensor tanh(Tensor x) const { return unary("tanh", UnaryKind::tanh, std::move(x)); }
  Tensor sigmoid(Tensor x) const { return unary("sigmoid", UnaryKind::sigmoid, std::move(x)); }
  Tensor erf(Tensor x) const { return unary("erf", UnaryKind::erf, std::move(x)); }
  Tensor bit_not(Tensor x) const { return unary("bit_not", UnaryKind::bit_not, std::move(x)); }

  Tensor add(Operand a, Operand b) const { return binary("add", BinaryKind::add, a, b); }
  Tensor subtract(Operand a, Operand b) const { return binary("subtract", BinaryKind::subtract, a, b); }
  Tensor multiply(Operand a, Operand b) const { return binary("multiply", BinaryKind::multiply, a, b); }
  Tensor divide(Operand a, Operand b) const { return binary("divide", BinaryKind::divide, a, b); }
  Tensor power(Operand a, Operand b) const { return binary("power", BinaryKind::power, a, b); }
  Tensor maximum(Operand a, Operand b) const { return binary("maximum", BinaryKind::maximum, a, b); }
  Tensor minimum(Operand a, Operand b) const { return binary("minimum", BinaryKind::minimum, a, b); }
  Tensor remainder(Operand a, Operand b) const { return binary("remainder", BinaryKind::remainder, a, b); }
  Tensor bit_and(Operand a, Operand b) const { return binary("bit_and", BinaryKind::bit_and, a, b); }
  Tensor bit_or(Operand a, Operand b) const { return binary("bit_or", BinaryKind::bit_or, a, b); }
  Tensor bit_xor(Operand a, Operand b) const { return binary("bit_xor", BinaryKind::bit_xor, a, b); }
  Tensor shift_left(Operand a, Operand b) const { return binary("shift_left", BinaryKind::shift_left, a, b); }
  Tensor shift_right_logical(Operand a, Operand b) const {
    return binary("shift_right_logical", BinaryKind::shift_right_logical, a, b);
  }
  Tensor shift_right_arithmetic(Operand a, Operand b) const {
    return binary("shift_right_arithmetic", BinaryKind::shift_right_arithmetic, a, b);
  }

  Tensor equal(Operand a, Operand b) const { return compare("equal", CompareKind::equal, a, b); }
  Tensor not_equal(Operand a, Operand b) const { return compare("not_equal", CompareKind::not_equal, a, b); }
  Tensor less(Operand a, Operand b) const { return compare("less", CompareKind::less, a, b); }
  Tensor less_equal(Operand a, Operand b) const { return compare("less_equal", CompareKind::less_equal, a, b); }
  Tensor greater(Operand a, Operand b) const { return compare("greater", CompareKind::less, b, a); }
  Tensor greater_equal(Operand a, Operand b) const { return compare("greater_equal", CompareKind::less_equal, b, a); }
  Tensor is_finite(const Tensor& x) const;

  // A condition may be of any type, and is true where it is not zero: NaN is true, and -0 false.

  Tensor logical_and(const Tensor& a, const Tensor& b) const {
    return logical("logical_and", BinaryKind::bit_and, a, b);
  }
  Tensor logical_or(const Tensor& a, const Tensor& b) const { return logical("logical_or", BinaryKind::bit_or, a, b); }
  Tensor logical_xor(const Tensor& a, const Tensor& b) const {
    return logical("logical_xor", BinaryKind::bit_xor, a, b);
  }
  Tensor logical_not(const Tensor& x) const { return bit_not(as("logical_not", x, DType::boolean)); }
  /// Two constants give f32.
  Tensor select(const Tensor& condition, Operand if_true, Operand if_false) const;

  // Activations, of floats. kernel::Activate defines them.

  Tensor relu(Tensor x) const { return activate("relu", ActivateKind::relu, std::move(x)); }
  Tensor relu_squared(Tensor x) const { return activate("relu_squared", ActivateKind::relu_squared, std::move(x)); }
  Tensor silu(Tensor x) const { return activate("silu", ActivateKind::silu, std::move(x)); }
  Tensor softplus(Tensor x) const { return activate("softplus", ActivateKind::softplus, std::move(x)); }
  Tensor log_sigmoid(Tensor x) const { return activate("log_sigmoid", ActivateKind::log_sigmoid, std::move(x)); }
  Tensor gelu_exact(Tensor x) const { return activate("gelu_exact", ActivateKind::gelu_exact, std::move(x)); }
  Tensor softmax(Tensor x, int axis) const { return softmax_along("softmax", std::move(x), axis, false); }
  Tensor log_softmax(Tensor x, int axis) const { return softmax_along("log_softmax", std::move(x), axis, true); }

  // Changing the type.

  /// A new tensor, even if the type is the same. kernel::Cast says how values convert.
  Tensor cast(const Tensor& x, DType dtype) const;
  /// Floats as i8, saturating, with NaN giving 0.
  Tensor quantize(const Tensor& x, Rounding rounding = Rounding::toward_zero) const;
  /// The same bits as another type. Narrow elements pack along the second-last axis, lowest row in the lowest bits.
  Tensor bitcast(const Tensor& x, DType dtype) const;
  BitcastView<B> bitcast_view(const Tensor& x, DType dtype) const;

  // Rearranging.

  Tensor reshape(Tensor x, const Shape& shape) const;
  /// One extent may be -1, and is then worked out from the others.
  Tensor reshape(Tensor x, std::initializer_list<Index> extents) const;
  Tensor broadcast(const Tensor& x, const Shape& shape) const;
  /// Axis i of the result is axis axes[i] of x.
  Tensor transpose(const Tensor& x, const std::vector<int>& axes) const;
  /// Swaps the last two axes.
  Tensor transpose(const Tensor& x) const;
  Tensor slice(const Tensor& x, int axis, Index start, Index length) const;
  /// The offset is an integer scalar on the backend, and is clamped into range.
  Tensor slice(const Tensor& x, int axis, const Tensor& offset, Index length) const;
  Tensor concat(const std::vector<Tensor>& parts, int axis) const;
  /// Consecutive parts of these sizes, which must add up to the axis.
  std::vector<Tensor> split(const Tensor& x, int axis, const std::vector<Index>& sizes) const;
  /// Adds so many elements of `value` at each end of the axis.
  Tensor pad(const Tensor& x, int axis, Index before, Index after, double value = 0) const;
  /// The rows of x and y in turn, x first, along the second-last axis.
  Tensor interleave(const Tensor& x, const Tensor& y) const;
  /// NumPy's roll. The shift is a constant, or an integer scalar on the backend, of any size and sign.
  Tensor roll(const Tensor& x, Index shift, int axis, const RollOptions& options = {}) const;
  Tensor roll(const Tensor& x, const Tensor& shift, int axis, const RollOptions& options = {}) const;
  /// NumPy's take_along_axis: the indices have x's rank, and the other axes broadcast.
  Tensor take_along_axis(const Tensor& x, const Tensor& indices, int axis, GatherOptions options = {}) const;
  /// `base` plus each update at its index along the axis. Updates out of range are dropped.
  Tensor scatter_add(Tensor base, const Tensor& indices, const Tensor& updates, int axis) const;
  /// The rows of a table [vocab, width] for ids [...], as [..., width]. An id out of range gives NaN.
  Tensor embedding(const Tensor& table, const Tensor& ids) const;

  // Reductions, of floats and i32, and products.

  // These four are templates only so that the overloads which warn of a bare pair win over them.
  template <int = 0>
  Tensor sum(const Tensor& x, ReduceOptions options = {}) const {
    return reduce("sum", ReduceKind::sum, x, options);
  }
  template <int = 0>
  Tensor max(const Tensor& x, ReduceOptions options = {}) const {
    return reduce("max", ReduceKind::max, x, options);
  }
  template <int = 0>
  Tensor min(const Tensor& x, ReduceOptions options = {}) const {
    return reduce("min", ReduceKind::min, x, options);
  }
  template <int = 0>
  Tensor mean(const Tensor& x, ReduceOptions options = {}) const {
    return average(x, options);
  }
#define QUERN_BARE_PAIR \
  [[deprecated("{a, b} means {.axis = a, .keep_axis = b}; for several axes, write {.axes = {a, b}}")]]
  QUERN_BARE_PAIR Tensor sum(const Tensor& x, detail::BarePair pair) const { return sum(x, pair.options("sum")); }
  QUERN_BARE_PAIR Tensor max(const Tensor& x, detail::BarePair pair) const { return max(x, pair.options("max")); }
  QUERN_BARE_PAIR Tensor min(const Tensor& x, detail::BarePair pair) const { return min(x, pair.options("min")); }
  QUERN_BARE_PAIR Tensor mean(const Tensor& x, detail::BarePair pair) const { return mean(x, pair.options("mean")); }
#undef QUERN_BARE_PAIR
  /// The running sum along the axis.
  Tensor cumsum(const Tensor& x, int axis) const { return running_sum(x, axis, false); }
  /// The Euclidean norm of all the tensors together, in f32 or better. It has no gradient.
  Tensor global_norm(const std::vector<Tensor>& tensors) const;
  /// Multiplies over the last two axes, and broadcasts the others. i8 and i4 give exact i32.
  Tensor matmul(const Tensor& a, const Tensor& b, MatmulOptions<B> options = {}) const;
  /// x [..., inputs] times weight [outputs, inputs] transposed, plus an optional residual [..., outputs].
  Tensor linear(const Tensor& x, const Tensor& weight, Tensor residual = {}) const;

  // Ordering, of any type. Indices are i32. Equal elements keep their order, and NaN is above infinity.

  /// The place of the first of the largest elements. The axis is removed.
  Tensor argmax(const Tensor& x, int axis) const;
  Tensor argsort(const Tensor& x, int axis, SortOptions options = {}) const;
  Sorted<B> sort(const Tensor& x, int axis, SortOptions options = {}) const;
  /// The k largest elements, largest first.
  Sorted<B> top_k(const Tensor& x, Index k, int axis) const;

  // The layers of a transformer. Heads are laid out as [batch, length, heads, head size].

  /// x / sqrt(mean(x^2) + eps) * gain over the last axis. The gain is optional.
  Tensor rms_norm_batch(const Tensor& x, const Tensor& gain = {}, double eps = 1e-5) const;
  /// Each row less its mean, over its standard deviation, times the gain, plus the bias.
  Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, double eps = 1e-5) const;
  /// The angles for integer positions [batch or 1, length] and f32 frequencies [head size / 2].
  RopeAngles<B> rope_angles(const Tensor& positions, const Tensor& frequencies) const;
  /// Rotary position embedding, in Hugging Face's half-split layout.
  Tensor rope(Tensor heads, const RopeAngles<B>& angles) const { return rotate(std::move(heads), angles, false); }
  /// silu(gate) * up.
  Tensor swiglu(const Tensor& gate, const Tensor& up) const;
  /// The same, for a gate and an up that are the halves of the last axis.
  Tensor swiglu_of_halves(const Tensor& both) const;
  /// GELU in its tanh form, as GPT-2 has it.
  Tensor gelu(const Tensor& x) const;
  /// `slots`, if given, say which ring of a cache each sequence uses; otherwise sequence i uses ring i.
  SequenceLengths<B> sequence_lengths(std::vector<std::int32_t> lengths, std::vector<std::int32_t> slots = {}) const;
  /// Causal softmax attention. Keys and values may have fewer heads than the queries, which then share them in groups.
  Tensor sliding_attention_batch(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                 const AttentionOptions<B>& options = {}) const;
  /// The summed cross-entropy of linear(x, weight) against i32 labels [...], without ever holding all the logits.
  /// A negative label carries no weight.
  Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels) const;
  Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                              const HeadOptions& options) const;
  /// Likewise each label's log-probability, in f32 or better and in the labels' shape. A negative label gives 0.
  Tensor linear_log_probabilities(const Tensor& x, const Tensor& weight, const Tensor& labels,
                                  const HeadOptions& options = {}) const;
  /// Mixes each channel of x [batch, length, channels] with its past, by weights [channels, taps]. The last tap weighs
  /// the token itself, as in a depthwise Conv1d that is padded on the left.
  Tensor causal_convolution(const Tensor& x, const Tensor& weight, const ConvolutionOptions<B>& options = {}) const;
  /// A recurrence that corrects a matrix of each head, so that it maps each token's key to its value, and reads it with
  /// the query. kernel::GatedDeltaRule defines it. The result is [batch, length, heads * value size].
  Tensor gated_delta_rule(const Tensor& qkv, const Tensor& log_decays, const Tensor& strengths,
                          const DeltaRuleOptions<B>& options) const;
  /// As `linear`, with a matrix for each group of rows. The i32 `sizes` [groups] count each group's consecutive rows of
  /// x [rows, inputs], and the weights are stacked as [groups * outputs, inputs].
  Tensor grouped_linear(const Tensor& x, const Tensor& weights, const Tensor& sizes, Tensor residual = {}) const;

  // Quantized weights.

  /// At 4 bits, the error of each column counts by its `importance`, if that is given: positive f32 [inputs].
  QuantizedMatrix<B> quantize_weights(const Tensor& weights, const QuantizationFormat& options = {},
                                      const Tensor& importance = {}) const;
  Tensor dequantize_weights(const QuantizedMatrix<B>& weights, DType dtype = DType::f32) const;
  /// x [..., inputs] times the weights transposed, which are never expanded whole. x and the bias have gradients.
  Tensor quantized_matmul_batch(const Tensor& x, const QuantizedMatrix<B>& weights,
                                const QuantizedMatmulOptions<B>& options = {}) const;
  Tensor dequantize_blocks(const BlockMatrix<B>& weights, DType dtype = DType::f32) const;
  /// As `quantized_matmul_batch`, for a matrix in GGUF's blocks.
  Tensor block_matmul(const Tensor& x, const BlockMatrix<B>& weights,
                      const QuantizedMatmulOptions<B>& options = {}) const;
  /// As `grouped_linear`. QuantizedMatmulOptions explains `int8_activations`.
  Tensor grouped_quantized_linear(const Tensor& x, const QuantizedMatrix<B>& weights, const Tensor& sizes,
                                  bool int8_activations = false) const;
  Tensor grouped_block_linear(const Tensor& x, const BlockMatrix<B>& weights, const Tensor& sizes,
                              bool int8_activations = false) const;

  // Training in int8. The product and those of its gradients each round both factors, as kernel::Int8Factor describes,
  // which puts an error of about 1.5% on their results.

  /// As `linear`.
  Tensor linear_int8(const Tensor& x, const Int8Weights<B>& weights, Tensor residual = {},
                     Int8Options options = {}) const;
  /// As `linear_cross_entropy`.
  Tensor linear_cross_entropy_int8(const Tensor& x, const Int8Weights<B>& weights, const Tensor& labels) const;

  // For writing ops.

  /// Runs a kernel's body at each point of its grid, on blocks of the inputs, and gives its outputs.
  std::vector<Tensor> block_call(const BlockKernel<B>& kernel, const std::vector<Tensor>& inputs,
                                 const std::vector<std::int32_t>& scalars = {}) const;
  /// Whether an op on these inputs goes on the tape.
  template <std::same_as<Tensor>... Inputs>
  bool records(const Inputs&... inputs) const {
    return backend_->tape_state().recording && (inputs.is_tracked() || ...);
  }
  /// Gives a float `result` a gradient rule for the inputs, if any is tracked. The name must outlive the tape.
  template <std::invocable<Backward<B>&> Rule>
  Tensor record(std::string_view name, Tensor result, const std::vector<Tensor>& inputs, Rule rule) const;
  /// A tensor as an operand of a kernel. `name` is the op's, for errors.
  Array input(std::string_view name, const Tensor& x) const;
  Array optional_input(std::string_view name, const Tensor& x) const { return x ? input(name, x) : Array{}; }
  /// Calls `write` with the tensor as an array that kernels may change.
  template <std::invocable<const Array&> Write>
  void modify(std::string_view name, const Tensor& target, const Write& write) const;
  /// Runs a kernel, unchecked: the backend's own, or else the `fallback(op, kernel)` in the kernel's namespace.
  template <Kernel K>
  void run(const K& work) const {
    if constexpr (Runs<B, K>) {
      backend_->run(work);
    } else {
      fallback(*this, work);
    }
  }

 private:
  using UnaryKind = kernel::Unary::Kind;
  using BinaryKind = kernel::Binary::Kind;
  using CompareKind = kernel::Compare::Kind;
  using ReduceKind = kernel::Reduce::Kind;
  using ActivateKind = kernel::Activate::Kind;
  using RandomKind = kernel::RandomFill::Kind;

  template <std::same_as<Tensor>... Inputs>
  void check(std::string_view name, const Inputs&... inputs) const {
    (check_one(name, inputs), ...);
  }
  void check_one(std::string_view name, const Tensor& x) const;
  Tensor reuse(const Tensor& candidate, const Shape& shape, DType dtype) const;
  Tensor as(std::string_view name, const Tensor& x, DType dtype) const;
  Tensor as_indices(std::string_view name, const Tensor& indices) const;
  Tensor as_offset(std::string_view name, const Tensor& offset) const;
  Shape pair_up(std::string_view name, Operand& a, Operand& b) const;
  Tensor sum_to(Tensor gradient, const Shape& shape) const;
  Tensor unary(std::string_view name, UnaryKind kind, Tensor x) const;
  Tensor binary(std::string_view name, BinaryKind kind, Operand& a, Operand& b) const;
  Tensor compare(std::string_view name, CompareKind kind, Operand& a, Operand& b) const;
  Tensor logical(std::string_view name, BinaryKind kind, const Tensor& a, const Tensor& b) const;
  Tensor reduce(std::string_view name, ReduceKind kind, const Tensor& x, ReduceOptions options) const;
  Tensor reduce_axes(std::string_view name, ReduceKind kind, const Tensor& x, const ReduceOptions& options) const;
  Tensor average(const Tensor& x, const ReduceOptions& options) const;
  Tensor running_sum(const Tensor& x, int axis, bool from_end) const;
  Tensor ordered(std::string_view name, const Tensor& x, int axis, bool descending, std::optional<Index> count) const;
  Tensor activate(std::string_view name, ActivateKind kind, Tensor x) const;
  Tensor softmax_along(std::string_view name, Tensor x, int axis, bool log) const;
  Tensor next_draw(std::string_view name, const Shape& shape) const;
  Tensor random(std::string_view name, RandomKind kind, const Shape& shape, DType dtype, double probability = 0) const;
  Tensor dropped(Tensor x, const Tensor& state, double rate) const;
  Tensor slice_at(const Tensor& x, int axis, Index start, const Tensor& offset, Index length) const;
  void update_slice_at(const Tensor& target, const Tensor& update, int axis, Index start, const Tensor& offset) const;
  /// The gradient goes to `sources`: the gate and the up, or the tensor whose halves they are.
  Tensor swiglu_from(const std::vector<Tensor>& sources, const Tensor& gate, const Tensor& up) const;
  Tensor roll_by(const Tensor& x, Index shift, const Tensor& offset, int axis, const RollOptions& options) const;
  Tensor scatter_into(Tensor base, const Shape& shape, const Tensor& indices, const Tensor& updates, int axis) const;
  Tensor rotate(Tensor heads, const RopeAngles<B>& angles, bool inverse) const;
  Tensor head_rows(std::string_view name, const Tensor& x, const Tensor& weight, const Tensor& labels) const;
  std::array<Tensor, 3> score_labels(std::string_view name, const Tensor& rows, const Tensor& weight,
                                     const Tensor& labels, const HeadOptions& options, const Tensor& factors,
                                     std::array<bool, 2> wanted) const;
  Tensor record_loss(std::string_view name, Tensor loss, const Tensor& rows, const Tensor& weight,
                     std::array<Tensor, 2> gradients) const;
  Tensor grouped_encoded(const Tensor& x, const Tensor& sizes, const kernel::GroupedQuantizedMatmul& weights) const;
  Shape int8_weights_shape(std::string_view name, const Tensor& x, const Int8Weights<B>& weights) const;
  Tensor int8_product(const kernel::Int8Factor& left, const kernel::Int8Factor& right, const Shape& shape, DType dtype,
                      const Tensor& addend) const;

  B* backend_;
};

}  // namespace quern
