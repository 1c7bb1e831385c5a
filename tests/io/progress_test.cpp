// The progress bar, on a terminal and off one.
#include "quern/io/progress.hpp"

#include <sstream>

#include "support/catch.hpp"

namespace quern::test::progress {

TEST_CASE("off a terminal, progress is a few plain lines", "[io]") {
  std::ostringstream stream;
  ProgressBar bar(stream, {.label = "train", .total = 1000, .line_seconds = 3600});
  for (Index step = 1; step <= 1000; ++step) bar.update(step, "loss 2.5");
  bar.finish();
  bar.finish();
  const std::string text = stream.str();
  CHECK(std::count(text.begin(), text.end(), '\n') == 2);
  CHECK(text.find_first_of("\r\x1B") == std::string::npos);
  CHECK_THAT(text, ContainsSubstring("train 0%  1/1000 steps") && ContainsSubstring("train 100%  1000/1000 steps") &&
                       ContainsSubstring("loss 2.5\n"));
}

TEST_CASE("on a terminal, a printed line replaces the bar, which is drawn again", "[io]") {
  std::ostringstream stream;
  {
    ProgressBar bar(stream, {.total = 4000, .unit = "B", .start = 2000, .columns = 40});
    bar.update(2000);
    bar.print("note");
  }
  const std::string drawn = "\r[========        ] 50%  2.00 kB/4.00 kB\x1B[K";
  CHECK(stream.str() == drawn + "\r\x1B[Knote\n" + drawn + "\n");
}

TEST_CASE("a narrow terminal loses the rate before the status", "[io]") {
  const auto shown = [](int columns) {
    std::ostringstream stream;
    ProgressBar(stream, {.label = "train", .total = 10, .columns = columns}).update(5, "loss 2.5  9 tokens/s");
    return stream.str();
  };
  CHECK_THAT(shown(80), ContainsSubstring("steps/s") && ContainsSubstring("left  loss 2.5  9 tokens/s"));
  CHECK_THAT(shown(56), !ContainsSubstring("steps/s") && ContainsSubstring("left  loss 2.5  9 tokens/s"));
}

TEST_CASE("quantities and durations are short", "[io]") {
  CHECK(detail::format_quantity(999.7, "B") == "1.00 kB");
  CHECK(detail::format_quantity(12'345'678, "tokens") == "12.3M tokens");
  CHECK(detail::format_quantity(0.25, "steps") == "0.25 steps");
  CHECK(detail::format_duration(7) == "0:07");
  CHECK(detail::format_duration(43'389) == "12:03:09");
}

}  // namespace quern::test::progress
