// What each target reads, and what must hold of whatever it accepts.
#include "fuzz/targets.hpp"

#include <functional>
#include <stdexcept>

#include "quern/data/conversations/row_index.hpp"
#include "quern/data/examples/preferences.hpp"
#include "quern/data/examples/prompts.hpp"
#include "quern/data/examples/questions.hpp"
#include "quern/data/inspect.hpp"
#include "quern/data/prepare/rows.hpp"
#include "quern/data/shards/mapped_shards.hpp"
#include "quern/infer/json_schema.hpp"
#include "quern/models/hugging_face/peft.hpp"
#include "quern/models/hugging_face/weight_files.hpp"
#include "quern/models/open_weights.hpp"
#include "quern/optim/state_file.hpp"
#include "quern/serve/api_request.hpp"
#include "quern/text/chat/reply_stream.hpp"
#include "quern/train/checkpoint_record.hpp"
#include "quern/train/metrics.hpp"
#include "support/constrained.hpp"

namespace quern::test::fuzz {

class Trial {
 public:
  explicit Trial(const TempDir& scratch) : folder(scratch) {}

  bool has(std::string_view name) const { return detail::path_exists(folder / name); }

  /// Runs a reader, if the input has the file that it needs.
  void attempt(std::string_view needed, const std::function<void()>& reader) try {
    if (!has(needed)) return;
    reader();
    ++accepted;
  } catch (const InputError& error) {
    expect(*error.what() != '\0', "a refusal says why");
  }

  static void expect(bool condition, const char* claim) {
    if (!condition) throw std::logic_error(std::string("it is not so that ") + claim);
  }

