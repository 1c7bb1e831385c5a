// A few timed calls of one kernel for each line, which is one of:
//   matmul ROWS COLUMNS DEPTH TRANSPOSE_A TRANSPOSE_B
//   attention BATCH LENGTH HEADS KV_HEADS SIZE
//   OP ROWS COLUMNS AXIS COUNT BACKWARD, for an op of `array_ops`
#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "driver.hpp"
#include "support/measuring.hpp"

namespace driver {

using Ops = quern::Op<quern::Cpu>;
using Sizes = std::array<quern::Index, 5>;
using quern::bench::random_tensor;

std::function<void()> matmul(const Ops& op, const Sizes& sizes) {
  const auto [rows, columns, depth, flip_a, flip_b] = sizes;
  const auto a = random_tensor(op, flip_a != 0 ? quern::Shape{depth, rows} : quern::Shape{rows, depth});
  const auto b = random_tensor(op, flip_b != 0 ? quern::Shape{columns, depth} : quern::Shape{depth, columns});
  return [=] { op.matmul(a, b, {sizes[3] != 0, sizes[4] != 0}); };
}

/// Causal attention, forward and backward.
std::function<void()> attention(const Ops& op, const Sizes& sizes) {
  const auto [batch, length, heads, kv_heads, size] = sizes;
  const auto make = [&op, shape = quern::Shape{batch, length, heads, size}](quern::Index count) {
    return random_tensor(op, shape.with(2, count));
  };
  return [op, queries = make(heads), keys = make(kv_heads), values = make(kv_heads), gradient = make(heads)] {
    op.sliding_attention_batch(queries.tracked(), keys.tracked(), values.tracked()).backward(gradient);
  };
}

using Array = quern::Tensor<quern::Cpu>;

struct Operands {
  Ops op;
  Array x, filter;
  int axis;
  quern::Index count;
};

const std::map<std::string, Array (*)(const Operands&)> array_ops{
    {"relu", [](const Operands& o) { return o.op.relu(o.x); }},
    {"softplus", [](const Operands& o) { return o.op.softplus(o.x); }},
    {"log_sigmoid", [](const Operands& o) { return o.op.log_sigmoid(o.x); }},
    {"gelu_exact", [](const Operands& o) { return o.op.gelu_exact(o.x); }},
    {"softmax", [](const Operands& o) { return o.op.softmax(o.x, o.axis); }},
    {"log_softmax", [](const Operands& o) { return o.op.log_softmax(o.x, o.axis); }},
    {"argmax", [](const Operands& o) { return o.op.argmax(o.x, o.axis); }},
    {"top_k", [](const Operands& o) { return o.op.top_k(o.x, o.count, o.axis).values; }},
    {"sort", [](const Operands& o) { return o.op.sort(o.x, o.axis).values; }},
    {"cumsum", [](const Operands& o) { return o.op.cumsum(o.x, o.axis); }},
    {"pad", [](const Operands& o) { return o.op.pad(o.x, o.axis, o.count, o.count); }},
    {"split", [](const Operands& o) { return o.op.split(o.x, o.axis, {o.count, o.x.shape()[o.axis] - o.count})[0]; }},
    {"causal_convolution",
     [](const Operands& o) { return o.op.causal_convolution(o.op.reshape(o.x, {4, -1, o.x.shape()[1]}), o.filter); }},
    {"dropout", [](const Operands& o) { return o.op.dropout(o.x, 0.1); }},
    {"random_uniform", [](const Operands& o) { return o.op.random_uniform(o.x.shape()); }},
    {"random_normal", [](const Operands& o) { return o.op.random_normal(o.x.shape()); }}};

std::function<void()> array_op(const Ops& op, const std::string& name, const Sizes& sizes) {
  const auto [rows, columns, axis, count, backward] = sizes;
  const Operands operands{op, random_tensor(op, {rows, columns}), random_tensor(op, {columns, 4}),
                          static_cast<int>(axis), count};
  const auto forward = array_ops.at(name);
  if (backward == 0) return [=] { forward(operands); };
  return [=, gradient = random_tensor(op, forward(operands).shape())] {
    forward({op, operands.x.tracked(), operands.filter.tracked(), operands.axis, operands.count}).backward(gradient);
  };
}

std::function<void()> call_of(const Ops& op, const std::string& name, const Sizes& sizes) {
  if (name == "matmul") return matmul(op, sizes);
  return name == "attention" ? attention(op, sizes) : array_op(op, name, sizes);
}

void serve_kernels(quern::Cpu& backend) {
  quern::ThreadPool threads(backend.threads());
  std::string name, last_name;
  Sizes sizes{}, last_sizes{};
  std::function<void()> call;
  while (std::cin >> name >> sizes[0] >> sizes[1] >> sizes[2] >> sizes[3] >> sizes[4]) {
    if (name != last_name || sizes != last_sizes) call = call_of(Ops(backend), name, sizes);
    last_name = name;
    last_sizes = sizes;
    call();
    std::vector<double> times;
    for (const Stopwatch all; times.empty() || all.seconds() < 0.03;) {
      const Stopwatch watch;
      call();
      times.push_back(watch.seconds());
    }
    std::ranges::sort(times);
    std::cout << "{\"seconds\": " << times[times.size() / 2]
              << ", \"peak\": " << quern::bench::fma_peak(threads, quern::Index{8} * threads.size()) << "}\n"
              << std::flush;
  }
}

}  // namespace driver
