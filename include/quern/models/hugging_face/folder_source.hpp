// A Hugging Face folder, opened: its settings, and its tensors by the names that a Decoder gives them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "quern/models/hugging_face/finite_weights.hpp"
#include "quern/models/hugging_face/model_files.hpp"
#include "quern/models/hugging_face/read_config.hpp"
#include "quern/models/hugging_face/tensor_spelling.hpp"
#include "quern/models/source_identity.hpp"
#include "quern/models/weight_source.hpp"
#include "quern/nn/stored_tensors.hpp"

namespace quern::detail {

/// Says what else a path is, if it has no config.json.
inline std::string find_config(const std::filesystem::path& folder) {
  const std::string name = folder.string();
  const std::filesystem::path run = folder.filename() == "model" ? folder.parent_path() : folder;
  const bool is_unfinished =
      path_exists(run / "checkpoints") && !path_exists(run / "model") && !path_exists(run / "adapter");
  require(path_exists(folder / "config.json") || !(is_unfinished || path_exists(folder / "checkpoint.json")), name,
          " is of a run that has not written its model; repeat its command with `resume`, and with `steps` at the "
          "steps taken to end it there");
  require(
      is_folder(folder), name, " is not a folder; a model is a folder with a config.json, or a GGUF file",
      path_exists(folder) ? "" : ". One from the Hugging Face hub must be downloaded first, with `pull` OWNER/NAME");
  if (!path_exists(folder / "config.json")) {
    require(!path_exists(folder / "model/config.json"), name, " holds a training run; its model is ",
            (folder / "model").string());
    require(!path_exists(folder / "adapter_config.json"), name,
            " holds an adapter; give it with `load_adapter`, and its base as the model");
    for (const std::filesystem::path& file : list_folder(folder))
      require(file.extension() != ".gguf", name, " has no config.json; name a GGUF file itself, such as ",
              file.string());
  }
  return (folder / "config.json").string();
}

inline QuantizationFormat read_quantization(const JsonField& field) {
  require_setting(field["mode"], "affine");
  const QuantizationFormat options{field["bits"].number(), field["group_size"].number(), QuantizationScheme::affine};
  if (options.bits != 4 && options.bits != 8) refuse_setting(field["bits"]);
  if (options.group != 32 && options.group != 64 && options.group != 128) refuse_setting(field["group_size"]);
  return options;
}

/// All of a ModelSource that needs no weights.
inline ModelSource read_folder_settings(const std::filesystem::path& folder) {
  const std::string config_file = find_config(folder);
  ModelSource source{.folder = std::filesystem::absolute(folder), .config_json = read_settings_text(config_file)};
  const Json whole = parse_json(source.config_json, config_file), half = text_half_of({whole, config_file});
  source.is_text_half = !half.is_null();
  if (source.is_text_half) source.config_json = print_json(half);
  const JsonField root =
      source.is_text_half ? JsonField(half, config_file, "text_config") : JsonField(whole, config_file);
  source.config = read_hugging_face_config(root);
  if (root["quantization"].is_null()) {
    require_setting(root["quantization_config"], nullptr);
  } else {
    source.quantization = read_quantization(root["quantization"]);
  }
  source.stop_ids = token_ids(root["eos_token_id"]);
  if (const std::string file = folder / "generation_config.json"; path_exists(file)) {
    source.generation_config_json = read_settings_text(file);
    const Json generation = parse_json(source.generation_config_json, file);
    if (const JsonField ids = JsonField(generation, file)["eos_token_id"]; !ids.is_null())
      source.stop_ids = token_ids(ids);
  }
  for (const std::filesystem::path& path : tokenizer_files_in(folder)) {
    const InputFile file = InputFile::seekable(path);
    check_json_size(file.size(), path.string());
    source.tokenizer_files.emplace(path.lexically_relative(folder), MappedFile::copy_of(file));
  }
  return source;
}

class FolderSource final : public WeightSource {
 public:
  /// The settings come before the weights are opened, so that a model of another kind is refused as such.
  explicit FolderSource(const std::filesystem::path& folder)
      : FolderSource(read_folder_settings(folder), folder, false) {
    // As in transformers, a head that differs from the embedding is kept, whatever config.json says.
    const std::string head = spelling_.name(head_ + ".weight");
    if (files_.contains(head) && !head_is_embedding_ && !is_tied_copy(head)) source_.config.tie_embeddings = false;
    const std::string sample = files_.contains(stored_name(embedding_ + ".scales")) ? ".scales" : ".weight";
    const DType dtype =
        stored_dtype(first_vector_.empty() || sample == ".weight" ? embedding_ + sample : first_vector_);
    source_.dtype = dtype == DType::bf16 || dtype == DType::f16 ? dtype : DType::f32;
    source_.fingerprint = fingerprint();
    for (const SafetensorsReader& file : files_.files()) {
      for (const auto& [name, entry] : file.entries())
        source_.has_draft_layers = source_.has_draft_layers || is_draft_layer(name);
    }
  }