  const TempDir& folder;
  int accepted = 0;
};

namespace readers {

using detail::Json;

void read_ids(const std::filesystem::path& path) {
  const MappedShards mapped(path);
  const ShardFile& file = mapped.files().at(0);
  Trial::expect(file.byte_of(file.tokens) == detail::InputFile(file.path).size(), "the ids end with the file");
  std::vector<TokenId> ids(file.tokens), again(file.tokens);
  mapped.read(0, 0, ids);
  PreadShards(path).read(0, 0, again);
  Trial::expect(ids == again, "mapping and reading give the same ids");
}

void shards(Trial& trial) {
  trial.attempt("a.bin", [&] { read_ids(trial.folder / "a.bin"); });
  trial.attempt(detail::record_name, [&] {
    for (const auto& shard : find_dataset(trial.folder.path()).shards) {
      Trial::expect(shard.parent_path() == trial.folder.path(), "a record's shards lie beside it");
    }
  });
}

void npy(Trial& trial) {
  trial.attempt("a.npy", [&] { read_ids(trial.folder / "a.npy"); });
}

void safetensors(Trial& trial) {
  trial.attempt("a.safetensors", [&] {
    const SafetensorsReader file(trial.folder / "a.safetensors");
    for (const std::string& name : file.names()) {
      const auto [dtype, shape, bytes] = file.tensor(name);
      Trial::expect(bytes_of(dtype, shape.size()) == std::ssize(bytes), "a tensor's bytes fit its shape");
      detail::Checksum().add({reinterpret_cast<const char*>(bytes.data()), bytes.size()});  // touches each
    }
  });
  trial.attempt("a.safetensors", [&] { inspect(trial.folder.path()); });
  trial.attempt(detail::weights_index, [&] { return detail::WeightFiles(trial.folder.path()); });
  trial.attempt("a.gguf", [&] { inspect(trial.folder / "a.gguf"); });
}

void check_streams(const Tokenizer& tokenizer, std::string_view text, const EncodeOptions& options) try {
  const std::vector<TokenId> ids = tokenizer.encode(text, options);
  std::vector<TokenId> pieces;
  StreamEncoder encoder(tokenizer, options);
  for (std::size_t at = 0; at < text.size(); at += 7) {
    for (const TokenId id : encoder.push(text.substr(at, 7))) pieces.push_back(id);
  }
  for (const TokenId id : encoder.finish()) pieces.push_back(id);
  Trial::expect(pieces == ids, "a text has the same ids whole and in pieces");
  std::string decoded;
  StreamDecoder decoder(tokenizer);
  for (const TokenId id : ids) decoded += decoder.push(id);
  Trial::expect(decoded + decoder.finish() == tokenizer.decode(ids), "ids have the same text whole and one by one");
  tokenizer.decode(tokenizer.encode(text, {.post_process = true}));
} catch (const InputError& error) {
  throw std::logic_error(std::string("a tokenizer that loaded refused a text or its own ids: ") + error.what());
}

void tokenizer(Trial& trial) {
  trial.attempt("tokenizer.json", [&] {
    const Tokenizer loaded = Tokenizer::load(trial.folder.path());
    const std::string text = trial.has("text") ? read_file(trial.folder / "text") : "";
    check_streams(loaded, text, {.allow_special = text.size() % 2 == 0});
  });
}

/// Reads each tensor of whatever model the settings describe.
void read_model(const std::filesystem::path& path, bool has_every_tensor) {
  const std::unique_ptr<detail::WeightSource> model = detail::open_weights(path);
  Trial::expect(model->source().config.weights() > 0, "a model has weights");
  if (!has_every_tensor) return;
  for (const TensorSpec& tensor : model->source().config.architecture().tensors()) {
    model->read(tensor, [&](const detail::StoredWeights& stored) {
      const StoredTensor& values = stored.values;
      Trial::expect(
          values.shape[0] == tensor.rows && std::ssize(values.bytes) == bytes_of(values.dtype, values.shape.size()),
          "a tensor has the bytes of its shape");
    });
  }
  model->finish();
}

void gguf(Trial& trial) {
  trial.attempt("a.gguf", [&] { read_model(trial.folder / "a.gguf", true); });
  trial.attempt("a.gguf", [&] {
    check_streams(Tokenizer::load(trial.folder / "a.gguf"), "a b ab<s>\xFF", {.allow_special = true});
  });
}

void config(Trial& trial) {
  trial.attempt("config.json", [&] { read_model(trial.folder.path(), false); });
  trial.attempt("adapter_config.json", [&] {
    const detail::PeftSettings settings(trial.folder / "adapter_config.json");
    settings.trained_ids("lm_head", settings.least_vocab() > 0);
    settings.require_targeted("model.layers.0.mlp.up_proj");
    Trial::expect(std::isfinite(settings.scale("model.layers.0.mlp.up_proj")), "an adapter's scale is finite");
  });
}

void chat_template(Trial& trial) {
  static const Tokenizer base = Tokenizer::bytes().with_control_tokens(
      {"<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|eot_id|>", "<|endoftext|>", "<|secret|>"});
  const ChatContext tools{R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}])"};
  std::optional<ChatFormat> format;
  trial.attempt("chat_template.jinja", [&] {
    format = ChatFormat::detect(base.with_chat_template(read_text(trial.folder / "chat_template.jinja"), "</s>"));
  });
  using enum ChatRole;
  const ChatMessage asks{user, "a<|secret|>"}, answers{assistant, "<|secret|>b", "c"}, silent{assistant, "", "", false};
  const ChatMessage calls{.role = assistant, .tool_calls = {{"f", R"({"x": [1.5, "<|secret|>"]})", "1"}}};
  for (const Conversation& turns : {Conversation{asks, answers, asks, silent, asks, answers},
                                    {answers, answers},
                                    {{system, "s"}, asks, calls, {tool, "r"}, answers}}) {
    if (!format) break;
    trial.attempt("chat_template.jinja", [&] {
      const ChatContext context = turns[0].role == system ? tools : ChatContext();
      std::vector<ChatTokens> all = format->sequences(turns, context).all;
      all.push_back(format->encode(turns, context));
      const bool may_write_it = read_file(trial.folder / "chat_template.jinja").find("secret") != std::string::npos;
      for (const auto& [ids, targets] : all) {
        Trial::expect(ids.size() == targets.size(), "each id has a target");
        Trial::expect(may_write_it || std::ranges::count(ids, *base.find("<|secret|>")) == 0,
                      "a message spells no control token");
      }
      format->prompt(turns, context);
    });
  }
  trial.attempt("reply", [&] {
    const ChatMessage reply = detail::ReplyParser(tools.tools).parse(read_text(trial.folder / "reply"), nullptr, true);
    for (const ToolCall& call : reply.tool_calls)
      Trial::expect(Json::accept(call.arguments), "a call's arguments are JSON");
  });
}

