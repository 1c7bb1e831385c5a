// Where a Generator gets guesses of the next few tokens, which its model then checks in a single pass.
#pragma once

#include <functional>
#include <memory>

#include "quern/infer/readers.hpp"

namespace quern {
namespace detail {

class Speculator;

}  // namespace detail

/// The default makes no guesses.
class Draft {
 public:
  /// Guesses that the text goes on as it did after the longest earlier match of its end.
  static Draft from_ngrams() {
    Draft draft;
    draft.is_on_ = true;
    return draft;
  }

  /// Guesses with a smaller model that has the same tokenizer. It must outlive the Generator.
  template <CachedModel M>
  static Draft from_model(const M& model) {
    Draft draft = from_ngrams();
    draft.make_reader_ = [&model](Index chunk) { return detail::make_reader(model, {}, chunk); };
    draft.vocab_ = model.vocab();
    draft.context_ = model.context();
    return draft;
  }
  template <CachedModel M>
  static Draft from_model(const M&&) = delete;

  explicit operator bool() const { return is_on_; }

 private:
  friend class detail::Speculator;

  bool is_on_ = false;
  std::function<std::unique_ptr<detail::Reader>(Index chunk)> make_reader_;  // empty for n-grams
  Index vocab_ = 0, context_ = 0;
};

}  // namespace quern
