// Runs ops by name for the parity tests. A request on stdin is a line of JSON and then its inputs' bytes:
//   {"backend": "cpu", "op": "roll", "inputs": [{"dtype": "i8", "shape": [3, 4]}], "options": {"shift": 1, "axis": 0}}
// The reply is a line that lists the results, or holds an error, and then their bytes. With "gradients": true the last
// input is the seed of a backward pass, and the gradients of the float inputs follow the result.
#include <exception>
#include <functional>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quern/backend/cpu.hpp"
#include "quern/backend/reference.hpp"
#include "quern/io/json.hpp"
#include "quern/testing/any_backend.hpp"
#include "support/block_kernels.hpp"

namespace quern::test::ops_driver {

using detail::Json;
using Ops = Op<AnyBackend>;
using Value = Tensor<AnyBackend>;

DType dtype_named(const std::string& name) {
  for (std::size_t i = 0; i < detail::dtype_table.size(); ++i) {
    if (detail::dtype_table[i].name == name) return static_cast<DType>(i);
  }
  detail::fail("there is no type called ", name);
}

Shape shape_from(const Json& extents) { return Shape(extents.get<std::vector<Index>>()); }

/// What an entry of the table works with.
struct Call {
  Ops op;
  std::vector<Value> x;
  Json options;
  Cpu* cpu;  // the backend behind `op`, if it is one