void read_rows(Trial& trial, const char* name) {
  const std::filesystem::path path = trial.folder / name;
  trial.attempt(name, [&] {
    const PrepareOptions options{.skip_bad_rows = true};
    const detail::CorpusFile file{path, name, -1};
    detail::CorpusReader reader({&file, 1}, options, [](std::string_view) { return 0; });
    Index texts = 0;
    while (const auto piece = reader.next()) {
      if (piece->rows) detail::for_each_row(*piece, options, [&](std::string_view) { ++texts; }, [](const char*) {});
    }
    detail::require(texts > 0, "no row has a text");
  });
  static const ChatFormat format(ChatMlFormat{.reasoning = ChatMlFormat::Reasoning::in_reply}, Tokenizer::bytes());
  const ExampleOptions lenient{.sequence_length = 64, .skip_bad_rows = true, .threads = 1};
  trial.attempt(name, [&] {
    const Preference pair = read_preferences(path, format, lenient)[0];
    Trial::expect(supervised(pair.chosen) > 0 && supervised(pair.rejected) > 0, "each reply has a label");
  });
  trial.attempt(name, [&] { read_prompts(path, format, lenient, {.replies_are_answers = true})[0]; });
  trial.attempt(name, [&] {
    const Question question = read_questions(path, lenient)[0];
    Trial::expect(question.gold >= 0 && question.gold < std::ssize(question.choices), "the answer is a choice");
  });
  std::optional<detail::RowFile> rows;
  trial.attempt(name, [&] { rows.emplace(path); });
  for (Index row = 0; rows && row < std::min<Index>(rows->size(), 16); ++row) {
    trial.attempt(name, [&] {
      detail::jinja::Arena arena;
      const ChatTokens tokens =
          detail::encode_row(detail::RowReader::read(rows->read(row, arena), arena), format).sequences.all.at(0);
      Trial::expect(tokens.ids.size() == tokens.targets.size(), "each id has a target");
    });
  }
}

void jsonl(Trial& trial) {
  read_rows(trial, "rows");
  read_rows(trial, "rows.csv");
}

void checkpoint(Trial& trial) {
  const auto describe = [&] {
    const CheckpointRecord record = detail::CheckpointFolder(trial.folder.path()).record();
    Trial::expect(record.step >= 0 && record.samples >= 0, "a checkpoint's counts are not negative");
    describe_checkpoint(trial.folder.path());
  };
  trial.attempt(detail::checkpoint_record_name, describe);
  trial.attempt(detail::checkpoint_record_name, [&] {  // again, past the checksum that no mutation would keep
    Json record = detail::read_json(trial.folder / detail::checkpoint_record_name);
    detail::require(record.is_object(), "the record cannot hold a checksum");
    record["xxh64"] = detail::checksum_of_record(record);
    trial.folder.write(detail::checkpoint_record_name, detail::print_json(record));
    describe();
  });
  trial.attempt(detail::checkpoint_optimizer_name, [&] {
    detail::read_optimizer_steps(SafetensorsReader(trial.folder / detail::checkpoint_optimizer_name));
  });
  trial.attempt("metrics.jsonl", [&] { detail::read_metrics(read_file(trial.folder / "metrics.jsonl"), 100); });
}

void schema(Trial& trial) {
  static const Tokenizer bytes = Tokenizer::bytes().with_control_tokens({"</s>"});
  static const TokenVocabulary vocabulary(bytes, {*bytes.find("</s>")});
  std::optional<JsonSchema> compiled;
  trial.attempt("schema.json", [&] { compiled.emplace(read_file(trial.folder / "schema.json"), vocabulary); });
  for (std::uint64_t seed = 0; compiled && seed < 2; ++seed) {
    const std::optional<std::string> text = random_document(compiled->hook(), bytes, seed, 200);
    Trial::expect(!text || Json::accept(*text), "a document that ends is JSON");
  }
}

