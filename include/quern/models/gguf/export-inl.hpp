// The definitions for export.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "quern/core/compiled.hpp"
#include "quern/core/thread_pool.hpp"
#include "quern/models/gguf/block_encoder.hpp"
#include "quern/models/gguf/export.hpp"
#include "quern/models/gguf/general_keys.hpp"
#include "quern/models/gguf/head_order.hpp"
#include "quern/models/gguf/rotary_rows.hpp"
#include "quern/models/gguf/settings.hpp"
#include "quern/models/gguf/vocabulary.hpp"
#include "quern/models/row_parts.hpp"

namespace quern::detail {

/// llama.cpp's number for a file that is mostly of this type.
inline std::uint32_t gguf_file_type(GgufType type) {
  using enum GgufType;
  constexpr std::array types{f32, f16, q4_0, q4_1, q8_0, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, bf16};
  constexpr std::array numbers{0U, 1U, 2U, 3U, 7U, 8U, 9U, 10U, 11U, 15U, 17U, 18U, 32U};
  if (const auto* known = std::ranges::find(types, type); known != types.end()) return numbers[known - types.begin()];
  fail("quern reads ", block_layout(type).name, ", but does not write it");
}

/// The type that llama.cpp's quantizer gives a tensor. `layer` is its layer's number, if it has one.
inline GgufType gguf_type_for(const TensorSpec& tensor, Index layer, const DecoderConfig& config,
                              const GgufOptions& options) {
  using enum GgufType;
  if (tensor.columns == 0 || tensor.keeps_floats) return f32;
  GgufType type = options.type;
  const bool is_mix = type == q4_k || type == q5_k;
  if (tensor.role != Role::hidden_matrix) {
    const bool is_head = tensor.role == Role::head || config.tie_embeddings;
    type = options.embeddings.value_or(is_mix && is_head ? q6_k : type);
  } else if (is_mix) {
    const Index eighth = config.layers / 8;
    const bool is_sensitive_layer = layer < eighth || layer >= 7 * config.layers / 8 || (layer - eighth) % 3 == 2;
    const auto is = [&](const char* end) { return tensor.gguf_name.ends_with(end); };
    const bool is_down = is(".ffn_down.weight") || is(".ffn_down_exps.weight");
    if (is_sensitive_layer && (is(".attn_v.weight") || is(".attn_qkv.weight") || is_down)) type = q6_k;
  }
  const BlockLayout* layout = find_block_layout(type);
  if (layout == nullptr || layout->size == 32 || tensor.columns % layout->size == 0) return type;
  // Rows that are not whole blocks of 256 take blocks of 32, with more bits.
  return tensor.columns % 32 != 0 ? f16 : type == q6_k ? q8_0 : type == q5_k ? q5_1 : type == q4_k ? q5_0 : q4_0;
}

/// How much an error counts in each of the file's columns. `importance` is empty if it is not known.
inline std::vector<float> in_stored_order(const std::vector<float>& importance, const TensorSpec& tensor) {
  if (importance.empty() || !tensor.gguf_heads.in_columns) return importance;
  std::vector<float> reordered;
  for (const std::int32_t column : places_in_parameter(tensor.gguf_heads)) reordered.push_back(importance[column]);
  return reordered;
}

inline std::vector<std::byte> encode_rows(std::span<const std::byte> floats, const TensorSpec& tensor,
                                          const BlockLayout& layout, std::vector<float> importance,
                                          ThreadPool& threads) {
  importance.resize(tensor.columns, 1);
  const Index row_blocks = tensor.columns / layout.size, rows = std::ssize(floats) / (4 * tensor.columns);
  std::vector<std::byte> bytes(rows * row_blocks * layout.bytes);
  std::atomic<bool> fits = true;
  threads.for_each(rows, [&](Index row, int /*worker*/) {
    for (Index block = 0; block < row_blocks; ++block) {
      float weights[256];
      std::memcpy(weights, &floats[4 * (row * tensor.columns + block * layout.size)], sizeof(float) * layout.size);
      auto* target = reinterpret_cast<std::uint8_t*>(&bytes[(row * row_blocks + block) * layout.bytes]);
      if (!encode_block(layout, weights, &importance[block * layout.size], target)) fits = false;
    }
  });
  require(fits, tensor.name, " has a weight that is too large for ", layout.name);
  return bytes;
}

QUERN_INLINE void GgufExport::save(const std::filesystem::path& path) const {
  GgufWriter file;
  write_gguf_settings(config, file);
  file.set("general.name", valid_utf8(gguf_name(options.name, path, tokenizer)));
  file.set("general.type", std::string("model"));
  gguf_file_type(options.embeddings.value_or(options.type));  // which refuses a type that cannot be written
  file.set("general.file_type", gguf_file_type(options.type));
  file.set("general.quantization_version", std::uint32_t{2});
  file.set("tokenizer.ggml.model", std::string("no_vocab"));
  std::vector<TokenId> stop_ids = options.stop_ids;
  if (source != nullptr) {
    stop_ids.insert(stop_ids.end(), source->stop_ids.begin(), source->stop_ids.end());
    write_sampling_keys(source->generation_config_json, file);
    write_model_card_keys(source->folder, file);
  }
  if (tokenizer != nullptr) add_gguf_tokenizer(*tokenizer, config.vocab, std::move(stop_ids), file);

  const GgufDialect dialect = gguf_dialect(config);
  std::map<std::string, std::vector<float>> importance;
  ThreadPool pool(threads);
  Index done = 0, total = 0;
  bool has_few_bits = false;
  const auto add = [&](const TensorSpec& tensor, const RowPart& part, GgufType type) {
    const BlockLayout* layout = find_block_layout(type);
    has_few_bits = has_few_bits || (layout != nullptr && layout->codes.bits() < 8);
    const Index rows = part.groups * part.rows;
    total += rows * tensor.columns;
    file.add(part.name, type, part.shape(tensor.columns), [&, tensor, part, type, layout, rows] {
      const DType dtype = type == GgufType::f16 ? DType::f16 : type == GgufType::bf16 ? DType::bf16 : DType::f32;
      std::vector<std::byte> bytes = weights(tensor, dtype);
      if (rows < tensor.rows) bytes = part.cut_from(bytes, tensor.rows);
      if (tensor.gguf_heads.key_heads > 0) bytes = reorder_heads(bytes, rows, tensor.gguf_heads);
      if (layout != nullptr)
        bytes = encode_rows(bytes, tensor, *layout, in_stored_order(importance[tensor.layer()], tensor), pool);
      if (options.on_progress) options.on_progress(done += rows * tensor.columns, total);
      const bool reorders = dialect.pairs_neighbours && tensor.rotary_head_size > 0;
      return reorders ? reorder_rotary_rows(bytes, rows, tensor.rotary_head_size) : std::move(bytes);
    });
  };
  const std::vector<TensorSpec> tensors = config.architecture().tensors();
  for (const TensorSpec& tensor : tensors) {
    const Index layer = tensor.gguf_name.starts_with("blk.") ? std::stol(tensor.gguf_name.substr(4)) : 0;
    const GgufType type = gguf_type_for(tensor, layer, config, options);
    for (const RowPart& part : whole_or_halves(tensor, tensor.gguf_gate_name, tensor.gguf_name))
      add(tensor, part, type);
  }
  if (config.tie_embeddings && !dialect.ties_embeddings)
    add(tensors[0], {"output.weight", 0, tensors[0].rows}, gguf_type_for(tensors[0], 0, config, options));
  if (options.calibrate && has_few_bits) importance = measure_importance();
  if (options.on_progress) options.on_progress(0, total);
  file.save(path);
}

QUERN_INLINE std::vector<std::string> gguf_warnings(const DecoderConfig& config,
                                                    const std::optional<Tokenizer>& tokenizer) {
  std::vector<std::string> warnings;
  if (!tokenizer) warnings.emplace_back("the model has no tokenizer.json, so llama.cpp will take ids but no text");
  if (tokenizer) add_gguf_tokenizer_warnings(tokenizer->pipeline(), warnings);
  if (const Index context = gguf_context(config); context < config.context) {
    warnings.push_back(message("llama.cpp has no sliding window for this model, so the file's context is the window's ",
                               context, " tokens"));
  }
  return warnings;
}

}  // namespace quern::detail
