#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/plan/assemble.h"
#include "core/plan/follow.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using ::testing::StartsWith;

Model Square() { return Model().Input("x", {4, 4}).Parameter("w", {4, 4}); }

std::vector<int> Served(const Plan& plan) {
  std::vector<int> served;
  for (const Plan::Node& node : plan.nodes) {
    if (node.role != Role::kForward) served.push_back(node.backward_of);
  }
  return served;
}

TEST(TrainingTest, SumsTheGradientsOfATiedWeight) {
  const Plan plan = Square()
                        .Node("a = matmul(x, w)")
                        .Node("b = matmul(a, w)")
                        .TrainOn("b")
                        .Try()
                        .value();
  EXPECT_THAT(Lines(plan, 3),
              ElementsAre("loss@GRAD = full_like(loss)",
                          "b@GRAD = sum_grad(b, loss@GRAD)",
                          "a@GRAD, w@GRAD.0 = matmul_grad(a, w, b@GRAD)",
                          "_, w@GRAD.1 = matmul_grad(x, w, a@GRAD)",
                          "w@GRAD = add_n(w@GRAD.0, w@GRAD.1)"));
  EXPECT_THAT(Served(plan), ElementsAre(2, 2, 1, 0, 0));
  ASSERT_THAT(plan.outputs, SizeIs(2));
  EXPECT_EQ(plan.outputs[1].gradient_of, "w");
  EXPECT_EQ(plan.outputs[1].tensor, plan.inputs[1].tensor);
}

TEST(TrainingTest, TrainsThroughAProductWithIntegers) {
  const Plan plan = Square()
                        .Input("mask", {4, 4}, DType::kInt64)
                        .Node("a = multiply(mask, w)")
                        .Node("b = add(w, a)")
                        .TrainOn("b")
                        .Try()
                        .value();
  EXPECT_THAT(Lines(plan),
              Contains("_, w@GRAD.1 = multiply_grad(mask, w, a@GRAD)"));
}

TEST(TrainingTest, SkipsWhatNoTrainedParameterNeeds) {
  Model model = Square();
  model.Parameter("frozen", {4, 4}).Frozen().Parameter("unused", {4, 4});
  model.Node("a = matmul(x, frozen)")
      .Node("unread = relu(unused)")
      .Node("b = add(a, w)")
      .TrainOn("b");
  model.mesh = {1};
  const Plan plan = model.Try().value();
  EXPECT_THAT(Served(plan), ElementsAre(3, 3, 2));
  EXPECT_THAT(plan.outputs, SizeIs(2));
  // Four inputs, w's state, and then a, b, and the loss or their gradients.
  EXPECT_EQ(plan.peak_memory_bytes, 4 * 64 + 16 * 12 + 2 * 64 + 4);
}

TEST(TrainingTest, SendsNothingBackThroughAStop) {
  const Plan plan = Square()
                        .Node("a = relu(w)")
                        .Node("b = stop_gradient(a)")
                        .Node("c = multiply(b, w)")
                        .TrainOn("c")
                        .Try()
                        .value();
  EXPECT_EQ(Lines(plan).back(), "_, w@GRAD = multiply_grad(b, w, c@GRAD)");
}

TEST(TrainingTest, TakesACustomResultsDtypeFromItsNode) {
  Model model = Square().Input("ids", {4}, DType::kInt64);
  model.custom_rules = {{.op = "pick", .signature = "n, v h -> n h, n"}};
  model.Node("rows, ranks = pick(ids, w)");
  model.query.graph.nodes.back().output_specs = {
      {.shape = {4, 4}}, {.shape = {4}, .dtype = DType::kInt64}};
  const Plan plan = model.TrainOn("rows").Try().value();
  EXPECT_EQ(Lines(plan).back(),
            "_, w@GRAD = pick_grad(ids, w, rows@GRAD, ranks@GRAD)");
}

TEST(TrainingTest, NamesWhatOnlyTheBackwardPassReads) {
  const Plan plan =
      Square()
          .Input("w@GRAD", {1})
          .Node("a = layer_norm(w)")
          .Node("b, _ = split_with_num(a)", {{"axis", 0.0}, {"num", 2.0}})
          .TrainOn("b")
          .Try()
          .value();
  EXPECT_THAT(
      Lines(plan),
      AllOf(
          Contains("a, layer_norm_0.out1, layer_norm_0.out2 = layer_norm(w)"),
          Contains(
              "split_with_num_1.out1@GRAD = full_like(split_with_num_1.out1)"),
          Contains(StartsWith("w@GRAD~"))));
}

