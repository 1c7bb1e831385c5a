// The tokenizer, and the training and validation data, of quern train.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "data_files.hpp"
#include "quern/models/model_source.hpp"
#include "train_flags.hpp"

namespace program::train {

struct Data {
  std::optional<quern::Tokenizer> tokenizer;
  Index vocab;
  quern::AnySequenceSource training, validation;
  std::vector<quern::TokenId> stop_ids;  // what ends the documents, which need not be the tokenizer's end of text
};

inline Data open_data(const Flags& flags, const std::optional<quern::ModelSource>& base,
                      const quern::InputOptions& inputs) {
  using quern::detail::require;
  const CorpusFlags& corpus = flags.corpus;
  corpus.require_one();
  require(corpus.field.empty() || corpus.data.empty(), "--field is for --text; shards have no columns");
  const quern::Dataset shards = corpus.data.empty() ? quern::Dataset{} : corpus.find(corpus.data, inputs);
  const bool inherits = base && base->tokenizer_files.contains("tokenizer.json");
  require(!inherits || flags.tokenizer.empty(), flags.init_from, " has its own tokenizer; leave out --tokenizer");
  require(!base || inherits || !flags.tokenizer.empty() || !corpus.data.empty(), flags.init_from,
          " has no tokenizer.json; name its tokenizer with --tokenizer");
  const std::string name = inherits                      ? flags.init_from
                           : !flags.tokenizer.empty()    ? flags.tokenizer
                           : !corpus.data.empty()        ? shards.tokenizer.value_or("").string()
                           : flags.teacher.model.empty() ? "bytes"
                                                         : flags.teacher.tokenizer_path();
  std::optional<quern::Tokenizer> tokenizer;
  if (!name.empty()) tokenizer = name == "bytes" ? quern::Tokenizer::bytes() : quern::Tokenizer::load(name);
  if (inherits || !flags.tokenizer.empty()) require_same_tokenizer(shards, *tokenizer, name);

  const Index rows = base ? base->config.vocab : flags.model.vocab;
  Index ids = tokenizer ? tokenizer->vocab() : rows;
  if (base && tokenizer && tokenizer->text_vocab() <= rows) ids = std::min(ids, rows);
  if (ids == 0) static_cast<void>(quern::PreadShards(shards.shards, shards.dtype));  // They may be no shards at all.
  require(ids > 0, "these shards do not say what their vocabulary is; give --vocab or --tokenizer, or --text for text");
  require(rows == 0 || rows >= ids, base ? "the model's vocabulary of " : "--vocab ", rows,
          " is smaller than the tokenizer, which has ", ids, " ids");
  const Index vocab = std::max(ids, rows);
  const auto options = corpus.options(flags.run.seq, ids, tokenizer);
  const auto all =
      corpus.data.empty() ? corpus.open_text(*tokenizer, options, inputs) : corpus.open_shards(shards, options);
  std::vector<quern::TokenId> stop_ids;
  if (shards.end_of_text) stop_ids.push_back(*shards.end_of_text);
  if (flags.val_data.empty()) {
    const auto split = quern::split_validation(all, flags.run.val_fraction);
    return {tokenizer, vocab, split.training, split.validation, stop_ids};
  }
  const quern::Dataset held_out = corpus.find(flags.val_data, inputs);
  if (tokenizer) require_same_tokenizer(held_out, *tokenizer, name);
  warn_of_leak(shards.shards, held_out.shards);
  return {tokenizer, vocab, all, corpus.open_shards(held_out, options), stop_ids};
}

}  // namespace program::train
