// An objective of your own: learn some sentences, and unlearn others. It gets micro-batches, several ranks,
// checkpoints and a curve for each measure from the loop.
#include <iostream>
#include <quern/quern.hpp>

using namespace quern;

struct Rated {
  Sample sample;
  bool is_good;
};

/// Unlikelihood training: -log p for each token of a good sentence, and -log(1 - p) for each of a bad one.
struct Unlikelihood {
  std::vector<Rated> sentences;

  Index size() const { return std::ssize(sentences); }

  std::pair<std::vector<Sample>, std::vector<float>> batch(const Examples& examples) const {
    std::vector<Sample> samples;
    std::vector<float> is_good;  // for each label
    for (const Index number : examples.numbers) {
      samples.push_back(sentences[number].sample);
      is_good.insert(is_good.end(), supervised(samples.back()), sentences[number].is_good ? 1 : 0);
    }
    return {samples, is_good};
  }

  static Loss<Cpu> loss(const Decoder<Cpu>& model, const std::pair<std::vector<Sample>, std::vector<float>>& batch) {
    const Op op(model.backend());
    const auto& [samples, flags] = batch;
    const Tensor<Cpu> log_p = score_labels(model, samples), is_good = op.upload(flags, log_p.shape());
    const Tensor<Cpu> log_not_p = op.log(op.maximum(op.negate(op.expm1(log_p)), 1e-6));
    const Index bad = std::ranges::count(flags, 0);
    return {.sum = op.negate(op.sum(op.select(is_good, log_p, log_not_p))),
            .count = std::ssize(flags),
            .measures = {{"bad_probability", op.sum(op.select(is_good, 0, op.exp(log_p))), bad}}};
  }
};

int main() try {
  const Tokenizer bytes = Tokenizer::bytes();
  const auto rated = [&](const char* reply, bool is_good) {
    return Rated{reply_sample(bytes.encode("a quern grinds "), bytes.encode(reply)), is_good};
  };
  const Unlikelihood objective{{rated("corn", true), rated("rocks", false)}};

  const Decoder<Cpu> model({.vocab = 256, .layers = 1, .width = 32});
  Optimizer<AdamW> optimizer(model.parameters(), {}, AdamW{.lr = 0.01});
  const StepMetrics last = train(model, optimizer, objective, {.steps = 60, .batch_size = 2});
  std::cout << "a quern grinds "
            << Generator(model, bytes).generate("a quern grinds ", {.max_tokens = 4, .temperature = 0}).text
            << "\nthe bad tokens' probability: " << last.measures.at("bad_probability") << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