TEST(TrainingTest, GradientsGetTheForwardDefaultsAndOnlyTheirOwnAttributes) {
  const Plan plan = Square()
                        .Node("a = pow(w)")
                        .Node("b = reshape(a)", {{"shape", IntList{16}}})
                        .TrainOn("b")
                        .Try()
                        .value();
  EXPECT_THAT(plan.nodes[5].node.attrs, SizeIs(0));
  ASSERT_THAT(plan.nodes[6].node.attrs, SizeIs(1));
  EXPECT_EQ(plan.nodes[6].node.attrs[0].value, AttrValue(1.0));
}

TEST(TrainingTest, AGradientHasItsTensorsDType) {
  const Plan plan = Model()
                        .Input("x", {4}, DType::kBFloat16)
                        .Parameter("w", {4})
                        .Node("a = stack(x, w)")
                        .TrainOn("a")
                        .Try()
                        .value();
  EXPECT_EQ(plan.outputs[1].tensor, plan.inputs[1].tensor);
}

TEST(TrainingTest, UsesACustomGradientRuleIfThereIsOne) {
  Model model = Square().Node("a = mix(w)").TrainOn("a");
  model.custom_rules = {{.op = "mix", .signature = "i j -> i j"}};
  const auto gradient = [&] {
    const Plan plan = model.Try().value();
    return plan.StrategyOf(4).answer.outputs[0].dist_attr;
  };
  EXPECT_NE(gradient(), Placed({{}, {}}));
  model.custom_rules.push_back(
      {.op = "mix_grad", .signature = "i j, i j -> i j", .whole = {"i", "j"}});
  EXPECT_EQ(gradient(), Placed({{}, {}}));
}

// A weight that is read through a view must not seem free to keep.
TEST(TrainingTest, GathersAStoredWeightAgainForTheBackwardPass) {
  Model model;
  model.mesh = {8};
  model.query.relative_gap = 0.02;
  model.Input("h0", {8, 64}).At(Placed({{0}, {}}));
  for (int i = 0; i < 16; ++i) {
    const std::string n = absl::StrCat(i);
    model.Parameter("w" + n, {64, 64})
        .Node(absl::StrCat("t", n, " = transpose(w", n, ")"),
              {{"perm", IntList{1, 0}}})
        .Node(absl::StrCat("h", i + 1, " = matmul(h", n, ", t", n, ")"))
        .Pin(absl::StrCat("h", i + 1), Placed({{0}, {}}));
  }
  model.TrainOn("h16");
  constexpr int64_t kWeightBytes = int64_t{64} * 64 * 4;
  model.cluster.memory_bytes = 13 * kWeightBytes;
  const Plan plan = model.Try().value();
  EXPECT_LE(plan.cost.seconds(), *plan.lower_bound_seconds * 1.02);
  const PricedAnswer& first = plan.StrategyOf(plan.nodes.size() - 2);
  EXPECT_EQ(first.reshards[1].steps.at(0).kind, StepKind::kAllGather);
}

TEST(TrainingTest, SumsMoreGradientsThanOneOpTakes) {
  Model model = Model().Input("h0", {2}).Parameter("w", {2});
  const auto readers = static_cast<int>(kMaxOperands.value + 2);
  for (int i = 0; i < readers; ++i) {
    model.Node(absl::StrCat("h", i + 1, " = add(h", i, ", w)"));
  }
  model.TrainOn(absl::StrCat("h", readers)).query.relative_gap = 0.01;
  EXPECT_EQ(Lines(model.Try().value()).back(),
            "w@GRAD = add_n(w@GRAD.4095.sum, w@GRAD.4096, w@GRAD.4097)");
}