  explicit FolderSource(const ModelSource& source) : FolderSource(source, source.folder, true) {
    require_unchanged(source, fingerprint() == source.fingerprint);
  }

  const ModelSource& source() const override { return source_; }

  Form form_of(const TensorSpec& tensor) const override {
    const bool has_scales =
        tensor.is_matrix() && files_.contains(stored_name(folder_parts(tensor, layout_of(tensor))[0].name + ".scales"));
    return has_scales ? Form::groups : Form::floats;
  }

  void read(const TensorSpec& tensor, const std::function<void(const StoredWeights&)>& use) override {
    StoredWeights stored{.transposed = spelling_.transposes(tensor)};
    if (form_of(tensor) == Form::groups) {
      stored = take_groups(tensor);
    } else if (tensor.groups > 1) {
      stored.values = take_parts(tensor, suffix_of_floats(tensor, layout_of(tensor)), DType::f32, tensor.columns);
    } else if (tensor.is_filter()) {
      stored.values = take(tensor.name, DType::f32, tensor.shape().inserting(has_mlx_filters_ ? 2 : 1, 1));
      stored.values.shape = tensor.shape();
    } else {
      stored.values =
          take(tensor.name, DType::f32, stored.transposed ? Shape{tensor.columns, tensor.rows} : tensor.shape());
      if (has_mlx_filters_ && tensor.is_gain_minus_one) stored.offset = -1;
    }
    use(stored);
    for (const std::span<const std::byte> bytes : std::exchange(in_use_, {})) release_pages(bytes);
    joined_.clear();
  }

  std::string finish() override {
    for (const SafetensorsReader& file : files_.files()) {
      file.require_unchanged();
      for (const auto& [name, entry] : file.entries()) {
        if (taken_.contains(name) || is_computed_buffer(name) || is_tied_copy(name) || is_left_out(name)) continue;
        fail(file.path().string(), ": tensor ", name, " has no place in the model that config.json describes");
      }
    }
    return taken_.verified_checksum(source_);
  }

 private:
  FolderSource(ModelSource source, const std::filesystem::path& folder, bool keeps_checksums)
      : source_(std::move(source)),
        config_file_((folder / "config.json").string()),
        settings_(parse_json(source_.config_json, config_file_)),
        files_(folder),
        spelling_(source_.config.architecture()),
        taken_(keeps_checksums) {
    const std::vector<TensorSpec> tensors = source_.config.architecture().tensors();
    embedding_ = tensors.front().layer();
    if (const auto vector = std::ranges::find(tensors, 0, &TensorSpec::columns); vector != tensors.end())
      first_vector_ = vector->name;
    find_spelling(std::ranges::find(tensors, Role::hidden_matrix, &TensorSpec::role)->name);
    for (const TensorSpec& tensor : source_.config.architecture().unused_tensors())
      unused_.insert(spelling_.name(tensor.layer()));
    const auto filter = std::ranges::find_if(tensors, &TensorSpec::is_filter);
    if (filter != tensors.end() && filter->columns > 1) {
      const std::string name = spelling_.name(filter->name);
      has_mlx_filters_ =
          files_.contains(name) && files_.file_of(name).tensor(name).shape == filter->shape().inserting(2, 1);
    }
    // Some writers keep the head's copy of a tied matrix, and drop the embedding's.
    head_is_embedding_ = source_.config.tie_embeddings && !files_.contains(spelling_.name(embedding_ + ".weight")) &&
                         files_.contains(spelling_.name(head_ + ".weight"));
  }

  void find_spelling(const std::string& sample) {
    for (const char* prefix : {"", TensorSpelling::mlx_prefix, "language_model.model.", "model.language_model."}) {
      if (!files_.contains(spelling_.name(sample)) && files_.contains(prefix + sample.substr(spelling_.usual.size())))
        spelling_.prefix = prefix;
    }
    if (spelling_.prefix.starts_with("language_model.")) spelling_.head_prefix = "language_model.";
  }

  std::string stored_name(const std::string& name) const {
    const bool swapped = head_is_embedding_ && name.starts_with(embedding_ + ".");
    return spelling_.name(swapped ? head_ + name.substr(embedding_.size()) : name);
  }

  DType stored_dtype(const std::string& name) const {
    const std::string stored = stored_name(name);
    return files_.file_of(stored).tensor(stored).dtype;
  }

