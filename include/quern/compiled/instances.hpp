// The templates that quern::compiled holds for Cpu. A compiler instantiates the members that are defined inside a class
// all the same, so those of these classes that are costly to compile are defined after it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quern/backend/cpu.hpp"
#include "quern/infer/readers.hpp"
#include "quern/models/convert.hpp"
#include "quern/models/hugging_face.hpp"
#include "quern/optim/optimizer.hpp"

#ifndef QUERN_INSTANCE  // instances.cpp makes them definitions
#define QUERN_INSTANCE extern template
#endif

namespace quern {

QUERN_INSTANCE class Module<Cpu>;
QUERN_INSTANCE class Decoder<Cpu>;
QUERN_INSTANCE Tensor<Cpu> cross_entropy(const WeightMatrix<Cpu>&, const Tensor<Cpu>&, const Tensor<Cpu>&, double);
QUERN_INSTANCE void quantize(Decoder<Cpu>&, const QuantizeOptions&);

QUERN_INSTANCE Decoder<Cpu> load_pretrained(const std::filesystem::path&, const LoadOptions&, Cpu&);
QUERN_INSTANCE void save_pretrained(const Decoder<Cpu>&, const std::filesystem::path&, const std::optional<Tokenizer>&,
                                    const SaveOptions&);
QUERN_INSTANCE Decoder<Cpu> load_from_source(const ModelSource&, const LoadOptions&, Cpu&);
QUERN_INSTANCE void save_pretrained(const Decoder<Cpu>&, const std::filesystem::path&, const std::optional<Tokenizer>&);
QUERN_INSTANCE void save_adapter(const Adapter<Cpu>&, const std::filesystem::path&, const std::string&);
QUERN_INSTANCE void save_gguf(const Decoder<Cpu>&, const std::filesystem::path&, const std::optional<Tokenizer>&,
                              const GgufOptions&);
QUERN_INSTANCE ConvertResult convert(const ConvertOptions&, Cpu&);

namespace detail {

QUERN_INSTANCE Adapter<Cpu> read_adapter(const Module<Cpu>&, const std::filesystem::path&,
                                         const std::vector<TensorSpec>&);
QUERN_INSTANCE class Group<Cpu, Muon>;
QUERN_INSTANCE class Group<Cpu, AdamW>;
QUERN_INSTANCE StepSums<Cpu> sum_step(const Op<Cpu>&, const std::vector<Parameter<Cpu>>&,
                                      const std::vector<Tensor<Cpu>>&);
QUERN_INSTANCE StepPlan<Cpu> plan_step(const Op<Cpu>&, const StepSums<Cpu>&, double, double);
QUERN_INSTANCE std::unique_ptr<Reader> make_reader(const Decoder<Cpu>&, std::optional<DType>, Index);

}  // namespace detail
}  // namespace quern
