// Mistakes whose compiler messages must name the cause. .ci/downstream compiles each, and reads the message.
#include <quern/backend/reference.hpp>
#include <quern/optim/optimizer.hpp>

using quern::Reference;

#ifdef TWO_AXES
quern::Tensor<Reference> total(const quern::Tensor<Reference>& x) { return quern::Op(x.backend()).sum(x, {0, 1}); }
#endif

#ifdef NO_CHECK
struct Rule : quern::AdamW {
  void check() const = delete;
};
static_assert(sizeof(quern::Optimizer<Rule, Reference>) > 0);
#endif

#ifdef NO_CONCAT
struct Partial : quern::HostBackend {
  static constexpr std::string_view name = "partial";
  static bool supports(quern::DType dtype);
  template <quern::Kernel K>
    requires(K::name != "concat")
  static void run(const K& work);
};
static_assert(sizeof(quern::Op<Partial>) > 0);
#endif
