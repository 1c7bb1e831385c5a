// One pass over the rows of some files, which checks each and keeps only its digest.
#pragma once

#include <algorithm>
#include <concepts>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "quern/core/thread_pool.hpp"
#include "quern/data/conversations/row_files.hpp"
#include "quern/data/conversations/row_kind.hpp"
#include "quern/data/examples/example_set.hpp"

namespace quern::detail {

/// What a reader notes of a row, for the report.
struct RowNotes {
  Index tokens = 0, supervised = 0;
  Index whole = 0;  ///< the sequence length that would hold all of it
  bool is_dropped = false;
  std::set<std::string> unused_keys{}, unwritten{}, remarks{};
};

struct ScannedRow {
  RowNotes notes{};
  std::uint64_t digest = 0;
  std::string fault{};
  bool is_unwritable = false;
};

inline void add_to_report(const ScannedRow& row, Index length, ConversationReport& report) {
  constexpr std::size_t faults_kept = 5;
  const RowNotes& notes = row.notes;
  if (!row.fault.empty()) {
    ++report.skipped;
    report.unwritable += row.is_unwritable ? 1 : 0;
    if (report.faults.size() < faults_kept) report.faults.push_back(row.fault);
    return;
  }
  count_names(notes.unused_keys, report.unused_keys);
  count_names(notes.unwritten, report.unwritten);
  count_names(notes.remarks, report.remarks);
  report.longest = std::max(report.longest, notes.whole);
  ++(notes.is_dropped ? report.dropped : report.kept);
  if (notes.is_dropped) return;
  report.cut += notes.whole > length ? 1 : 0;
  report.tokens += notes.tokens;
  report.supervised += notes.supervised;
}

/// `digest_row` reads a row, and fills in its notes.
inline std::vector<KeptRow> scan_rows(const RowFiles& files, const ExampleOptions& options, RowKind kind,
                                      const std::function<std::uint64_t(Index, RowNotes&)>& digest_row,
                                      ConversationReport& report) {
  constexpr Index round = 4096;
  require(options.sequence_length >= 1, "the sequence length must be at least 1, not ", options.sequence_length);
  require(files.size() > 0, files.name(), " has no rows");
  std::vector<KeptRow> kept;
  ThreadPool pool(files.size() < 256 ? 1 : options.threads);
  for (Index first = 0; first < files.size(); first += round) {
    std::vector<ScannedRow> rows(std::min(round, files.size() - first));
    pool.for_each(std::ssize(rows), [&](Index at, int) {
      try {
        rows[at].digest = digest_row(first + at, rows[at].notes);
      } catch (const UnsupportedConversation& error) {
        if (!options.skip_unwritable_rows) throw;
        rows[at] = {.fault = error.what(), .is_unwritable = true};
      } catch (const InputError& error) {
        require(options.skip_bad_rows, error.what(), "; `skip_bad_rows` leaves such rows out");
        rows[at] = {.fault = error.what()};
      }
    });
    for (const ScannedRow& row : rows) {
      if (row.fault.empty() && !row.notes.is_dropped) kept.push_back({report.rows, row.digest});
      add_to_report(row, options.sequence_length, report);
      ++report.rows;
    }
    if (options.on_progress) options.on_progress(report.rows, files.size());
  }
  report.sequences = report.kept;
  if (kept.empty() && report.dropped == 0)
    fail("every row of ", files.name(), " was skipped; the first: ", report.faults.front());
  require(!kept.empty(), "all ", report.dropped, " rows of ", files.name(),
          " were dropped, since a sequence length of ", options.sequence_length, " has no room for their replies; try ",
          kind == RowKind::prompt ? "a lower `max_tokens`, or " : "", "`sequence_length` ", report.longest);
  return kept;
}

/// `read` makes an example of a row, and is kept for reading it again.
template <Example E, std::invocable<const RowField&, RowNotes&> Read>
ExampleSet<E> scan_examples(const Paths& paths, const ExampleOptions& options, RowKind kind, Read read) {
  const RowFiles files(paths, options.containers);
  const auto example_at = [files, kind, read](Index number, RowNotes& notes) -> E {
    jinja::Arena arena;
    const RowField row(files.read(number, arena), arena);
    if (files.is_doubtful(number)) notes.remarks.insert(message("from rows where ", doubtful_quotes));
    try {
      return read(row, notes);
    } catch (...) {
      rethrow_for_kind(files.place(number), row, kind);
    }
  };
  ConversationReport report;
  std::vector<KeptRow> kept = scan_rows(
      files, options, kind, [&](Index row, RowNotes& notes) { return example_at(row, notes).digest(); }, report);
  const auto read_again = [example_at](Index row) {
    RowNotes ignored;
    return example_at(row, ignored);
  };
  return {std::move(kept), std::move(report), read_again, [files](Index row) { return files.place(row); }};
}

}  // namespace quern::detail
