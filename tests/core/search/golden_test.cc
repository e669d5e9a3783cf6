// Plans as text, so that a change to the cost model or the search is a diff
// that can be read. `./dev generate` writes the files again.
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/core/support/text.h"
#include "tests/core/support/transformer.h"

namespace shardplan {
namespace {

void ExpectGolden(absl::string_view name, const std::string& text) {
  const std::string path = absl::StrCat(SHARDPLAN_GOLDEN, "/", name, ".txt");
  if (std::getenv("SHARDPLAN_WRITE_GOLDEN")) std::ofstream(path) << text;
  std::ostringstream golden;
  golden << std::ifstream(path).rdbuf();
  EXPECT_EQ(text, golden.str()) << path;
}

void ExpectGolden(absl::string_view name, const Model& model) {
  ExpectGolden(name,
               FormatPlan(model.Try().value(), PlacementText({"dp", "tp"})));
}

Model Mlp(int64_t rows) {
  Model model = {.mesh = {8}, .cluster = {}};
  return model.Input("x", {rows, 4096})
      .At(Placed({{0}, {}}))
      .Parameter("up", {4096, 16384})
      .Parameter("down", {16384, 4096})
      .Node("h = matmul(x, up)")
      .Node("a = gelu(h)")
      .Node("y = matmul(a, down)")
      .TrainOn("y");
}

TEST(GoldenTest, BackwardPass) {
  ExpectGolden("transformer_program", FormatProgram(Transformer(1).Check()));
}

TEST(GoldenTest, ManyRowsAreDataParallel) {
  ExpectGolden("mlp_data_parallel", Mlp(1 << 18));
}

TEST(GoldenTest, ABudgetShardsTheWeights) {
  Model model = Mlp(1 << 18);
  model.cluster.memory_bytes = 8'500'000'000;
  ExpectGolden("mlp_budget", model);
}

TEST(GoldenTest, FewRowsAreTensorParallel) {
  ExpectGolden("mlp_tensor_parallel", Mlp(256));
}

TEST(GoldenTest, TransformerLayer) {
  Model model = Transformer(1);
  model.query.relative_gap = 0;
  ExpectGolden("transformer", model);
}

}  // namespace
}  // namespace shardplan
