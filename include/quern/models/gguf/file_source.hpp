// A GGUF file, opened: its settings and tokenizer as a folder would have them, and its tensors by a Decoder's names.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "quern/models/gguf/general_keys.hpp"
#include "quern/models/gguf/head_order.hpp"
#include "quern/models/gguf/rotary_rows.hpp"
#include "quern/models/gguf/settings.hpp"
#include "quern/models/hugging_face/finite_weights.hpp"
#include "quern/models/hugging_face/write_config.hpp"
#include "quern/models/row_parts.hpp"
#include "quern/models/source_identity.hpp"
#include "quern/models/weight_source.hpp"
#include "quern/text/tokenizer/gguf_files.hpp"

namespace quern::detail {

/// Q8_0, Q4_0 and Q4_1 are quern's own groups of 32 in another order, so they get the kernels of those.
struct RegroupedBlocks {
  static bool suits(GgufType type) {
    return type == GgufType::q8_0 || type == GgufType::q4_0 || type == GgufType::q4_1;
  }

  RegroupedBlocks(std::span<const std::byte> blocks, const BlockLayout& layout) : bits(layout.codes.bits()) {
    const Index count = std::ssize(blocks) / layout.bytes, code_bytes = 4 * Index{bits};
    codes.resize(count * code_bytes);
    scales.resize(2 * count);
    offsets.resize(layout.offset_sign != 0 ? 2 * count : 0);
    for (Index i = 0; i < count; ++i) {
      const std::byte *block = &blocks[i * layout.bytes], *in = block + layout.codes.low.first_byte;
      std::byte* out = &codes[i * code_bytes];
      std::copy_n(block + layout.scale_at, 2, &scales[2 * i]);
      if (!offsets.empty()) std::copy_n(block + layout.offset_at, 2, &offsets[2 * i]);
      for (Index j = 0; j < 32 && bits == 8; ++j) out[j] = in[j] ^ std::byte{0x80};
      // GGUF's byte j has the elements j and j + 16, and ours has 2j and 2j + 1.
      for (Index j = 0; j < 8 && bits == 4; ++j) {
        out[j] = (in[2 * j] & std::byte{0x0F}) | in[2 * j + 1] << 4;
        out[j + 8] = in[2 * j] >> 4 | (in[2 * j + 1] & std::byte{0xF0});
      }
    }
  }

  StoredWeights weights(Index rows, Index columns) const {
    return {.values = {DType::u8, {rows, columns * bits / 8}, codes},
            .scales = {DType::f16, {rows, columns / 32}, scales},
            .offsets = {DType::f16, {rows, columns / 32}, offsets},
            .groups = {bits, 32}};
  }

  int bits;
  std::vector<std::byte> codes, scales, offsets;
};

class GgufSource final : public WeightSource {
 public:
  explicit GgufSource(const std::filesystem::path& path)
      : file_(path),
        source_{.folder = std::filesystem::absolute(path), .config = read_gguf_settings(file_), .is_gguf = true},
        taken_(false) {
    source_.has_draft_layers = GgufKeyReader(file_).count_or("nextn_predict_layers", 0) > 0;
    describe_weights();
    describe_tokens();
    source_.fingerprint = fingerprint();
  }

  explicit GgufSource(const ModelSource& source) : file_(source.folder), source_(source), taken_(true) {
    require_unchanged(source, fingerprint() == source.fingerprint);
  }

  const ModelSource& source() const override { return source_; }

  /// Groups cannot have their columns in another order, so such a matrix stays in its blocks.
  Form form_of(const TensorSpec& tensor) const override {
    const GgufType type = type_of(find(parts_of(tensor).back(), tensor.columns));
    if (find_block_layout(type) == nullptr) return Form::floats;
    return RegroupedBlocks::suits(type) && !tensor.gguf_heads.in_columns ? Form::groups : Form::blocks;
  }