TEST(TrainingTest, RefusesRatherThanLoseAGradient) {
  const struct {
    std::function<void(Model&)> build;
    absl::string_view field, detail;
  } kCases[] = {
      {[](Model& m) { m.query.training = {"nope"}; },
       "training.loss:", "'nope'"},
      {[](Model& m) { m.Node("a = relu(w)").query.training = {"a"}; },
       "training.loss:", "float32[4, 4]"},
      {[](Model& m) { m.TrainOn("x"); }, "training.loss:", "no parameter"},
      {[](Model& m) {
         m.TrainOn("w").query.training = {"loss", -1};
       },
       "training.optimizer_bytes_per_element:", "-1"},
      {[](Model& m) { m.Node("a = floor_divide(w, x)").TrainOn("a"); },
       "graph.nodes[0]: got floor_divide('w', 'x')", "no gradient rule"},
      {[](Model& m) { m.Node("_, mean = layer_norm(w)").TrainOn("mean"); },
       "graph.nodes[0]:", "takes no gradient of 'mean'"},
      {[](Model& m) {
         m.Node("_, a = cross_entropy_with_softmax(x, w)",
                {{"soft_label", true}})
             .TrainOn("a");
       },
       "graph.nodes[0]:", "gives no gradient of 'w'"},
      {[](Model& m) {
         m.TrainOn("w").query.graph.inputs[1].tensor.dtype = DType::kInt8;
         m.query.graph.nodes[0].inputs = {"x"};
       },
       "graph.inputs[1].tensor.dtype:", "frozen"},
  };
  for (const auto& c : kCases) {
    Model model = Square();
    c.build(model);
    EXPECT_THAT(std::string(model.Try().status().message()),
                AllOf(StartsWith(std::string(c.field)),
                      HasSubstr(std::string(c.detail))));
  }
}

TEST(TrainingTest, RefusesAGivenGradientThatIsCutAlongASizeOf1) {
  Model model;
  model.Parameter("w", {1, 4})
      .Node("y = tanh(w)")
      .Output("y", Placed({{0}, {}}));
  model.query.training = {.output_gradients = {"y"}};
  EXPECT_THAT(
      std::string(model.Try().status().message()),
      ::testing::StartsWith(
          "graph.outputs[0].dist_attr: got a cut along a dim of size 1"));
}

// The time and the held bytes of a stack of the guide's layers.
std::pair<double, double> AtZeroLevel(int level, bool overlap, int layers) {
  Model model = {.mesh = {8}, .cluster = {.links = {{50e9, 0}}}};
  model.Input("x0", {int64_t{8} * 16384, 8192}, DType::kBFloat16)
      .At(Placed({{0}, {}}));
  for (int i = 0; i < layers; ++i) {
    model.Parameter(absl::StrCat("w", i), {8192, 8192}).At(Placed({{0}, {}}));
    const std::string result = absl::StrCat("x", i + 1);
    model.Node(absl::StrCat(result, " = matmul(x", i, ", w", i, ")"))
        .In(absl::StrCat("layer.", i))
        .Pin(result, Placed({{0}, {}}));
  }
  model.TrainOn(absl::StrCat("x", layers));
  model.query.training = {.loss = "loss",
                          .compute_dtype = DType::kBFloat16,
                          .microbatches = 8,
                          .overlap = overlap};
  const ProcessMesh mesh = model.Mesh();
  const Pricing pricing = {Cluster::Create(mesh, model.cluster).value()};
  const Program program = model.Check();
  const Timeline timeline(program);
  WorkMeter meter("graph", kMaxGraphWork, pricing.stop);
  const PlanContext context = {mesh,  pricing, program,     timeline,
                               false, meter,   pricing.stop};
  const Decisions held =
      FollowPins(context, CopyReuse::kAcrossMicrobatches).value();
  Decisions decisions =
      level == 1 ? held : FollowPins(context, CopyReuse::kWithinPass).value();
  if (level == 2) decisions.reuses = held.reuses;
  const Plan plan = Assemble(context, model.query.graph, decisions).value();
  EXPECT_EQ(plan.summary.input_groups.back().zero_level, level);
  const Summary::Memory& memory = plan.summary.memory;
  return {plan.seconds(), plan.peak_memory_bytes - memory.activations_bytes};
}

TEST(TrainingTest, AgreesWithTheGuidesWorkedExample) {
  const struct {
    int level;
    double milliseconds, overlapped_milliseconds, megabytes;
  } kCases[] = {
      {1, 142.3, 136.6, 520}, {2, 172.4, 140.1, 285}, {3, 207.6, 146.8, 151}};
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.level);
    for (const bool overlap : {false, true}) {
      const auto [seconds, bytes] = AtZeroLevel(c.level, overlap, 4);
      const auto [more_seconds, more_bytes] = AtZeroLevel(c.level, overlap, 5);
      EXPECT_NEAR(1e3 * (more_seconds - seconds),
                  overlap ? c.overlapped_milliseconds : c.milliseconds, 0.05);
      EXPECT_NEAR((more_bytes - bytes) / 1e6, c.megabytes, 0.5);
    }
  }
}

}  // namespace
}  // namespace shardplan
