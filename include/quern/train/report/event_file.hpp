// TensorBoard's event files: checksummed records, each an Event in the wire format of protocol buffers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "quern/io/atomic_folder.hpp"
#include "quern/io/growing_file.hpp"
#include "quern/io/protobuf.hpp"
#include "quern/train/metrics.hpp"

namespace quern::detail::events {

inline std::uint32_t crc32c(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> remainders{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t bits = byte;
      for (int i = 0; i < 8; ++i) bits = bits >> 1 ^ (bits & 1) * 0x82F63B78U;
      remainders[byte] = bits;
    }
    return remainders;
  }();
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) crc = crc >> 8 ^ table[(crc ^ static_cast<std::uint8_t>(byte)) & 0xFF];
  return ~crc;
}

template <class T>
  requires std::is_arithmetic_v<T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

using protobuf::bytes_field, protobuf::integer_field;

inline std::string double_field(unsigned number, double value) {
  return protobuf::tag(number, protobuf::WireType::fixed64) + bytes_of(value);
}

inline std::string float_field(unsigned number, float value) {
  return protobuf::tag(number, protobuf::WireType::fixed32) + bytes_of(value);
}

/// The fields of an Event, one of which is its content.
enum EventField : std::uint8_t { wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7 };

inline std::string record(double time, Index number, EventField kind, std::string_view content) {
  const auto checked = [](const std::string& bytes) {
    return bytes + bytes_of(std::rotr(crc32c(bytes), 15) + 0xA282EAD8U);
  };
  const std::string event = double_field(wall_time, time) + integer_field(step, number) + bytes_field(kind, content);
  return checked(bytes_of<std::uint64_t>(event.size())) + checked(event);
}

/// A Summary of one value. Summaries are joined by putting one after another.
inline std::string scalar(std::string_view tag, double value) {
  return bytes_field(1, bytes_field(1, tag) + float_field(2, static_cast<float>(value)));
}

inline std::string records_of(const StepMetrics& metrics, double time) {
  std::string scalars = scalar("train/loss", metrics.loss) + scalar("train/grad_norm", metrics.grad_norm);
  if (metrics.lr) scalars += scalar("train/learning_rate", *metrics.lr);
  scalars += scalar("train/tokens_per_second", static_cast<double>(metrics.tokens) / metrics.seconds);
  for (const auto& [name, value] : metrics.terms) scalars += scalar("terms/" + name, value);
  if (metrics.val_loss) scalars += scalar("validation/loss", *metrics.val_loss);
  for (const auto& [name, value] : metrics.measures) scalars += scalar("train/" + name, value);
  for (const auto& [name, value] : metrics.val_measures) scalars += scalar("validation/" + name, value);
  std::string initial = metrics.initial_val_loss ? scalar("validation/loss", *metrics.initial_val_loss) : "";
  for (const auto& [name, value] : metrics.initial_val_measures) initial += scalar("validation/" + name, value);
  return (initial.empty() ? "" : record(time, metrics.step - 1, summary, initial)) +
         record(time, metrics.step, summary, scalars);
}

inline double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

inline constexpr std::string_view name_start = "events.out.tfevents.", name_end = ".quern";

/// The number in the name of one of our files, or -1 for any other name.
inline Index number_in_name(const std::filesystem::path& path) {
  const std::string name = path.filename();
  Index number = -1;
  std::from_chars(name.data() + std::min(name.size(), name_start.size()), name.data() + name.size(), number);
  return number < Index{1} << 62 && name == message(name_start, number, name_end) ? number : -1;
}

/// Starts a file that has the run's `history` and replaces the folder's earlier ones. Readers differ in how they drop
/// the steps that a kill has undone, and this leaves them none to drop.
inline GrowingFile start_file(const std::filesystem::path& folder, std::span<const StepMetrics> history) {
  remove_partial_entries(folder);
  std::vector<std::filesystem::path> earlier = list_folder(folder);
  std::erase_if(earlier, [](const auto& path) { return number_in_name(path) < 0; });
  double time = now();
  auto number = static_cast<Index>(time);  // Files are read in the order of their names.
  for (const std::filesystem::path& path : earlier) number = std::max(number, number_in_name(path) + 1);

  const auto duration = [](const StepMetrics& metrics) { return metrics.seconds > 0 ? metrics.seconds : 0; };
  for (const StepMetrics& metrics : history) time -= duration(metrics);
  AtomicFile file(folder / message(name_start, number, name_end));
  file.write(record(time, 0, file_version, "brain.Event:2"));
  // The status START, which has a TensorBoard that is running forget what it has read from this step on.
  file.write(record(time, 0, session_log, integer_field(1, 1)));
  for (const StepMetrics& metrics : history) file.write(records_of(metrics, time += duration(metrics)));
  file.commit();
  // TensorBoard's Python reader would stall on a file that had gone.
  for (const std::filesystem::path& path : earlier) GrowingFile(path).shorten(0);
  return GrowingFile(file.path());
}

}  // namespace quern::detail::events