  void read(const TensorSpec& tensor, const std::function<void(const StoredWeights&)>& use) override {
    const std::vector<RowPart> parts = parts_of(tensor);
    const GgufFile::Tensor& stored = find(parts.back(), tensor.columns);
    const GgufType type = type_of(stored);
    const BlockLayout* layout = find_block_layout(type);
    require(layout == nullptr || tensor.is_matrix(), file_.name(), ": the vector ", stored.name,
            " must be floats, not ", stored.type_name);
    std::vector<std::byte> copy;
    std::span<const std::byte> bytes = take(tensor, parts, copy);
    const GgufHeadOrder& heads = tensor.gguf_heads;
    if (pairs_neighbours_ && tensor.rotary_head_size > 0)
      bytes = copy = reorder_rotary_rows(bytes, tensor.rows, tensor.rotary_head_size, true);
    if (heads.key_heads > 0 && (layout == nullptr || !heads.in_columns))
      bytes = copy = reorder_heads(bytes, tensor.rows, heads, true);
    if (tensor.is_log_of_negative) bytes = copy = logs_of_negatives(bytes, stored);
    if (layout == nullptr) {
      const StoredTensor floats{float_dtype(type), tensor.shape(), bytes};
      require_finite(floats, file_.name(), stored.name);
      use({.values = floats, .offset = tensor.is_gain_minus_one ? -1.0 : 0.0});
    } else {
      require_finite_scales(bytes, *layout, stored.name);
      use(form_of(tensor) == Form::groups
              ? RegroupedBlocks(bytes, *layout).weights(tensor.rows, tensor.columns)
              : StoredWeights{.values = {DType::u8, {tensor.rows, std::ssize(bytes) / tensor.rows}, bytes},
                              .blocks = type,
                              .columns = heads.in_columns ? places_in_parameter(heads) : std::vector<std::int32_t>()});
    }
    for (const RowPart& part : parts) release_pages(file_.bytes_of(*file_.find(part.name)));
  }

  std::string finish() override {
    file_.require_unchanged();
    std::set<std::string> unused;
    for (const TensorSpec& tensor : source_.config.architecture().unused_tensors()) unused.insert(tensor.gguf_name);
    // Reading the settings has taken these, and refused any that it could not.
    if (info_of(source_.config.family).has(Has::rope))
      unused.insert({gguf_rope_factors, gguf_short_factors, gguf_long_factors});
    for (const GgufFile::Tensor& tensor : file_.tensors) {
      const bool is_draft = source_.has_draft_layers && tensor.name.starts_with("blk.") &&
                            std::strtol(tensor.name.c_str() + 4, nullptr, 10) >= source_.config.layers;
      require(is_draft || unused.contains(tensor.name) || taken_.contains(tensor.name), file_.name(), ": tensor ",
              tensor.name, " has no place in the model that its metadata describes");
    }
    return taken_.verified_checksum(source_);
  }

 private:
  static DType float_dtype(GgufType type) {
    return type == GgufType::f32 ? DType::f32 : type == GgufType::f16 ? DType::f16 : DType::bf16;
  }

  GgufType type_of(const GgufFile::Tensor& tensor) const {
    if (tensor.type) return *tensor.type;
    fail(file_.name(), ": tensor ", tensor.name, " is ", tensor.type_name,
         ", but quern reads F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL and IQ4_XS");
  }

  bool is_merged(const TensorSpec& tensor) const {
    return !tensor.gguf_merge.name.empty() && file_.find(tensor.gguf_merge.name) != nullptr;
  }

  /// The file's tensors that hold a parameter. A merged one holds others too.
  std::vector<RowPart> parts_of(const TensorSpec& tensor) const {
    if (is_merged(tensor)) return {{tensor.gguf_merge.name, 0, tensor.gguf_merge.rows / tensor.groups, tensor.groups}};
    return whole_or_halves(tensor, tensor.gguf_gate_name, tensor.gguf_name);
  }

  const GgufFile::Tensor& find(const RowPart& part, Index columns) const {
    const GgufFile::Tensor* stored = file_.find(part.name);
    require(stored != nullptr, file_.name(), ": there is no tensor named ", part.name);
    const Shape shape = part.shape(columns);
    const std::vector<Index> wanted(shape.begin(), shape.end());
    require(stored->shape == wanted, file_.name(), ": tensor ", stored->name, " is ", Json(stored->shape),
            ", but must be ", Json(wanted));
    return *stored;
  }

  /// A parameter's rows, in the file or else in `joined`.
  std::span<const std::byte> take(const TensorSpec& tensor, const std::vector<RowPart>& parts,
                                  std::vector<std::byte>& joined) {
    const GgufFile::Tensor& last = find(parts.back(), tensor.columns);
    for (const RowPart& part : parts) {
      const GgufFile::Tensor& stored = find(part, tensor.columns);
      require(stored.type == last.type, file_.name(), ": ", stored.name, " is ", stored.type_name, " and ", last.name,
              " is ", last.type_name, ", but quern needs one type for both");
      taken_.add(stored.name, file_.bytes_of(stored));
      if (parts.size() > 1) part.paste_into(joined, tensor.rows, file_.bytes_of(stored));
    }
    if (!is_merged(tensor)) return parts.size() > 1 ? joined : file_.bytes_of(last);
    const Index row_bytes = last.bytes / tensor.gguf_merge.rows;
    return file_.bytes_of(last).subspan(tensor.gguf_merge.first * row_bytes, tensor.rows * row_bytes);
  }

