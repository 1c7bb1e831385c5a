// A gated convolutional model with dropout and a penalty that is logged apart. It is trained, saved as safetensors, and
// loaded into a new model, which writes some text.
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <quern/quern.hpp>

template <quern::Backend B>
class GatedConvolution : public quern::Module<B> {
 public:
  static quern::Index vocab() { return 256; }
  quern::Loss<B> loss(const quern::Batch& batch) const {
    quern::check_batch(batch, vocab());
    const quern::Shape shape{batch.rows, batch.length};
    const auto x = states(op_.upload(batch.inputs, shape));
    return {.sum = op_.linear_cross_entropy(x, head_.value(), op_.upload(batch.labels, shape), {.cap = 15}),
            .count = batch.supervised(),
            .terms = {{.name = "activity", .sum = op_.sum(x * x) / width, .weight = 0.01}}};
  }

  static quern::Index context() { return taps; }
  quern::Tensor<B> next_logits(std::span<const quern::TokenId> ids) const {
    const auto last = op_.slice(states(op_.upload(ids, {1, std::ssize(ids)})), 1, std::ssize(ids) - 1, 1);
    return 15 * op_.tanh(op_.reshape(op_.linear(last, head_.value()), {-1}) / 15);
  }

 private:
  static constexpr quern::Index width = 32, taps = 4;

  /// Dropout is on while it trains, and off in `evaluate` and `generate`.
  quern::Tensor<B> states(const quern::Tensor<B>& ids) const {
    auto x = op_.embedding(embedding_.value(), ids);
    const auto halves = op_.split(up_(x), -1, {width, width});
    x += op_.dropout(op_.gelu_exact(halves[0]) * op_.causal_convolution(halves[1], filter_.value()), 0.1);
    return x;
  }

  quern::Op<B> op_{this->backend()};
  quern::Parameter<B> embedding_ = this->make().random("embedding", quern::Role::embedding, {vocab(), width}, 1);
  quern::Linear<B> up_{this->make(), "up", width, 2 * width};
  quern::Parameter<B> filter_ = this->make().random("filter", quern::Role::gain, {width, taps}, 0.5);
  quern::Parameter<B> head_ = this->make().random("head", quern::Role::head, {vocab(), width}, 0.02);
};

int main() try {
  const auto tokenizer = quern::Tokenizer::bytes();
  std::string text;
  for (int i = 0; i < 100; ++i) text += "a quern grinds corn into flour. ";
  const quern::TokenSource<quern::MemoryShards> tokens(tokenizer.encode(text), {.sequence_length = 23});

  const GatedConvolution<quern::Cpu> model;
  quern::Optimizer<quern::AdamW> optimizer(model.parameters(), {}, quern::AdamW{.lr = 0.02});
  const quern::StepMetrics last = quern::train(model, optimizer, tokens, {.steps = 150});

  const auto file = std::filesystem::temp_directory_path() / ("quern-" + std::to_string(getpid()) + ".safetensors");
  quern::save_weights(model, file);
  const GatedConvolution<quern::Cpu> loaded;
  quern::load_weights(loaded, file);
  std::filesystem::remove(file);

  const auto ids = quern::generate(loaded, tokenizer.encode("a qu"), {.max_tokens = 27, .temperature = 0});
  std::cout << "loss " << last.loss << ", activity " << last.terms.at("activity") << ": a qu" << tokenizer.decode(ids)
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