  template <class T>
    requires std::is_arithmetic_v<T>
  std::optional<T> option(const char* name) const {
    return options.contains(name) ? std::optional(options[name].get<T>()) : std::nullopt;
  }
  bool flag(const char* name) const { return options.value(name, false); }
  Index number(const char* name) const { return options.at(name).get<Index>(); }
  int axis() const { return options.at("axis").get<int>(); }
  DType dtype() const { return dtype_named(options.at("dtype")); }
  Shape shape() const { return shape_from(options.at("shape")); }
  Value optional_input(std::size_t i) const { return i < x.size() ? x[i] : Value(); }
};

Value roll(const Call& c) {
  const RollOptions options{c.option<Index>("stride"), c.option<int>("stride_axis")};
  return c.x.size() > 1 ? c.op.roll(c.x[0], c.x[1], c.axis(), options)
                        : c.op.roll(c.x[0], c.number("shift"), c.axis(), options);
}

Value slice(const Call& c) {
  const Index length = c.number("length");
  return c.x.size() > 1 ? c.op.slice(c.x[0], c.axis(), c.x[1], length)
                        : c.op.slice(c.x[0], c.axis(), c.number("start"), length);
}

Value update_slice(const Call& c) {
  if (c.x.size() > 2) {
    c.op.update_slice(c.x[0], c.x[1], c.axis(), c.x[2]);
  } else {
    c.op.update_slice(c.x[0], c.x[1], c.axis(), c.number("start"));
  }
  return c.x[0];
}

Value attention(const Call& c) {
  AttentionOptions<AnyBackend> options{.window = c.option<Index>("window").value_or(0),
                                       .positions = c.optional_input(3),
                                       .cached = c.flag("cached"),
                                       .scale = c.option<double>("scale")};
  if (c.options.contains("lengths")) options.lengths = c.op.sequence_lengths(c.options["lengths"]);
  return c.op.sliding_attention_batch(c.x[0], c.x[1], c.x[2], options);
}

Value update_cache(const Call& c) {
  c.op.update_cache(c.x[0], c.x[1], c.op.sequence_lengths(c.options.at("lengths")));
  return c.x[0];
}

Value part_of(const Sorted<AnyBackend>& sorted, const Call& c) {
  return c.flag("indices") ? sorted.indices : sorted.values;
}

HeadOptions head_options(const Call& c) { return {c.options.value("temperature", 1.0), c.options.value("cap", 0.0)}; }

template <Backend B>
Tensor<B> run_block_kernel(const Call& c, const std::vector<Tensor<B>>& x) {
  const std::string name = c.options.at("kernel");
  const Index side = c.number("side");
  if (name == "product") return blocked_product(x[0], x[1], side);
  if (name == "roll") return blocked_roll(x[0], side, c.options.at("shift"), c.options.at("block_shift"));
  return name == "softmax" ? blocked_softmax(x[0], side) : blocked_bit_flip(x[0], side);
}

/// Behind AnyBackend, a Cpu would not use its own way of running blocks.
Value block_call(const Call& c) {
  if (c.cpu == nullptr) return run_block_kernel(c, c.x);
  const Op op(*c.cpu);
  std::vector<Tensor<Cpu>> inputs;
  inputs.reserve(c.x.size());
  for (const Value& x : c.x) inputs.push_back(op.upload_bytes(c.op.download_bytes(x), x.shape(), x.dtype()));
  const Tensor<Cpu> result = run_block_kernel(c, inputs);
  return c.op.upload_bytes(op.download_bytes(result), result.shape(), result.dtype());
}

const std::map<std::string, Value (Ops::*)(Value) const> unary_ops{{"negate", &Ops::negate},
                                                                   {"abs", &Ops::abs},
                                                                   {"sign", &Ops::sign},
                                                                   {"floor", &Ops::floor},
                                                                   {"ceil", &Ops::ceil},
                                                                   {"round", &Ops::round},
                                                                   {"exp", &Ops::exp},
                                                                   {"expm1", &Ops::expm1},
                                                                   {"log", &Ops::log},
                                                                   {"log1p", &Ops::log1p},
                                                                   {"sqrt", &Ops::sqrt},
                                                                   {"rsqrt", &Ops::rsqrt},
                                                                   {"sin", &Ops::sin},
                                                                   {"cos", &Ops::cos},
                                                                   {"tanh", &Ops::tanh},
                                                                   {"sigmoid", &Ops::sigmoid},
                                                                   {"erf", &Ops::erf},
                                                                   {"relu", &Ops::relu},
                                                                   {"relu_squared", &Ops::relu_squared},
                                                                   {"silu", &Ops::silu},
                                                                   {"softplus", &Ops::softplus},
                                                                   {"log_sigmoid", &Ops::log_sigmoid},
                                                                   {"gelu_exact", &Ops::gelu_exact},
                                                                   {"bit_not", &Ops::bit_not}};

const std::map<std::string, Value (Ops::*)(Ops::Operand, Ops::Operand) const> binary_ops{
    {"add", &Ops::add},
    {"subtract", &Ops::subtract},
    {"multiply", &Ops::multiply},
    {"divide", &Ops::divide},
    {"power", &Ops::power},
    {"maximum", &Ops::maximum},
    {"minimum", &Ops::minimum},
    {"remainder", &Ops::remainder},
    {"bit_and", &Ops::bit_and},
    {"bit_or", &Ops::bit_or},
    {"bit_xor", &Ops::bit_xor},
    {"shift_left", &Ops::shift_left},
    {"shift_right_logical", &Ops::shift_right_logical},
    {"shift_right_arithmetic", &Ops::shift_right_arithmetic},
    {"equal", &Ops::equal},
    {"not_equal", &Ops::not_equal},
    {"less", &Ops::less},
    {"less_equal", &Ops::less_equal},
    {"greater", &Ops::greater},
    {"greater_equal", &Ops::greater_equal}};

const std::map<std::string, Value (Ops::*)(const Value&, ReduceOptions) const> reductions{
    {"sum", &Ops::sum}, {"max", &Ops::max}, {"min", &Ops::min}, {"mean", &Ops::mean}};

const std::map<std::string, Value (*)(const Call&)> other_ops{
    {"full", [](const Call& c) { return c.op.full(c.shape(), c.options.at("value"), c.dtype()); }},
    {"iota", [](const Call& c) { return c.op.iota(c.shape(), c.axis(), c.dtype()); }},
    {"is_finite", [](const Call& c) { return c.op.is_finite(c.x[0]); }},
    {"logical_and", [](const Call& c) { return c.op.logical_and(c.x[0], c.x[1]); }},
    {"logical_or", [](const Call& c) { return c.op.logical_or(c.x[0], c.x[1]); }},
    {"logical_xor", [](const Call& c) { return c.op.logical_xor(c.x[0], c.x[1]); }},
    {"logical_not", [](const Call& c) { return c.op.logical_not(c.x[0]); }},
    {"select", [](const Call& c) { return c.op.select(c.x[0], c.x[1], c.x[2]); }},
    {"cast", [](const Call& c) { return c.op.cast(c.x[0], c.dtype()); }},
    {"quantize",
     [](const Call& c) {
       return c.op.quantize(c.x[0], c.flag("nearest") ? Rounding::nearest_even : Rounding::toward_zero);
     }},
    {"bitcast", [](const Call& c) { return c.op.bitcast(c.x[0], c.dtype()); }},
    {"bitcast_view", [](const Call& c) -> Value { return c.op.bitcast_view(c.x[0], c.dtype()); }},
    {"reshape", [](const Call& c) { return c.op.reshape(c.x[0], c.shape()); }},
    {"broadcast", [](const Call& c) { return c.op.broadcast(c.x[0], c.shape()); }},
    {"transpose", [](const Call& c) { return c.op.transpose(c.x[0], c.options.at("axes")); }},
    {"slice", slice},
    {"update_slice", update_slice},
    {"concat", [](const Call& c) { return c.op.concat(c.x, c.axis()); }},
    {"interleave", [](const Call& c) { return c.op.interleave(c.x[0], c.x[1]); }},
    {"roll", roll},
    {"take_along_axis",
     [](const Call& c) { return c.op.take_along_axis(c.x[0], c.x[1], c.axis(), {!c.flag("unchecked")}); }},
    {"scatter_add", [](const Call& c) { return c.op.scatter_add(c.x[0], c.x[1], c.x[2], c.axis()); }},
    {"matmul",
     [](const Call& c) { return c.op.matmul(c.x[0], c.x[1], {c.flag("transpose_a"), c.flag("transpose_b")}); }},
    {"rms_norm_batch",
     [](const Call& c) { return c.op.rms_norm_batch(c.x[0], c.optional_input(1), c.options.at("eps")); }},
    {"softmax", [](const Call& c) { return c.op.softmax(c.x[0], c.axis()); }},
    {"log_softmax", [](const Call& c) { return c.op.log_softmax(c.x[0], c.axis()); }},
    {"cumsum", [](const Call& c) { return c.op.cumsum(c.x[0], c.axis()); }},
    {"argmax", [](const Call& c) { return c.op.argmax(c.x[0], c.axis()); }},
    {"argsort", [](const Call& c) { return c.op.argsort(c.x[0], c.axis(), {c.flag("descending")}); }},
    {"sort", [](const Call& c) { return part_of(c.op.sort(c.x[0], c.axis(), {c.flag("descending")}), c); }},
    {"top_k", [](const Call& c) { return part_of(c.op.top_k(c.x[0], c.number("k"), c.axis()), c); }},
    {"pad",
     [](const Call& c) {
       return c.op.pad(c.x[0], c.axis(), c.number("before"), c.number("after"), c.options.at("value"));
     }},
    {"split", [](const Call& c) { return c.op.split(c.x[0], c.axis(), c.options.at("sizes")).at(c.number("part")); }},
    {"causal_convolution",
     [](const Call& c) { return c.op.causal_convolution(c.x[0], c.x[1], {c.optional_input(2), c.optional_input(3)}); }},
    {"gated_delta_rule",
     [](const Call& c) {
       return c.op.gated_delta_rule(c.x[0], c.x[1], c.x[2], {c.number("key_heads"), c.number("key_size")});
     }},
    {"linear_log_probabilities",
     [](const Call& c) {
       return c.op.linear_log_probabilities(c.x[0], c.flag("frozen") ? c.x[1].detached() : c.x[1], c.x[2],
                                            head_options(c));
     }},
    {"linear_cross_entropy",
     [](const Call& c) { return c.op.linear_cross_entropy(c.x[0], c.x[1], c.x[2], head_options(c)); }},
    {"block_call", block_call},
    {"sliding_attention_batch", attention},
    {"update_cache", update_cache}};

Value run_op(const std::string& name, const Call& c) {
  if (unary_ops.contains(name)) return (c.op.*unary_ops.at(name))(c.x.at(0));
  if (binary_ops.contains(name)) return (c.op.*binary_ops.at(name))(c.x.at(0), c.x.at(1));
  if (reductions.contains(name)) {
    const Axes axes(c.options.value("axes", std::vector<int>()));
    return (c.op.*reductions.at(name))(c.x.at(0), {c.option<int>("axis"), c.flag("keep_axis"), axes});
  }
  detail::require(other_ops.contains(name), "there is no op called ", name);
  return other_ops.at(name)(c);
}

std::vector<Value> answer(const Ops& op, Cpu* cpu, const Json& request) {
  Call call{op, {}, request.at("options"), cpu};
  for (const Json& input : request.at("inputs")) {
    const DType dtype = dtype_named(input.at("dtype"));
    const Shape shape = shape_from(input.at("shape"));
    std::vector<std::byte> bytes(bytes_of(dtype, shape.size()));
    std::cin.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    call.x.push_back(op.upload_bytes(bytes, shape, dtype));
  }
  if (!request.value("gradients", false)) return {run_op(request.at("op"), call)};

  const Value seed = call.x.back();
  call.x.pop_back();
  for (Value& input : call.x) input = is_float(input.dtype()) ? input.tracked() : input;
  std::vector<Value> results{run_op(request.at("op"), call)};
  results[0].backward(seed);
  for (const Value& input : call.x) {
    if (input.is_tracked() && input.gradient()) results.push_back(input.gradient());
  }
  return results;
}

void serve() {
  Reference reference;
  Cpu cpu({.threads = 3});
  reference.guard_memory(true);
  cpu.guard_memory(true);
  AnyBackend any_reference(reference), any_cpu(cpu);
  const std::map<std::string, Ops> backends{{"reference", Ops(any_reference)}, {"cpu", Ops(any_cpu)}};
  for (std::string line; std::getline(std::cin, line); std::cout.flush()) {
    const Json request = detail::parse_json(line, "a request");
    const Ops& op = backends.at(request.at("backend"));
    Json listed = Json::array();
    std::string bytes;
    try {
      for (const Value& result : answer(op, request.at("backend") == "cpu" ? &cpu : nullptr, request)) {
        listed.push_back(
            {{"dtype", name_of(result.dtype())}, {"shape", std::vector(result.shape().begin(), result.shape().end())}});
        const std::vector<std::byte> own = op.download_bytes(result);
        bytes.append(reinterpret_cast<const char*>(own.data()), own.size());
      }
      detail::require(op.backend().broken_guards() == 0, "a kernel wrote outside its buffer");
      std::cout << Json{{"results", listed}} << '\n' << bytes;
    } catch (const InputError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
}

}  // namespace quern::test::ops_driver

int main() {
  try {
    quern::test::ops_driver::serve();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
