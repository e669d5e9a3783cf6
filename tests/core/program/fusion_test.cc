#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/program/step.h"
#include "core/rules/registry.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

Model Square() {
  Model model;
  model.mesh = {1};
  model.Input("x", {8, 8}).Parameter("w", {8, 8});
  return model;
}

// Each node with operands in registers, as "relu<x>y": it does not read x, and
// does not write y.
std::string Spared(const Model& model, int microbatches = 1) {
  RuleBook rules(BuiltinRules());
  const Program program =
      MakeStep(model.query.graph, {model.query.training, /*fused=*/true},
               {.microbatches = microbatches}, rules, {}, model.stop)
          .value();
  std::vector<std::string> nodes;
  for (const Node& node : program.nodes) {
    const TypedOp& op = program.ops[node.op];
    std::string text;
    const auto add = [&](const char* mark, const Ids& ids, const auto& slots) {
      for (size_t i = 0; i < ids.size(); ++i) {
        if (slots[i].passes != 0) continue;
        absl::StrAppend(&text, mark, program.tensors[ids[i]].name);
      }
    };
    add("<", node.inputs, op.signature.inputs);
    add(">", node.outputs, op.signature.outputs);
    if (!text.empty()) nodes.push_back(absl::StrCat(op.rule->op, text));
  }
  return absl::StrJoin(nodes, " ");
}

TEST(FusionTest, FindsChains) {
  const struct {
    absl::string_view why;
    std::vector<absl::string_view> nodes;
    absl::string_view want;
  } kCases[] = {
      {"a chain",
       {"a = relu(x)", "b = exp(a)", "y = tanh(b)"},
       "relu>a exp<a>b tanh<b"},
      {"a matmul is no link",
       {"a = relu(x)", "b = matmul(a, w)", "y = exp(b)"},
       ""},
      {"nor is a softmax", {"a = relu(x)", "b = softmax(a)", "y = exp(b)"}, ""},
      {"nor a sum", {"a = relu(x)", "b = sum(a)", "y = exp(b)"}, ""},
      {"a node waits for its reader",
       {"a = silu(x)", "b = matmul(x, w)", "y = multiply(a, b)"},
       "silu>a multiply<a"},
      {"what others read is written",
       {"a = relu(x)", "b = exp(a)", "y = matmul(a, b)"},
       "exp<a"},
      {"no path leaves a chain and comes back",
       {"a = relu(x)", "b = matmul(a, w)", "y = add(a, b)"},
       ""},
      {"an input is read once",
       {"a = relu(x)", "y = multiply(a, x)"},
       "relu>a multiply<a<x"},
      {"a view is no break",
       {"a = relu(x)", "b = flatten(a)", "y = exp(b)"},
       "relu>a exp<b"},
      {"a smaller tensor has a kernel of its own",
       {"a = sum(x)", "b = exp(a)", "y = add(x, b)"},
       ""},
  };
  for (const auto& c : kCases) {
    Model model = Square();
    for (const absl::string_view node : c.nodes) model.Node(node);
    EXPECT_EQ(Spared(model.Output("y")), c.want) << c.why;
  }
}

TEST(FusionTest, WritesOutputsAndStopsAtSegments) {
  Model model = Square();
  model.Node("a = relu(x)").Node("y = exp(a)").Output("y").Output("a");
  EXPECT_EQ(Spared(model), "exp<a");
  model.query.graph.nodes[0].scope = "layers.0";
  model.query.graph.nodes[1].scope = "layers.1";
  EXPECT_EQ(Spared(model), "");
}

TEST(FusionTest, WritesWhatTheBackwardPassReads) {
  Model model = Square();
  model.Node("a = matmul(x, w)").Node("b = sin(a)").Node("y = cos(b)");
  model.TrainOn("y");
  const std::string chains =
      "cos<b sum_grad>y@GRAD cos_grad<y@GRAD>b@GRAD sin_grad<b@GRAD";
  EXPECT_EQ(Spared(model), chains);
  EXPECT_EQ(Spared(model, /*microbatches=*/4),
            chains + " matmul_grad>w@GRAD add_n<w@GRAD");
}

TEST(FusionTest, AChainCostsAsMuchAsOneKernel) {
  for (const ClusterSpec& cluster :
       {ClusterSpec(), ClusterSpec{.hardware = Hardware{"h100"}}}) {
    Model one = Square(), three = Square();
    one.cluster = three.cluster = cluster;
    one.Node("y = relu(x)").Output("y");
    three.Node("a = relu(x)")
        .Node("b = exp(a)")
        .Node("y = tanh(b)")
        .Output("y");
    const double seconds = one.Try().value().cost.seconds();
    EXPECT_DOUBLE_EQ(three.Try().value().cost.seconds(), 3 * seconds);
    three.query.fused = true;
    EXPECT_DOUBLE_EQ(three.Try().value().cost.seconds(), seconds);
  }
}

}  // namespace
}  // namespace shardplan
