// Having a model that trains continue the start of one of its sequences.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "compute.hpp"
#include "quern/data/sources/any_sample_source.hpp"
#include "quern/infer/generator.hpp"
#include "quern/models/decoder.hpp"

namespace program {

struct Sampling {
  quern::Tokenizer tokenizer;
  quern::GenerateOptions options{};
  std::function<std::vector<quern::TokenId>()> prompt{};
};

struct SampledText {
  std::string prompt, text;
};

/// It ends `lead` tokens into the part that is trained on, counting the one before that part. For a conversation, 1
/// ends it where the first reply begins.
inline std::vector<quern::TokenId> prompt_in(const quern::Sample& sample, Index lead = 1) {
  const auto first = std::ranges::find_if(sample.labels, [](auto id) { return id != quern::ignored_label; });
  const Index length = std::min<Index>(first - sample.labels.begin() + lead, std::ssize(sample.inputs));
  return {sample.inputs.begin(), sample.inputs.begin() + length};
}

inline SampledText draw_sample(const quern::Decoder<Backend>& model, const Sampling& sampling) {
  const std::vector<quern::TokenId> ids = sampling.prompt();
  const std::span prompt(ids);
  const Index length = std::ssize(ids);
  const Index context = std::min(model.context(), length + std::min(sampling.options.max_tokens, model.context()));
  quern::Generator generator(model, sampling.tokenizer, {.context = context});
  const Index shown = std::min<Index>(length, 128);
  return {(shown < length ? "... " : "") + sampling.tokenizer.decode(prompt.last(shown)),
          generator.generate(prompt.last(std::min(length, context)), sampling.options).text};
}

}  // namespace program