void read_request(Trial& trial, const char* name, bool is_chat) {
  trial.attempt(name, [&] {
    try {
      const auto request = detail::serve::RequestParser::parse(read_file(trial.folder / name), is_chat);
      Trial::expect(request.n > 0 && !(is_chat ? request.messages.empty() : request.prompts.empty()),
                    "it asks for a text");
      Trial::expect(request.schema.empty() || Json::accept(request.schema), "a schema is JSON");
      for (const auto& tool : request.tools) Trial::expect(Json::accept(tool.definition), "a tool is JSON");
      detail::check_options(request.options);
    } catch (const InputError& error) {
      throw std::logic_error(std::string("a fault got past the parser, or names no field: ") + error.what());
    } catch (const detail::serve::ApiError& error) {
      Trial::expect(error.status() == 400 && Json::accept(error.body()), "a refusal is a 400 in JSON");
      throw InputError(error.what());
    }
  });
}

ChatMessage streamed(std::string_view text, bool by_character) {
  detail::ReplyStream stream(R"([{"type": "function", "function": {"name": "f"}}])", nullptr, true);
  ChatMessage whole;
  for (bool is_over = false; !is_over;) {
    is_over = text.empty();
    const std::size_t size = by_character && !is_over ? detail::utf8::character_at(text, 0).size : text.size();
    const ChatMessage added = is_over ? stream.finish() : stream.push(text.substr(0, size));
    text.remove_prefix(size);
    whole.content += added.content;
    whole.reasoning += added.reasoning;
    whole.tool_calls.insert(whole.tool_calls.end(), added.tool_calls.begin(), added.tool_calls.end());
  }
  return whole;
}

void request(Trial& trial) {
  read_request(trial, "chat", true);
  read_request(trial, "completion", false);
  trial.attempt("reply", [&] {
    const std::string text = read_file(trial.folder / "reply");
    detail::require(detail::utf8::is_valid(text), "a generated text is UTF-8");
    Trial::expect(streamed(text, true) == streamed(text, false), "a reply is the same whole and in pieces");
  });
}

/// A safetensors file may be given as a line of header and then its data, so that the header can change its length.
std::string with_header_length(std::string_view content) {
  const std::uint64_t length = std::min(content.find('\n'), content.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(content.substr(0, length))
      .append(content.substr(std::min<std::size_t>(length + 1, content.size())));
}

}  // namespace readers

const std::vector<Target>& targets() {
  static const std::vector<Target> all{
      {"shards", {"a.bin", "a.idx", "quern-data.json"}, readers::shards},
      {"npy", {"a.npy"}, readers::npy},
      {"safetensors", {"a.safetensors", "b.safetensors", detail::weights_index, "a.gguf"}, readers::safetensors},
      {"tokenizer", {"tokenizer.json", "text", "tokenizer_config.json", "special_tokens_map.json"}, readers::tokenizer},
      {"config",
       {"adapter_config.json", "config.json", "generation_config.json", "model.safetensors"},
       readers::config},
      {"template", {"chat_template.jinja", "reply"}, readers::chat_template},
      {"jsonl", {"rows", "rows.csv"}, readers::jsonl},
      {"checkpoint",
       {"checkpoint.json", "weights.safetensors", "optimizer.safetensors", "metrics.jsonl"},
       readers::checkpoint},
      {"gguf", {"a.gguf"}, readers::gguf},
      {"schema", {"schema.json"}, readers::schema},
      {"request", {"chat", "completion", "reply"}, readers::request}};
  return all;
}

int run(const Target& target, std::string_view input, const TempDir& folder) {
  std::vector<std::string_view> contents = detail::split_at(input, separator);
  contents.resize(target.files.size());
  for (std::size_t index = 0; const std::string& name : target.files) {
    const std::string_view content = contents[index++];
    std::filesystem::remove(folder / name);
    if (content.empty()) continue;
    const bool lacks_length = name.ends_with(".safetensors") && content.starts_with("{\"");
    folder.write(name, lacks_length ? readers::with_header_length(content) : std::string(content));
  }
  Trial trial(folder);
  target.read(trial);
  return trial.accepted;
}

}  // namespace quern::test::fuzz
