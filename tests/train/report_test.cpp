// The page and the event files of a run. tests/parity/test_report.py has TensorBoard read the latter.
#include "quern/data/shards/memory_shards.hpp"
#include "quern/data/token_source.hpp"
#include "quern/optim/optimizer.hpp"
#include "quern/train/training_run.hpp"
#include "support/temp_dir.hpp"
#include "support/tensors.hpp"

namespace quern::test::run_report {

using detail::report::Page;
using detail::report::Series;
using detail::report::TextSample;

Index occurrences(std::string_view text, std::string_view part) {
  Index count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST_CASE("a series of a million steps stays small, and keeps its sum and its spike") {
  Series series;
  for (Index step = 1; step <= 1'000'000; ++step) series.add(step, step == 654'321 ? 99 : step == 7 ? NAN : 1);
  CHECK((series.buckets().size() > 200 && std::ssize(series.buckets()) <= Series::most_buckets));
  double sum = 0;
  for (const auto& bucket : series.buckets()) {
    sum += bucket.sum;
    CHECK(bucket.most == (std::abs(bucket.step() - 654'321) < 1024 ? 99 : 1));
  }
  CHECK(sum == 1'000'000 - 2 + 99);
}

TEST_CASE("every point of a chart is finite and inside it, whatever the values") {
  const double inf = std::numeric_limits<double>::infinity();
  for (const std::vector<double>& values : std::vector<std::vector<double>>{
           {2}, {0}, {0, 0}, {3, 3.0000001}, {-1, -1}, {1e-30, 3e38}, {5, NAN, inf, 4, 1e300, -inf}, {NAN, 1}}) {
    Page page;
    for (const double value : values) {
      page.add({.step = page.step() + 1,
                .loss = value,
                .grad_norm = value,
                .tokens = 8,
                .seconds = 1,
                .val_loss = value,
                .lr = value});
    }
    const std::string html = page.html();
    CHECK(occurrences(html, "<svg") == 5);
    for (auto at = html.find("<polyline"); at != std::string::npos; at = html.find("<polyline", at + 1)) {
      const std::size_t start = html.find('"', at) + 1;
      std::istringstream points(html.substr(start, html.find('"', start) - start));
      for (std::string x, y; std::getline(points, x, ',') && std::getline(points, y, ' ');)
        CHECK((std::stod(x) >= 0 && std::stod(x) <= 960 && std::stod(y) >= 0 && std::stod(y) <= 320));
    }
  }
}

TEST_CASE("text stays text in the page") {
  const std::string text = "</pre><script>&amp;\"'\x1B\xFF";
  Page page;
  page.title = page.error = page.settings[text] = text;
  page.add(TextSample{1, text, text});
  const std::string html = page.html();
  CHECK(occurrences(html, "&#60;/pre&#62;&#60;script&#62;&#38;amp;&#34;&#39;\\u001b\uFFFD") == 7);
  CHECK((occurrences(html, "<script") == 0 && detail::well_formed_prefix(html) == html.size()));
}

TEST_CASE("stored metrics are read whole and written the same, and a later version is passed over") {
  const std::string stored = read_file(QUERN_SOURCE_DIR "/tests/fixtures/metrics-v1.jsonl");
  const std::vector<StepMetrics> steps = detail::read_metrics(stored + "{\"step\": 4, \"version\": 2}\n", 4);
  REQUIRE(steps.size() == 3);
  CHECK((steps[0].initial_val_loss == 5.75 && steps[1].skipped && std::isnan(steps[1].loss)));
  CHECK((steps[2].loss == 4.25 && steps[2].val_loss == 4.5 && steps[2].tokens == 500));
  std::string written;
  for (const StepMetrics& step : steps) written += to_json_line(step);
  CHECK(written == stored);
}

TEST_CASE("the report is made again from stored metrics and samples, up to the step that is resumed from") {
  const TempDir folder;
  folder.write("metrics.jsonl", R"({"step": 1, "loss": 2, "grad_norm": 1, "tokens": 30, "seconds": 1, "lr_scale": 1}
not JSON
{"step": 1, "loss": 2, "tokens": 500}
{"step": 2, "loss": null, "grad_norm": "?", "tokens": 40, "seconds": 1, "skipped": true}
{"step": 3, "loss": 1, "tokens": 500}
)");
  const std::string samples = read_file(QUERN_SOURCE_DIR "/tests/fixtures/report-samples-v1.jsonl");
  folder.write("report-samples.jsonl", samples);
  const auto foreign = folder.write("tensorboard/events.out.tfevents.1.host", "another program's");
  detail::RunReport report(folder.path(), {});
  report.begin(2);
  CHECK_THAT(report.page().html(), ContainsSubstring("Tokens</dt><dd>70<") && ContainsSubstring("not finite: 1.") &&
                                       ContainsSubstring("a quern</span> grinds\ncorn") &&
                                       !ContainsSubstring("undone"));
  CHECK(read_file(folder / "report-samples.jsonl") == samples.substr(0, samples.find('\n') + 1));
  CHECK(read_file(foreign) == "another program's");
}

TEST_CASE("a sample of a later version is passed over") {
  const TempDir folder;
  folder.write("report-samples.jsonl", R"({"version": 2, "step": 1, "prompt": "", "text": "from the future"}
{"version": 1, "step": 1, "prompt": "", "text": "of today"}
)");
  detail::RunReport report(folder.path(), {});
  report.begin(1);
  CHECK_THAT(report.page().html(), ContainsSubstring("of today") && !ContainsSubstring("from the future"));
}

/// Trains until `stop` of 9 steps, with a sample after each, and returns the notes.
std::string go(RunOptions options, Index stop, const std::function<void()>& after_step = [] {}) {
  std::string notes;
  options.on_note = [&](const std::string& note) { notes += note + '\n'; };
  TrainingRun run(options);
  run.add_details({{"the mill", "a quern"}});
  const Decoder<Cpu> model(tiny_decoder);
  Optimizer<Muon, AdamW> optimizer(model.parameters());
  const AnySampleSource text = TokenSource<MemoryShards>(random_ids(81, 11, 1), {.sequence_length = 8});
  const auto on_step = [&](const StepMetrics& step) {
    CHECK(step.lr == Muon().lr);
    run.add_sample("after ", std::to_string(step.step));
    after_step();
  };
  run.train(model, optimizer, text, {.steps = 9, .batch_size = 2, .on_step = on_step, .should_stop = [&] {
                                       return optimizer.steps() == stop;
                                     }});
  return notes;
}

TEST_CASE("a TrainingRun reports each step once, also after going back or branching, and says how it ended") {
  const TempDir folder;
  const auto check = [&](const std::string& name, Index steps, const char* status) {
    const std::string html = read_file(folder / name / "report.html");
    CHECK_THAT(html, ContainsSubstring(status) && ContainsSubstring("<th>mill</th><td>a quern") &&
                         ContainsSubstring(detail::message("Tokens</dt><dd>", 16 * steps, '<')) &&
                         ContainsSubstring(detail::message("after </span>", steps, '<')));
    CHECK(occurrences(read_file(folder / name / "report-samples.jsonl"), "\n") == steps);
    std::string events;
    for (const auto& path : detail::list_folder(folder / name / "tensorboard")) events += read_file(path);
    CHECK(occurrences(events, "train/loss") == steps);
  };
  go({.folder = folder / "run", .save_every = 3}, 9);
  check("run", 9, "Finished");
  for (const char* name : {"branch", "run"}) {
    go({.folder = folder / name, .resume_from = folder / "run/checkpoints/step-00000003"}, 5);
    check(name, 5, "Stopped early");
  }
  CHECK_THROWS(go({folder / "run", true}, 9, [] { throw Error("the <stone> cracked"); }));
  check("run", 6, "the &#60;stone&#62; cracked");
}

TEST_CASE("a report that cannot be written costs one warning, and no step") {
  const TempDir folder;
  folder.write("tensorboard", "a file");
  folder.write("report.html/in a folder", "");
  CHECK(occurrences(go({folder.path(), true}, 9), "warning: the report is incomplete") == 1);
  CHECK(list_checkpoints(folder.path()).size() == 1);
}

}  // namespace quern::test::run_report
