// Holds the headers to the architecture: includes point one way, and vendors' headers stay in their places.
#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <string>

#include "quern/io/file.hpp"
#include "support/catch.hpp"

namespace quern::test::layers {

constexpr std::array<std::string_view, 16> order{"core", "io",     "text",    "data",    "tensor", "backend",
                                                 "nn",   "models", "optim",   "dist",    "infer",  "serve",
                                                 "eval", "train",  "testing", "compiled"};

auto level_of(const std::string& header) {
  return std::find(order.begin(), order.end(), header.substr(0, header.find_first_of("/."))) - order.begin();
}

bool may_include(const std::string& header, const std::string& included) {
  if (included.starts_with("<xsimd") || included.ends_with("intrin.h>") || included == "<arm_neon.h>") {
    return header.starts_with("backend/cpu/");
  }
  if (included.starts_with("<cuda") || included.starts_with("<cublas")) {
    return header.starts_with("backend/cuda") || header.starts_with("dist/nccl");
  }
  if (included == "<pjrt_c_api.h>") return header.starts_with("backend/tpu/");
  if (included == "<mpi.h>" || included == "<nccl.h>") return header.starts_with("dist/");
  if (included == "<httplib.h>") return header == "serve/http_listener.hpp";
  if (included == "\"quern/serve/http_listener.hpp\"") return header == "serve/server.hpp";
  if (included == "\"quern/serve/server.hpp\"") return false;
  if (included.starts_with("<nlohmann")) return header == "io/json.hpp";
  if (included.starts_with("<Eigen") || included.starts_with("<catch2") || included == "<regex>") return false;
  if (!included.starts_with("\"quern/")) return included.starts_with('<') && !included.starts_with("<quern");
  const std::string target = included.substr(7);
  if (const std::size_t suffix = target.find("-inl.hpp"); suffix != std::string::npos) {
    return header == target.substr(0, suffix) + ".hpp" || (header.starts_with("compiled/") && header.ends_with(".cpp"));
  }
  if (header.starts_with("backend/cpu") && target.starts_with("backend/reference")) return false;
  // Above the backends, only the default for Optimizer and the judge of conformance are known by name.
  const bool may_name_backends = level_of(header) == level_of("backend") || level_of(header) >= level_of("testing") ||
                                 header == "optim/optimizer.hpp" || header.starts_with("dist/nccl");
  return level_of(target) <= level_of(header) && (may_name_backends || !target.starts_with("backend/"));
}

TEST_CASE("the rule for includes refuses what it should") {
  CHECK(may_include("nn/layers.hpp", "\"quern/tensor/op.hpp\""));
  CHECK_FALSE(may_include("data/batch.hpp", "\"quern/tensor/op.hpp\""));
  CHECK_FALSE(may_include("models/decoder.hpp", "\"quern/backend/cpu.hpp\""));
  CHECK_FALSE(may_include("nn/layers.hpp", "<xsimd/xsimd.hpp>"));
  CHECK(may_include("io/file.hpp", "\"quern/io/file-inl.hpp\""));
  CHECK_FALSE(may_include("io/glob.hpp", "\"quern/io/file-inl.hpp\""));
}

TEST_CASE("includes point one way") {
  const std::filesystem::path root = QUERN_SOURCE_DIR "/include/quern";
  int includes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    const std::string header = entry.path().lexically_relative(root);
    INFO(header);
    CHECK((level_of(header) < std::ssize(order) || header == "quern.hpp"));
    std::ifstream file(entry.path());
    for (std::string word, included; file >> word;) {
      if (word != "#include" || !(file >> included)) continue;
      INFO(included);
      CHECK(may_include(header, included));
      ++includes;
    }
  }
  CHECK(includes > 100);
}

TEST_CASE("each file of definitions is in its header and in one file of quern::compiled") {
  const std::filesystem::path root = QUERN_SOURCE_DIR "/include/quern";
  int files = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    const std::string name = entry.path().lexically_relative(root);
    if (!name.ends_with("-inl.hpp")) continue;
    INFO(name);
    const auto includes_it = [&](const std::filesystem::path& path) {
      return read_file(path).find("#include \"quern/" + name) != std::string::npos;
    };
    CHECK(includes_it(root / (name.substr(0, name.rfind('-')) + ".hpp")));
    CHECK(std::count_if(std::filesystem::directory_iterator(root / "compiled"), {}, includes_it) == 1);
    ++files;
  }
  CHECK(files > 0);
}

}  // namespace quern::test::layers
