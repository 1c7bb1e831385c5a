// Parquet and Arrow files, through Apache Arrow's library. Link quern::arrow.
#pragma once

#include <arrow/api.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quern/io/containers.hpp"
#include "quern/io/containers/arrow_cells.hpp"
#include "quern/io/file.hpp"

namespace quern {
namespace detail {

/// Holds one batch of rows at a time.
class ArrowRows : public RowSource {
 public:
  const std::vector<std::string>& columns() const override { return columns_; }
  void choose(std::size_t column) override { chosen_ = static_cast<int>(column); }

  bool next() override {
    for (++row_; !batch_ || row_ >= batch_->num_rows(); row_ = 0) {
      batch_ = read_batch();
      if (!batch_) {
        opened_.stamp().require_same_content(opened_.stamp_now(), name_);
        return false;
      }
      check(batch_->ValidateFull());  // Offsets and UTF-8 are not checked by reading.
      if (chosen_ >= 0) texts_ = batch_->GetColumnByName(columns_[chosen_]);
      require(chosen_ < 0 || texts_, name_, " has two columns called \"", columns_[std::max(chosen_, 0)], "\"");
    }
    ++number_;
    return true;
  }

  std::string_view text() const override { return text_of_cell(*texts_, row_, columns_[chosen_]); }
  void append_json(std::string& line) const override {
    append_object(line, batch_->schema()->fields(), batch_->columns(), row_);
  }

  const char* unit() const override { return "row"; }
  Index number() const override { return number_; }

 protected:
  ArrowRows(const std::filesystem::path& path, std::string name)
      : opened_(InputFile::seekable(path)),
        name_(std::move(name)),
        file_(checked(arrow::io::ReadableFile::Open(path))) {}

  /// Null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> read_batch() = 0;

  void check(const arrow::Status& status) const {
    if (status.IsOutOfMemory()) throw std::bad_alloc();
    if (status.ok()) return;
    fail(name_, number_ > 0 ? message(", after row ", number_) : "", ": the file is cut short or damaged (",
         status.message().substr(0, std::min<std::size_t>(status.message().find('\n'), 200)), ")");
  }

  template <std::movable T>
  T checked(arrow::Result<T> result) const {
    check(result.status());
    return std::move(result).ValueUnsafe();
  }

  const InputFile& opened() const { return opened_; }
  const std::shared_ptr<arrow::io::ReadableFile>& file() const { return file_; }
  int chosen() const { return chosen_; }
  void set_schema(const arrow::Schema& schema) { columns_ = schema.field_names(); }

 private:
  InputFile opened_;
  std::string name_;
  Index number_ = 0, row_ = 0;
  std::shared_ptr<arrow::io::ReadableFile> file_;
  std::vector<std::string> columns_;
  int chosen_ = -1;
  std::shared_ptr<arrow::RecordBatch> batch_;
  std::shared_ptr<arrow::Array> texts_;
};

class ParquetRows final : public ArrowRows {
 public:
  ParquetRows(const std::filesystem::path& path, const std::string& name) : ArrowRows(path, name) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();  // A row group may be as large as the file.
    pages.set_buffer_size(1 << 20);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(256);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file(), pages));
    check(builder.properties(batches)->Build(&reader_));
    std::shared_ptr<arrow::Schema> schema;
    check(reader_->GetSchema(&schema));
    set_schema(*schema);
    rows_ = reader_->parquet_reader()->metadata()->num_rows();
  }

  Index position() const override {
    return static_cast<Index>(static_cast<double>(opened().size()) * number() / std::max<Index>(rows_, 1));
  }

 private:
  static void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
    if (field.is_leaf()) leaves.push_back(field.column_index);
    for (const parquet::arrow::SchemaField& child : field.children) add_leaves(child, leaves);
  }

  std::shared_ptr<arrow::RecordBatch> read_batch() override try {
    if (!batches_) {
      std::vector<int> groups, leaves;
      for (int group = 0; group < reader_->num_row_groups(); ++group) groups.push_back(group);
      for (int column = 0; const parquet::arrow::SchemaField& field : reader_->manifest().schema_fields) {
        if (column++ == chosen() || chosen() < 0) add_leaves(field, leaves);
      }
      batches_ = checked(reader_->GetRecordBatchReader(groups, leaves));
    }
    std::shared_ptr<arrow::RecordBatch> batch = checked(batches_->Next());
    if (!batch && number() != rows_) check(arrow::Status::Invalid("its footer counts ", rows_, " rows"));
    return batch;
  } catch (const parquet::ParquetException& error) {
    check(arrow::Status::Invalid(error.what()));
    throw;
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  Index rows_ = 0;
};

/// The file format, which is also Feather's, and the stream format, in which the `datasets` library saves.
class IpcRows final : public ArrowRows {
 public:
  IpcRows(const std::filesystem::path& path, const std::string& name) : ArrowRows(path, name) {
    if (opened().peek(0, 6) == "ARROW1") {
      indexed_ = checked(arrow::ipc::RecordBatchFileReader::Open(file()));
      set_schema(*indexed_->schema());
      return;
    }
    // The library takes a stream that was cut between two batches for a whole one.
    constexpr std::string_view end_marker("\xFF\xFF\xFF\xFF\0\0\0\0", 8);
    if (opened().peek(std::max<Index>(opened().size() - 8, 0), 8) != end_marker)
      check(arrow::Status::Invalid("the stream has no end marker"));
    stream_ = checked(arrow::ipc::RecordBatchStreamReader::Open(file()));
    set_schema(*stream_->schema());
  }

  Index position() const override {
    return stream_ ? checked(file()->Tell()) : opened().size() * next_ / std::max(indexed_->num_record_batches(), 1);
  }

 private:
  std::shared_ptr<arrow::RecordBatch> read_batch() override {
    if (indexed_) return next_ < indexed_->num_record_batches() ? checked(indexed_->ReadRecordBatch(next_++)) : nullptr;
    std::shared_ptr<arrow::RecordBatch> batch = checked(stream_->Next());
    if (!batch && position() != opened().size()) check(arrow::Status::Invalid("more follows the stream's end"));
    return batch;
  }

  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> stream_;
  int next_ = 0;
};

template <std::derived_from<RowSource> Rows>
std::unique_ptr<RowSource> open_rows(const std::filesystem::path& path, const std::string& name) {
  return std::make_unique<Rows>(path, name);
}

}  // namespace detail

/// Adds Parquet and Arrow.
inline Containers with_arrow(Containers containers = {}) {
  containers.parquet = detail::open_rows<detail::ParquetRows>;
  containers.arrow = detail::open_rows<detail::IpcRows>;
  return containers;
}

}  // namespace quern