  /// The tensor, which must have this type, or any float type for a float, and this shape as it is stored.
  StoredTensor take(const std::string& name, DType dtype, const Shape& shape) {
    const std::string stored = stored_name(name);
    const StoredTensor tensor = find_tensor(files_.file_of(stored), stored, dtype, shape);
    require_finite(files_.file_of(stored), stored);
    taken_.add(stored, tensor.bytes);
    in_use_.push_back(tensor.bytes);
    return tensor;
  }

  ExpertsLayout layout_of(const TensorSpec& tensor) const {
    for (const ExpertsLayout layout : {ExpertsLayout::mlx, ExpertsLayout::stacked, ExpertsLayout::apart}) {
      if (files_.contains(stored_name(folder_parts(tensor, layout)[0].name + suffix_of_floats(tensor, layout))))
        return layout;
    }
    return usual_layout(tensor);
  }

  /// The tensors with this suffix in all the layers that hold a matrix, as [its rows, columns].
  StoredTensor take_parts(const TensorSpec& tensor, const char* suffix, DType dtype, Index columns) {
    const std::vector<RowPart> parts = folder_parts(tensor, layout_of(tensor));
    const StoredTensor first = take(parts[0].name + suffix, dtype, parts[0].shape(columns));
    if (parts.size() == 1) return {first.dtype, {tensor.rows, columns}, first.bytes};
    // All are checked first, since the sizes in config.json may be absurd.
    std::vector<StoredTensor> stored{first};
    for (const RowPart& part : std::span(parts).subspan(1)) {
      require(stored.emplace_back(take(part.name + suffix, dtype, part.shape(columns))).dtype == first.dtype,
              source_.folder.string(), ": ", part.name, " and ", parts[0].name, " must be of one type");
    }
    std::vector<std::byte>& whole = joined_.emplace_back();
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i].paste_into(whole, tensor.rows, stored[i].bytes);
    return {first.dtype, {tensor.rows, columns}, whole};
  }

  /// MLX packs neighbours from the low bits of little-endian words, so its bytes are ours. config.json may give each
  /// layer its own bits and group.
  StoredWeights take_groups(const TensorSpec& tensor) {
    const std::string layer = folder_parts(tensor, layout_of(tensor))[0].name;
    require(source_.quantization.has_value(), config_file_, " has no quantization entry, but ", layer, " has scales");
    const JsonField own = JsonField(settings_, config_file_)["quantization"][spelling_.name(layer)];
    const QuantizationFormat format =
        own.json().is_object() ? read_quantization(own) : source_.quantization.value_or(QuantizationFormat{});
    check_groups_divide(message(source_.folder.string(), ": ", layer), tensor.rows, tensor.columns, format.group);
    const StoredTensor words = take_parts(tensor, ".weight", DType::u32, tensor.columns * format.bits / 32);
    return {.values = {DType::u8, {tensor.rows, tensor.columns * format.bits / 8}, words.bytes},
            .scales = take_parts(tensor, ".scales", DType::f32, tensor.columns / format.group),
            .offsets = take_parts(tensor, ".biases", DType::f32, tensor.columns / format.group),
            .groups = format};
  }

  /// Masks and frequencies, which older versions of transformers saved.
  static bool is_computed_buffer(const std::string& name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with("rotary_emb.inv_freq");
  }

  static bool is_draft_layer(const std::string& name) {
    return name.starts_with("mtp.") || name.find(".mtp.") != std::string::npos;
  }

  bool is_left_out(const std::string& name) const {
    return (source_.is_text_half && is_for_other_senses(name)) || is_draft_layer(name) ||
           unused_.contains(name.substr(0, name.rfind('.')));
  }

  bool is_tied_copy(const std::string& name) const {
    if (!source_.config.tie_embeddings || !name.starts_with(spelling_.name(head_) + ".")) return false;
    const std::string original = spelling_.name(embedding_ + name.substr(name.rfind('.')));
    if (!files_.contains(original)) return false;
    const auto bytes_of = [&](const std::string& stored) { return files_.file_of(stored).entries().at(stored).bytes; };
    const bool is_same = as_text(bytes_of(name)) == as_text(bytes_of(original));
    for (const std::string& stored : {name, original}) release_pages(bytes_of(stored));
    return is_same;
  }

  std::string fingerprint() const { return fingerprint_of(source_.config, files_.files()); }

  ModelSource source_;
  std::string config_file_;
  Json settings_;
  WeightFiles files_;
  TensorSpelling spelling_;
  TakenTensors taken_;
  std::string embedding_, head_{Architecture::head_name};
  std::string first_vector_;  // It shows the type of a quantized model's floats.
  bool head_is_embedding_ = false;
  bool has_mlx_filters_ = false;  // MLX's converter turns them, and then adds the 1 to each gain too.
  std::set<std::string> unused_;  // layers
  // What the tensor that is being read lies in.
  std::vector<std::span<const std::byte>> in_use_;
  std::vector<std::vector<std::byte>> joined_;
};

}  // namespace quern::detail
