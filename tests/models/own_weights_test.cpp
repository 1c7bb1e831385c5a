#include "quern/models/own_weights.hpp"

#include "quern/models/hugging_face.hpp"
#include "quern/optim/optimizer.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"

namespace quern::test::own_weights {

class Bigrams : public Module<Cpu> {
 public:
  explicit Bigrams(std::uint64_t seed = 0, Index width = 64, const std::string& layer = "mix",
                   DType precision = DType::f32)
      : Module({.seed = seed, .precision = precision}),
        embedding_(make().matrix("embedding", Role::embedding, {vocab(), width}, {.deviation = 1})),
        mix_(make(), layer, width, width, {.bias = true}) {}

  static Index vocab() { return 11; }
  Loss<Cpu> loss(const Batch& batch) const {
    const auto upload = [](const std::vector<TokenId>& ids) { return Op<Cpu>().upload(ids, {std::ssize(ids)}); };
    return {cross_entropy(embedding_, mix_(embedding_.rows(upload(batch.inputs))), upload(batch.labels)),
            batch.supervised()};
  }

 private:
  WeightMatrix<Cpu> embedding_;
  Linear<Cpu> mix_;
};

const Batch batch = random_batch(2, 8, 11);

template <Model M>
double loss_of(const M& model) {
  return model.loss(batch).sum.item();
}

template <Model M>
void take_a_step(const M& model) {
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.05});
  model.loss(batch).backward();
  optimizer.step();
}

TEST_CASE("a model of one's own is saved and loaded, wholly or not at all") {
  const TempDir folder;
  const auto path = folder / "model.safetensors";
  const Bigrams model(1), other(2), narrow(2, 8), renamed(2, 64, "other");
  save_weights(model, path);
  CHECK(SafetensorsReader(path).names().size() == 3);
  load_weights(other, path);
  CHECK(loss_of(other) == loss_of(model));

  const double before = loss_of(renamed);
  CHECK_THROWS_WITH(load_weights(renamed, path),
                    ContainsSubstring("model.safetensors has no weights for other.weight"));
  CHECK(loss_of(renamed) == before);
  CHECK_THROWS_WITH(load_weights(narrow, path), ContainsSubstring("f32[11, 64] for embedding.weight"));
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  CHECK_THROWS_WITH(load_weights(other, path), ContainsSubstring("model.safetensors"));
}

TEST_CASE("saved weights hold what a quantized and adapted model computes") {
  const TempDir folder;
  Bigrams model(1);
  model.apply_quantization({});
  model.add_adapter({.rank = 2});
  take_a_step(model);
  save_weights(model, folder / "merged");
  const Bigrams plain(2);
  load_weights(plain, folder / "merged");
  CHECK((plain.find_matrix("mix")->dense().to_vector() == model.find_matrix("mix")->dense().to_vector()));
  CHECK((plain.find_matrix("mix")->dense().to_vector() != Bigrams(1).find_matrix("mix")->dense().to_vector()));
}

TEST_CASE("a frozen copy does not train, and stays as it is when the model does") {
  const auto check = [](const auto& model) {
    take_a_step(model);
    const auto copy = frozen_copy(model);
    const double before = loss_of(model);
    CHECK_FALSE(copy.loss(batch).sum.is_tracked());
    take_a_step(model);
    CHECK(loss_of(model) != before);
    CHECK(loss_of(copy) == before);
  };
  check(Bigrams(1));
  check(Decoder<Cpu>(tiny_decoder));
  const Bigrams model;
  CHECK_THROWS_WITH(frozen_copy(model, model), ContainsSubstring("the twin shares"));
  CHECK_THROWS_WITH(frozen_copy(Bigrams(0, 64, "mix", DType::bf16)), ContainsSubstring("computes in bf16"));
}

TEST_CASE("a frozen copy of a loaded decoder stops where that does") {
  const TempDir folder;
  save_pretrained(Decoder<Cpu>(tiny_decoder), folder / "model", std::nullopt, {.stop_ids = {7}});
  const auto copy = frozen_copy(load_pretrained<Cpu>(folder / "model"));
  CHECK(std::ranges::equal(copy.stop_ids(), std::array{7}));
}

}  // namespace quern::test::own_weights
