// The models that a server offers, by name. Adapters share their base's weights.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "quern/infer/generator.hpp"
#include "quern/nn/module.hpp"
#include "quern/text/chat_format.hpp"

namespace quern {

/// A model that takes adapters, and whose copies share its weights.
template <class M>
concept AdaptableModel = GenerativeModel<M> && std::derived_from<M, Module<BackendOf<M>>> && std::copy_constructible<M>;

namespace detail::serve {

/// Only the engine's thread uses `generator` and `activate`. Any thread may read the rest.
struct ServedModel {
  std::string name;
  ChatFormat format;
  Index context;
  std::vector<TokenId> stop_ids;
  std::function<void()> activate;  ///< is called before each step, and keeps the generator's model alive
  std::unique_ptr<Generator> generator;
};

/// A model as it is with one adapter. Its cache is only ever used with that adapter attached, so other adapters'
/// turns do not make it stale.
template <AdaptableModel M>
class WithAdapter : public M {
 public:
  WithAdapter(const M& model, Adapter<BackendOf<M>> adapter) : M(model), own_adapter_(std::move(adapter)) {}

  static std::uint64_t revision() { return 0; }

  void activate() {
    if (attached_at_ == M::revision()) return;
    this->attach(own_adapter_);
    attached_at_ = M::revision();
  }

 private:
  Adapter<BackendOf<M>> own_adapter_;
  std::optional<std::uint64_t> attached_at_;
};

}  // namespace detail::serve

/// What a Server serves. Each name has its own batch and cache, and the first is for requests that name no model. The
/// models must outlive the server, and nothing else may use them while it runs.
class ModelCatalog {
 public:
  /// The model as it is now, with any adapter that is attached.
  template <GenerativeModel M>
  void add(std::string name, const M& model, ChatFormat format, const GeneratorOptions& options = {}) {
    if constexpr (AdaptableModel<M>) {
      add(std::move(name), model, model.attached_adapter(), std::move(format), options);
    } else {
      add_generator(std::move(name), model, std::move(format), options, [] {});
    }
  }
  template <GenerativeModel M>
  void add(std::string, const M&&, ChatFormat, const GeneratorOptions& = {}) = delete;

  /// The model with this adapter in place of any other. No weights are copied.
  template <AdaptableModel M>
  void add(std::string name, const M& model, Adapter<BackendOf<M>> adapter, ChatFormat format,
           const GeneratorOptions& options = {}) {
    const Adapter<BackendOf<M>> before = model.attached_adapter();
    const auto adapted = std::make_shared<detail::serve::WithAdapter<M>>(model, std::move(adapter));
    adapted->activate();  // refuses an adapter that does not fit
    adapted->attach(before);
    add_generator(std::move(name), *adapted, std::move(format), options, [adapted] { adapted->activate(); });
  }

  /// For quern's own server. Their form may change.
  const std::vector<detail::serve::ServedModel>& models() const { return models_; }

 private:
  template <GenerativeModel M>
  void add_generator(std::string name, const M& model, ChatFormat format, const GeneratorOptions& options,
                     std::function<void()> activate) {
    detail::require(!name.empty(), "serve: a model's name is empty");
    detail::require(std::ranges::count(models_, name, &detail::serve::ServedModel::name) == 0,
                    "serve: two models have the name \"", name, '"');
    auto generator = std::make_unique<Generator>(model, format.tokenizer(), options);
    models_.push_back({std::move(name), std::move(format), generator->context(), generator->stop_ids(),
                       std::move(activate), std::move(generator)});
  }

  std::vector<detail::serve::ServedModel> models_;
};

}  // namespace quern
