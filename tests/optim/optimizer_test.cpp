#include "quern/optim/optimizer.hpp"

#include "support/eigen.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"

namespace quern::test::optimizer {

using Values = std::vector<float>;
using RowMajorMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// A user's own rule. Its steps also show exactly what gradient the optimizer hands on.
struct Descent {
  double lr = 1;
  static constexpr std::string_view name = "descent";
  static constexpr bool needs_matrices = false;
  static int affinity(Role) { return 1; }
  static std::vector<StateSpec> state_for(const Shape&, DType) { return {}; }
  static void check() {}
  template <Backend B>
  void update(const Op<B>& op, std::span<const UpdateSlot<B>> slots, const UpdateControls<B>& controls) const {
    const auto rate = op.upload({static_cast<float>(lr * controls.lr_scale)}, {}) * controls.gradient_scale;
    for (const auto& slot : slots)
      op.assign(slot.weight, op.select(controls.enabled, slot.weight - rate * slot.gradient, slot.weight));
  }
};

Parameter<Cpu> parameter(const std::string& name, const Shape& shape, Role role = Role::hidden_matrix) {
  return {name, role, Op<Cpu>().zeros(shape)};
}

/// Token i has the loss `losses[i] * (1 + w)`.
Loss<Cpu> loss_of(const Parameter<Cpu>& w, const Values& losses) {
  const Op<Cpu> op;
  return {op.sum(op.upload(losses, {std::ssize(losses)}) * (1 + w.value())), std::ssize(losses)};
}

TEST_CASE("a step divides once by all the tokens counted") {
  const auto w = parameter("w", {}), rare = parameter("rare", {});
  Optimizer<Descent> optimizer({w, rare});
  const auto first = loss_of(w, {4});
  Loss<Cpu>{first.sum + rare.value(), first.count}.backward();
  loss_of(w, {1, 1, 1}).backward();
  loss_of(w, {}).backward();
  const auto result = optimizer.step();
  CHECK(result.loss.item() == 1.75);
  CHECK(result.tokens == 4);
  CHECK(w.master().item() == -1.75);
  CHECK(rare.master().item() == -0.25);
  CHECK_FALSE(w.gradient());
  CHECK_THROWS_WITH(optimizer.step(), ContainsSubstring("no parameter has a gradient"));
}

TEST_CASE("5 micro-batches at 4 a step make two updates, the last at full weight") {
  const auto w = parameter("w", {});
  Optimizer<Descent> optimizer({w}, {.schedule = [](Index step) { return step == 0 ? 1 : 10; }});
  for (int micro_batch = 1; micro_batch <= 5; ++micro_batch) {
    loss_of(w, {2, 2}).backward();
    if (micro_batch % 4 == 0 || micro_batch == 5) optimizer.step();
  }
  CHECK(optimizer.steps() == 2);
  CHECK(w.master().item() == -22);
}

TEST_CASE("clipping scales all gradients together, and hyperparameters may change between steps") {
  const Op<Cpu> op;
  const auto a = parameter("a", {}), b = parameter("b", {});
  Optimizer<Descent> optimizer({a, b}, {.max_gradient_norm = 1});
  const auto step = [&] {
    a.set_gradient(op.full({}, 3));
    b.set_gradient(op.full({}, 4));
    return optimizer.step().gradient_norm.item();
  };
  CHECK(step() == 5);
  CHECK_THAT(a.master().item(), WithinRel(-0.6, 1e-6));
  optimizer.options().max_gradient_norm = 6;
  optimizer.group<Descent>().lr = 2;
  step();
  CHECK_THAT(b.master().item(), WithinRel(-8.8, 1e-6));
}

TEST_CASE("roles pick the rule in either order, and a tied head is one parameter under AdamW") {
  DecoderConfig config = tiny_decoder;
  config.tie_embeddings = true;
  const Decoder<Cpu> model(config);
  model.parameters()[1].freeze();
  const auto state = Optimizer<AdamW, Muon>(model.parameters()).state();
  CHECK(state.contains("model.embed_tokens.weight/adamw.mean"));
  CHECK(state.contains("model.norm.weight/adamw.mean"));
  CHECK(state.contains("model.layers.1.mlp.up_proj.weight/muon.momentum"));
  CHECK(state.size() == 14 * 2 + 5 * 3);  // 14 matrices; the embedding, and the 4 gains that are not frozen
  CHECK(Optimizer<AdamW>(model.parameters()).state().size() == 19 * 3);
  CHECK_THROWS_WITH(Optimizer<Muon>(model.parameters()), ContainsSubstring("model.embed_tokens.weight"));
}

struct Pair {
  void step(std::uint64_t seed, bool both = true) {
    matrix.set_gradient(normal_tensor(Op<Cpu>(), matrix.shape(), seed));
    if (both) gain.set_gradient(normal_tensor(Op<Cpu>(), gain.shape(), seed));
    optimizer.step();
  }
  Values everything() const {
    Values all = all_weights(optimizer.parameters());
    for (const auto& [name, tensor] : optimizer.state()) {
      for (const float value : tensor.to_vector()) all.push_back(value);
    }
    return all;
  }
  Parameter<Cpu> matrix = parameter("matrix", {3, 2}), gain = parameter("gain", {2}, Role::gain);
  Optimizer<Muon, AdamW> optimizer{{matrix, gain}, {}, Muon{.weight_decay = 0.1}, AdamW{.weight_decay = 0.1}};
};

TEST_CASE("a parameter with no gradient is left alone") {
  Pair pair;
  pair.step(1);
  const Values before = pair.gain.master().to_vector();
  pair.step(2, false);
  CHECK(pair.gain.master().to_vector() == before);
  CHECK(pair.optimizer.state().at("gain/adamw.steps").item() == 1);
}

TEST_CASE("a loss or gradient that is not finite changes no weight and no state") {
  const Op<Cpu> op;
  Pair pair;
  pair.step(1);
  const Values before = pair.everything();
  for (const double poison : {std::nan(""), -std::numeric_limits<double>::infinity(), 1e30}) {
    pair.matrix.set_gradient(op.full({3, 2}, 1));
    pair.gain.set_gradient(op.full({2}, poison));
    CHECK(pair.optimizer.step().applied.item() == 0);
  }
  Loss<Cpu>{op.sum(pair.matrix.value()) + std::numeric_limits<double>::infinity(), 1}.backward();
  CHECK(pair.optimizer.step().applied.item() == 0);
  CHECK(pair.everything() == before);
}

TEST_CASE("a saved state continues with the same bits") {
  const TempDir folder;
  Pair unbroken, resumed;
  for (const int step : {1, 2}) unbroken.step(step);
  unbroken.optimizer.save(folder / "state.safetensors");
  resumed.matrix.assign(unbroken.matrix.master());
  resumed.gain.assign(unbroken.gain.master());
  resumed.optimizer.load(folder / "state.safetensors");
  unbroken.step(3);
  resumed.step(3);
  CHECK(resumed.optimizer.steps() == 3);
  CHECK(resumed.everything() == unbroken.everything());
}

TEST_CASE("a state of format version 1 opens, and one that does not fit changes nothing") {
  const std::filesystem::path fixture = QUERN_SOURCE_DIR "/tests/fixtures/optimizer-v1.safetensors";
  Pair pair;
  pair.optimizer.load(fixture);
  CHECK(pair.optimizer.steps() == 7);
  CHECK(pair.everything() == Values{0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 6, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13});

  Optimizer<Muon, AdamW> wider({parameter("matrix", {3, 4}), parameter("gain", {2}, Role::gain)});
  CHECK_THROWS_WITH(wider.load(fixture), ContainsSubstring("matrix/muon.momentum is f32[3, 2], but must be f32[3, 4]"));
  CHECK(wider.state().at("gain/adamw.mean").to_vector() == Values{0, 0});
  CHECK_THROWS_WITH(Optimizer<Muon>({pair.matrix}).load(fixture), ContainsSubstring("no state named gain/adamw.mean"));

  const TempDir folder;
  SafetensorsWriter future;
  future.set_metadata("quern_optimizer_version", "2");
  future.save(folder / "future");
  CHECK_THROWS_WITH(pair.optimizer.load(folder / "future"), ContainsSubstring("format version 2"));
}

TEST_CASE("Eigen matrices of either storage order get the same update") {
  const auto run = []<class Matrix>(Matrix weights, Role role) {
    const Op<Cpu> op;
    weights = Eigen::Map<RowMajorMatrix>(normal_values(60, 1).data(), 12, 5);
    Matrix gradient = weights;
    Optimizer<Muon, AdamW> optimizer(
        {Parameter<Cpu>("w", role, op.borrow(weights), {.gradient = op.borrow(gradient)})});
    for (const int step : {2, 3}) {
      gradient = Eigen::Map<RowMajorMatrix>(normal_values(60, step).data(), 12, 5);
      optimizer.step();
    }
    const RowMajorMatrix result = weights;
    return Values(result.data(), result.data() + result.size());
  };
  for (const Role role : {Role::hidden_matrix, Role::embedding}) {
    CHECK(run(Eigen::MatrixXf(), role) == run(RowMajorMatrix(), role));
    CHECK(run(Eigen::MatrixXf(), role) != normal_values(60, 1));
  }
}

TEST_CASE("a fused weight is updated as separate matrices") {
  const Op<Cpu> op;
  const Parameter<Cpu> fused("qk", Role::hidden_matrix, op.zeros({12, 6}), {.row_blocks = {8, 4}});
  const auto q = parameter("q", {8, 6}), k = parameter("k", {4, 6});
  Optimizer<Muon> optimizer({fused, q, k});
  for (const int step : {1, 2}) {
    fused.set_gradient(normal_tensor(op, {12, 6}, step));
    q.set_gradient(op.slice(fused.gradient(), 0, 0, 8));
    k.set_gradient(op.slice(fused.gradient(), 0, 8, 4));
    optimizer.step();
  }
  CHECK(fused.master().to_vector() == all_weights<Cpu>({q, k}));
  CHECK_THROWS_WITH(Parameter<Cpu>("qk", Role::hidden_matrix, fused.master(), {.row_blocks = {8, 5}}),
                    ContainsSubstring("add up"));
}

TEST_CASE("a group that is added later brings no gradient of earlier steps") {
  const Parameter<Cpu> early = parameter("early", {}), late = parameter("late", {});
  Optimizer<Descent> optimizer({early});
  for (int step = 0; step < 4; ++step) {
    if (step == 3) optimizer.add_group(Descent{}, {late});
    (early.value() + late.value()).backward();
    optimizer.step();
  }
  CHECK((early.master().item() == -4 && late.master().item() == -1));
}

TEST_CASE("a bf16 weight moves by steps too small for bf16") {
  const Parameter<Cpu> w("w", Role::bias, Op<Cpu>().full({}, 1), {.precision = DType::bf16});
  Optimizer<AdamW> optimizer({w}, {}, AdamW{.lr = 1e-4});
  for (int step = 0; step < 100; ++step) {
    w.value().backward();
    REQUIRE(w.gradient().dtype() == DType::f32);
    optimizer.step();
  }
  CHECK_THAT(w.master().item(), WithinAbs(0.99, 100 * 0x1p-24));
  CHECK(w.value().item() == static_cast<float>(BFloat16(0.99F)));
}

TEST_CASE("a wrong set-up is refused before anything changes") {
  const auto w = parameter("w", {2, 2});
  Optimizer<Muon, AdamW> optimizer({w, w});
  CHECK(optimizer.parameters().size() == 1);
  CHECK_THROWS_WITH(optimizer.add_group(AdamW{}, {w}), ContainsSubstring("already in another group"));
  CHECK_THROWS_WITH(optimizer.add_group(AdamW{}, {parameter("w", {1})}),
                    ContainsSubstring("two parameters are named w"));
  CHECK_THROWS_WITH(optimizer.add_group(AdamW{}, {{"head", Role::head, w.master()}}),
                    ContainsSubstring("the same tensor"));
  CHECK_THROWS_WITH(optimizer.add_group(Muon{}, {parameter("v", {4})}),
                    ContainsSubstring("updates matrices, but v is f32[4]"));
  w.set_gradient(Op<Cpu>().full({2, 2}, 1));
  optimizer.group<AdamW>().betas[1] = 1;
  CHECK_THROWS_WITH(optimizer.step(), ContainsSubstring("adamw: each beta must be from 0 to below 1"));
  CHECK(w.master().to_vector() == Values(4));
}

}  // namespace quern::test::optimizer
