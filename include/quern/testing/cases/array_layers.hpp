// Cases for the activations, softmax, ordering, running sums, the convolution, the random ops and log-probabilities.
#pragma once

#include "quern/testing/cases/table.hpp"

namespace quern::detail::conformance {

[[gnu::cold]] inline void add_activation_cases(Table& table, DType dtype) {
  using Function = AnyTensor (AnyOp::*)(AnyTensor) const;
  for (const auto& [name, member] : {std::pair<std::string, Function>{"relu", &AnyOp::relu},
                                     {"relu_squared", &AnyOp::relu_squared},
                                     {"silu", &AnyOp::silu},
                                     {"softplus", &AnyOp::softplus},
                                     {"log_sigmoid", &AnyOp::log_sigmoid},
                                     {"gelu_exact", &AnyOp::gelu_exact}}) {
    const auto apply = [function = member](const AnyOp& op, Tensors& x) { return (op.*function)(x[0]); };
    for (const Shape& shape : {Shape{3, 11}, {0}, {}, {131, 257}})
      table.add(dtype == f32 ? shape.size() < 99 : shape.size() == 33, name, {variable(shape, dtype, 3)}, apply);
    table.add(dtype == f32, name + " of edge values", {edges(dtype)}, apply);
    table.add(dtype == f32, name + " past the range of exp",
              {tracked(listed({8}, dtype, {-200, -90, -30, -5, 5, 30, 90, 200}))}, apply);
    table.add(dtype == f32, name + " in place", {variable({17}, dtype)},
              [function = member](const AnyOp& op, Tensors& x) {
                return (op.*function)(x[0] + 1) + (op.*function)(op.full({17}, 2, x[0].dtype()));
              });
  }
}

/// A shape, and an axis of it. Rows, columns in one strip and in several, and enough of each for several threads.
inline std::vector<std::pair<Shape, int>> shapes_with_axes() {
  return {{{3, 17}, 1},  {{5, 3, 7}, 1}, {{1}, 0},       {{0, 4}, 1},      {{4, 0}, 1},   {{2, 32}, -1},
          {{3, 128}, 1}, {{37, 259}, 0}, {{3, 4099}, 1}, {{9, 67, 33}, 1}, {{521, 67}, 1}};
}

[[gnu::cold]] inline void add_softmax_cases(Table& table, DType dtype) {
  for (const bool log : {false, true}) {
    const auto along = [log](int axis) {
      return [=](const AnyOp& op, Tensors& x) { return log ? op.log_softmax(x[0], axis) : op.softmax(x[0], axis); };
    };
    const std::string name = log ? "log_softmax" : "softmax";
    for (const auto& [shape, axis] : shapes_with_axes())
      table.add(shape.size() < 110 && (dtype == f32 || shape.size() == 51), name, {variable(shape, dtype, 3)},
                along(axis));
    for (const int axis : {0, 1}) {
      const Values rows{1, -infinity, 2, -infinity, -infinity, -infinity, 0, nan, 1, 3, infinity, 2, 200, -200, 199};
      table.add(dtype == f32, message(name, " of edge values along ", axis), {listed({5, 3}, dtype, rows)},
                along(axis));
    }
    table.add(dtype == f32, name + " in place", {variable({3, 21}, dtype)}, [log](const AnyOp& op, Tensors& x) {
      return log ? op.log_softmax(x[0] + 1, 1) : op.softmax(x[0] + 1, 1);
    });
  }
}

[[gnu::cold]] inline void add_ordering_cases(Table& table, DType dtype) {
  const bool is_usual = dtype == f32 || dtype == i32;
  for (const auto& [shape, axis] : shapes_with_axes()) {
    if (!is_usual && shape.size() != 51) continue;
    const Index extent = shape[axis];
    // Edge values give ties too.
    CaseInput edged = normal(shape, dtype);
    edged.element = [values = edge_values(dtype)](Random& random, Index) {
      return values[random.below(values.size())];
    };
    for (const bool has_ties : {false, true}) {
      const Inputs inputs{has_ties ? edged : normal(shape, dtype)};
      const bool quick = shape.size() < 110 && (dtype == f32 || shape.size() == 51) && has_ties;
      const std::string suffix = when(has_ties, " with ties");
      table.add(quick, "argsort" + suffix, inputs, [along = axis, has_ties](const AnyOp& op, Tensors& x) {
        return op.argsort(x[0], along, {.descending = has_ties});
      });
      if (extent == 0) continue;
      table.add(quick, "argmax" + suffix, inputs,
                [along = axis](const AnyOp& op, Tensors& x) { return op.argmax(x[0], along); });
      table.add(quick, "top_k" + suffix, inputs, [along = axis, extent](const AnyOp& op, Tensors& x) {
        return op.top_k(x[0], std::min<Index>(extent, 5), along).indices;
      });
    }
  }
  table.add(is_usual, "sort of edge values", {edges(dtype)},
            [](const AnyOp& op, Tensors& x) { return op.sort(x[0], 0).values; });
  table.add(is_usual, "top_k's values", {variable({4, 9}, dtype)},
            [](const AnyOp& op, Tensors& x) { return op.top_k(x[0], 3, 1).values; });
}

[[gnu::cold]] inline void add_running_sum_cases(Table& table, DType dtype) {
  for (const auto& [shape, axis] : shapes_with_axes()) {
    table.add(shape.size() < 110 && (dtype == f32 || shape.size() == 51), "cumsum", {variable(shape, dtype)},
              [along = axis](const AnyOp& op, Tensors& x) { return op.cumsum(x[0], along); });
  }
  const bool quick = dtype == f32;
  table.add(quick, "pad", {variable({3, 4, 5}, dtype)},
            [](const AnyOp& op, Tensors& x) { return op.pad(x[0], 1, 2, 1, 7); });
  table.add(quick, "split", {variable({3, 9}, dtype)}, [](const AnyOp& op, Tensors& x) {
    const Tensors parts = op.split(x[0], 1, {2, 0, 5, 2});
    return parts[0] * parts[3];
  });
  for (const Axes& axes : {Axes{0, 2}, Axes{-1, 1}}) {
    table.add(
        quick, message("sum and max over several axes, from ", *axes.begin()), {variable({3, 4, 5}, dtype)},
        [axes](const AnyOp& op, Tensors& x) { return op.sum(x[0], {.axes = axes}) + op.max(x[0], {.axes = axes}); });
  }
}

[[gnu::cold]] inline void add_convolution_cases(Table& table, DType dtype) {
  // Batch, length, channels and taps.
  for (const Shape& size :
       {Shape{2, 7, 19, 3}, {1, 1, 1, 1}, {2, 3, 5, 6}, {2, 0, 4, 2}, {0, 3, 4, 2}, {2, 3, 0, 2}, {3, 131, 67, 4}}) {
    const bool quick = size[1] < 9 && (dtype == f32 || size[1] == 7);
    Inputs inputs{variable(size.without(3), dtype), variable({size[2], size[3]}, dtype)};
    table.add(quick, "causal_convolution", inputs,
              [](const AnyOp& op, Tensors& x) { return op.causal_convolution(x[0], x[1]); });
    inputs.insert(inputs.end(),
                  {variable({size[2]}, dtype), listed({size[0], size[1]}, i32, {4, 5, 0, 1, 2, 3, 0, -1, 0})});
    table.add(quick, "causal_convolution of documents", inputs,
              [](const AnyOp& op, Tensors& x) { return op.causal_convolution(x[0], x[1], {x[2], x[3]}); });
  }
  for (const bool trains : {false, true}) {
    const CaseInput x = normal({2, 5, 3}, dtype), weight = normal({3, 2}, dtype);
    table.add(false, message("causal_convolution", trains ? " of a constant" : " with frozen weights"),
              {trains ? x : tracked(x), trains ? tracked(weight) : weight},
              [](const AnyOp& op, Tensors& given) { return op.causal_convolution(given[0], given[1]); });
  }
}

[[gnu::cold]] inline void add_dropout_cases(Table& table, DType dtype) {
  for (const Shape& shape : {Shape{3, 11}, {0}, {}, {48}, {131, 257}}) {
    table.add(shape.size() == 33 || (dtype == f32 && shape.size() < 2), "dropout", {variable(shape, dtype)},
              [](const AnyOp& op, Tensors& x) {
                op.seed(7);
                return op.dropout(x[0], 0.3);
              });
  }
  table.add(dtype == f32, "dropout of a few, in place", {variable({37}, dtype)}, [](const AnyOp& op, Tensors& x) {
    op.seed(7);
    return op.dropout(x[0] + 1, 0.05);
  });
  table.add(false, "dropout of everything", {variable({9}, dtype)},
            [](const AnyOp& op, Tensors& x) { return op.dropout(x[0] + 1, 1); });
}

[[gnu::cold]] inline void add_random_cases(Table& table) {
  for (const Shape& shape : {Shape{3, 11}, {0}, {}, {48}, {131, 257}}) {
    for (const std::string kind : {"bits", "uniform", "normal", "bernoulli"}) {
      table.add(shape.size() == 33, message("random_", kind, ' ', shape), {}, [=](const AnyOp& op, Tensors&) {
        op.seed(shape.size());
        if (kind == "bits") return op.random_bits(shape);
        if (kind == "bernoulli") return op.random_bernoulli(shape, 0.3);
        return kind == "uniform" ? op.random_uniform(shape) : op.random_normal(shape);
      });
    }
  }
  // The key, the counter and the result, from the known-answer tests of Random123.
  using Answer = std::array<std::uint32_t, 6>;
  for (const Answer& known :
       {Answer{0, 0, 0, 0, 0x6B200159, 0x99BA4EFE}, Answer{~0U, ~0U, ~0U, ~0U, 0x1CB996FC, 0xBB002BE7},
        Answer{0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0}}) {
    table.add(true, message("random_bits for the key ", known[0]), {}, [known](const AnyOp& op, Tensors&) {
      const AnyTensor state = op.upload(std::span(known).first(4), {4}), words = op.empty({2}, u32);
      op.run(kernel::RandomFill{kernel::RandomFill::Kind::bits, op.input("bits", words), op.input("bits", state)});
      expect_same(op, "the words are Threefry's published ones", words, op.upload(std::span(known).last(2), {2}));
      return words;
    });
  }
}

[[gnu::cold]] inline void add_log_probability_cases(Table& table, DType dtype) {
  const CaseInput x = normal({2, 3, 9}, dtype), weight = normal({19, 9}, dtype);
  const CaseInput labels = listed({2, 3}, i32, {0, -100, 18, 7, -1, 7});
  CaseInput padded = tracked(x);
  padded.element = [](Random& random, Index at) { return at / 9 % 3 == 1 ? nan : random.normal(); };
  for (const HeadOptions& options : {HeadOptions{}, {.temperature = 0.7}, {.temperature = 1.5, .cap = 3}}) {
    const std::string settings = message(" at ", options.temperature, " under ", options.cap);
    const std::string name = "linear_log_probabilities" + settings;
    const auto score = [options](const AnyOp& op, Tensors& given) {
      return op.linear_log_probabilities(given[0], given[1], given[2], options);
    };
    const bool quick = dtype == f32;
    table.add(true, name, {tracked(x), tracked(weight), labels}, score);
    table.add(quick, name + " with a frozen weight", {padded, weight, labels}, score);
    table.add(false, name + " of a constant", {x, tracked(weight), labels}, score);
    table.add(quick, name + " with NaN in unlabelled rows", {padded, tracked(weight), labels}, score);
    table.add(false, name + " with no label", {tracked(x), tracked(weight), listed({2, 3}, i32, {-100})}, score);
    table.add(false, name + " with a label past the vocabulary", {x, weight, listed({2, 3}, i32, {1, 19, 2})}, score);
    table.add(false, name + " past the range of exp", {variable(x.shape, dtype, 60), tracked(weight), labels}, score);
    table.add(quick, "linear_cross_entropy" + settings, {tracked(x), tracked(weight), labels},
              [options](const AnyOp& op, Tensors& given) {
                return op.linear_cross_entropy(given[0], given[1], given[2], options);
              });
    for (const Shape& size : {Shape{0, 5, 3}, {513, 33, 16}, {11, 4099, 13}}) {  // rows, vocabulary and width
      if (dtype != f32 && size[0] != 513) continue;
      table.add(false, name,
                {variable({size[0], size[2]}, dtype), variable({size[1], size[2]}, dtype, 0.5),
                 uniform({size[0]}, i32, -2, static_cast<double>(size[1] - 1))},
                score);
    }
  }
}

}  // namespace quern::detail::conformance
