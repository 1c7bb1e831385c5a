// Trains and optimizes on what test_training.py hands it, and hands the results back. Both go as safetensors files.
#include <iostream>
#include <string>

#include "quern/backend/cpu.hpp"
#include "quern/models/hugging_face.hpp"
#include "quern/optim/optimizer.hpp"

namespace {

using namespace quern;

/// The input's metadata holds the hyperparameters.
struct Job {
  double number(const std::string& key) const { return std::stod(input.metadata().at(key)); }
  Tensor<Cpu> tensor(const std::string& name) const { return detail::upload_stored(op, input.tensor(name)); }
  Tensor<Cpu> at_step(const std::string& name, Index step) const {
    const Tensor<Cpu> all = tensor(name);
    return op.reshape(op.slice(all, 0, step, 1), all.shape().without(0));
  }
  void put(const std::string& name, const Tensor<Cpu>& value) {
    detail::add_tensor(output, name, op.cast(value.detached(), DType::f32));
  }

  SafetensorsReader input;
  SafetensorsWriter output{};
  Op<Cpu> op{};
};

/// Steps every NAME.initial through NAME.gradients, all in one group.
template <UpdateRule<Cpu> Rule>
void optimize(Job& job, const Rule& rule) {
  std::vector<Parameter<Cpu>> parameters;
  for (const std::string& name : job.input.names()) {
    if (name.ends_with(".initial"))
      parameters.emplace_back(name.substr(0, name.rfind('.')), Role::hidden_matrix, job.tensor(name));
  }
  Optimizer<Rule> optimizer(parameters, {}, rule);
  for (Index step = 0; step < job.input.tensor(parameters.at(0).name() + ".gradients").shape[0]; ++step) {
    for (const auto& parameter : parameters) parameter.set_gradient(job.at_step(parameter.name() + ".gradients", step));
    optimizer.step();
    for (const auto& parameter : parameters)
      job.put(parameter.name() + ".after." + std::to_string(step), parameter.master());
  }
}

/// Trains a model on the batches [steps, rows, length], and gives the losses, the norms and the first gradients.
template <OptimizerPart... Rules>
void train_model(Job& job, const std::string& folder, const Rules&... rules) {
  const auto model = load_pretrained<Cpu>(folder, {.int8_training = job.input.metadata().contains("int8")});
  const Shape shape = job.input.tensor("inputs").shape;
  Optimizer<Rules...> optimizer(model.parameters(), {job.number("clip"), linear_schedule({shape[0], 2})}, rules...);
  for (Index step = 0; step < shape[0]; ++step) {
    const auto ids = [&](const char* name) { return job.at_step(name, step).to_vector<TokenId>(); };
    model.loss(Batch{shape[1], shape[2], ids("inputs"), ids("labels")}).backward();
    for (const auto& parameter : model.parameters()) {
      if (step == 0) job.put("gradient." + parameter.name(), parameter.gradient());
    }
    const auto result = optimizer.step();
    job.put("loss." + std::to_string(step), result.loss);
    job.put("norm." + std::to_string(step), result.gradient_norm);
  }
}

/// The first row's logits and, given labels, the loss and its gradients. The model and any adapter are saved again.
void run_model(Job& job, const std::string& folder) {
  const std::filesystem::path adapter_folder = job.input.metadata().at("adapter");
  const std::filesystem::path saved = job.input.metadata().at("saved");
  auto model = load_pretrained<Cpu>(folder, {.frozen = !adapter_folder.empty(),
                                             .int8_activations = !job.input.metadata().contains("float_activations")});
  const auto adapter = adapter_folder.empty() ? Adapter<Cpu>() : load_adapter(model, adapter_folder);
  model.attach(adapter);
  job.put("logits", model.logits(job.at_step("inputs", 0).to_vector<TokenId>()));
  if (!job.input.contains("labels")) return;

  const Shape shape = job.input.tensor("inputs").shape;
  const auto ids = [&](const char* name) { return job.tensor(name).to_vector<TokenId>(); };
  const Loss<Cpu> loss = model.loss(Batch{shape[0], shape[1], ids("inputs"), ids("labels")});
  loss.backward();
  job.put("loss", loss.sum);
  if (job.input.metadata().contains("terms")) job.put("term." + loss.terms.at(0).name, loss.terms.at(0).sum);
  for (const auto& parameter : model.parameters()) {
    if (!parameter.frozen()) job.put("gradient." + parameter.name(), parameter.gradient());
  }
  save_pretrained(model, saved);
  if (model.has_adapter()) save_adapter(adapter, saved / "adapter", *model.source());
}

/// Saves a model without its source, so that config.json is written from the DecoderConfig alone.
void rebuild_model(const Job& job, const std::string& folder) {
  const auto loaded = load_pretrained<Cpu>(folder);
  const Decoder<Cpu> model(loaded.config());
  for (std::size_t i = 0; i < model.parameters().size(); ++i)
    model.parameters()[i].assign(loaded.parameters()[i].master());
  save_pretrained(model, job.input.metadata().at("saved"));
}

void run_rule(Job& job, const std::string& rule, const std::string& model) {
  const AdamW adamw{.lr = job.number("lr"), .weight_decay = job.number("weight_decay")};
  if (!model.empty() && rule == "adamw") {
    train_model(job, model, adamw);
  } else if (!model.empty()) {
    train_model(job, model, Muon{.weight_decay = adamw.weight_decay}, adamw);
  } else if (rule == "adamw") {
    optimize(job, adamw);
  } else if (rule == "pytorch-muon") {
    Muon preset = Muon::pytorch();
    preset.lr = adamw.lr;
    optimize(job, preset);
  } else {
    optimize(job, Muon{adamw.lr, job.number("momentum"), static_cast<int>(job.number("ns_steps")), job.number("beta2"),
                       adamw.weight_decay});
  }
}

}  // namespace

int main(int argc, char** argv) try {
  detail::require(argc == 4 || argc == 5,
                  "usage: training_driver adamw|muon|pytorch-muon|model|rebuild INPUT OUTPUT [MODEL]");
  const std::string task = argv[1], model = argc == 5 ? argv[4] : "";
  Job job{SafetensorsReader(argv[2])};
  if (task == "model") {
    run_model(job, model);
  } else if (task == "rebuild") {
    rebuild_model(job, model);
  } else {
    run_rule(job, task, model);
  }
  job.output.save(argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