  std::vector<std::byte> logs_of_negatives(std::span<const std::byte> bytes, const GgufFile::Tensor& stored) const {
    require(stored.type == GgufType::f32, file_.name(), ": tensor ", stored.name, " must be F32, not ",
            stored.type_name);
    std::vector<std::byte> logs(bytes.size());
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(float)) {
      const auto value = std::bit_cast<float>(load_unaligned<std::uint32_t>(&bytes[at]));
      require(value < 0, file_.name(), ": tensor ", stored.name, " must be negative, but has ", value);
      const float log = std::log(-value);
      std::memcpy(&logs[at], &log, sizeof log);
    }
    return logs;
  }

  void require_finite_scales(std::span<const std::byte> blocks, const BlockLayout& layout,
                             const std::string& name) const {
    for (Index at = 0; at < std::ssize(blocks); at += layout.bytes) {
      const auto is_finite = [&](int place) { return (blocks[at + place + 1] & std::byte{0x7C}) != std::byte{0x7C}; };
      if (is_finite(layout.scale_at) && (layout.offset_sign == 0 || is_finite(layout.offset_at))) continue;
      fail(file_.name(), ": tensor ", name, " is not finite: block ", at / layout.bytes,
           " has a scale that is NaN or infinite; the file is damaged");
    }
  }

  /// Quantized weights stand for floats that were nearly always bf16.
  void describe_weights() {
    double bytes = 0, weights = 0;
    bool is_quantized = false;
    for (const GgufFile::Tensor& tensor : file_.tensors) {
      const GgufType type = type_of(tensor);
      is_quantized = is_quantized || find_block_layout(type) != nullptr;
      if (type != GgufType::f32) source_.dtype = float_dtype(type);
      bytes += static_cast<double>(tensor.bytes);
      weights += static_cast<double>(tensor.elements);
    }
    if (!is_quantized) return;
    source_.dtype = DType::bf16;
    source_.quantization = {.bits = static_cast<int>(std::lround(8 * bytes / std::max(weights, 1.0) - 0.25)),
                            .group = 32};
  }

  void describe_tokens() {
    const JsonField root(file_.metadata, file_.name());
    const auto id_of = [&](const char* role) { return root[message("tokenizer.ggml.", role, "_token_id")]; };
    Json config = hugging_face_config(source_.config);
    for (const char* role : {"eos", "eot", "eom"}) {
      if (!id_of(role).is_null() && std::ranges::count(source_.stop_ids, id_of(role).number()) == 0)
        source_.stop_ids.push_back(id_of(role).number());
    }
    if (has_tokenizer(file_)) {
      const GgufTokenizerReader tokenizer(file_);
      const TokenizerFiles files = tokenizer.files();
      source_.tokenizer_files.emplace("tokenizer.json", MappedFile::holding(files.text));
      source_.tokenizer_files.emplace("tokenizer_config.json", MappedFile::holding(print_json(files.config, 2) + "\n"));
      for (const TokenId id : tokenizer.end_of_turn_ids()) {
        if (std::ranges::count(source_.stop_ids, id) == 0) source_.stop_ids.push_back(id);
      }
    }
    if (!id_of("bos").is_null()) config["bos_token_id"] = id_of("bos").number();
    if (!source_.stop_ids.empty()) config["eos_token_id"] = source_.stop_ids;
    source_.config_json = print_json(config);
    source_.generation_config_json = print_json(read_sampling_keys(file_));
  }

  std::string fingerprint() const {
    std::map<std::string, std::span<const std::byte>> tensors;
    for (const GgufFile::Tensor& tensor : file_.tensors) tensors.emplace(tensor.name, file_.bytes_of(tensor));
    return fingerprint_of(source_.config, tensors);
  }

  GgufFile file_;
  ModelSource source_;
  TakenTensors taken_;
  // The family alone does not say, since a Qwen2 may be stored as a Llama.
  bool pairs_neighbours_ = std::ranges::any_of(family_infos, [&](const FamilyInfo* family) {
    return family->gguf.pairs_neighbours && family->gguf.architecture == GgufKeyReader(file_).architecture();
  });
};

}  // namespace quern::detail
