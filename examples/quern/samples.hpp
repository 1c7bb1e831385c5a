// Having a model that trains continue the start of one of its sequences.
#pragma once

#include <algorithm>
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
  Index lead = 1;  ///< how many of the tokens that are trained on belong to the prompt, with the one before them
};

struct SampledText {
  std::string prompt, text;
};

/// For a conversation, the prompt ends where its first reply begins.
inline SampledText draw_sample(const quern::Decoder<Backend>& model, const quern::AnySampleSource& source,
                               const Sampling& sampling) {
  const quern::Sample sample = source.sample(0);
  const auto first = std::ranges::find_if(sample.labels, [](auto id) { return id != quern::ignored_label; });
  const Index length = std::min<Index>(first - sample.labels.begin() + sampling.lead, std::ssize(sample.inputs));
  const std::span<const quern::TokenId> prompt = std::span(sample.inputs).first(length);
  const Index context = std::min(model.context(), length + std::min(sampling.options.max_tokens, model.context()));
  quern::Generator generator(model, sampling.tokenizer, {.context = context});
  const Index shown = std::min<Index>(length, 128);
  return {(shown < length ? "... " : "") + sampling.tokenizer.decode(prompt.last(shown)),
          generator.generate(prompt.last(std::min(length, context)), sampling.options).text};
}

}  // namespace program
