#include "core/search/planner.h"

#include <cmath>
#include <functional>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using ::testing::StartsWith;

const Reshard& ReshardOf(const Plan& plan, int node, int input) {
  return plan.StrategyOf(node).reshards[input];
}

const DistAttr& Produced(const Plan& plan, int node) {
  return plan.StrategyOf(node).answer.outputs[0].dist_attr;
}

Model Linear() {
  return Model()
      .Input("x", {4, 6})
      .Parameter("w", {6, 8})
      .Node("y = matmul(x, w)");
}

TEST(PlannerTest, NamesWhatIsWrong) {
  const struct {
    std::function<void(Model&)> spoil;
    absl::string_view field, detail;
  } kCases[] = {
      {[](Model& m) { m.query.graph = {}; }, "graph.inputs:", "none"},
      {[](Model& m) { m.Input("", {1}); }, "graph.inputs[2].name:", "nothing"},
      {[](Model& m) { m.Input("x", {1}); },
       "graph.inputs[2].name:", "'x', but graph.inputs[0] already"},
      {[](Model& m) {
         m.Input("n", {2, -1});
       },
       "graph.inputs[2].tensor.shape[1]:", "'n'"},
      {[](Model& m) { m.Node("y = relu(x)"); },
       "graph.nodes[1].outputs[0]:", "'y', but graph.nodes[0] already"},
      {[](Model& m) { m.Node("a = relu(z)"); },
       "graph.nodes[1].inputs[0]:", "'z', but no input or node"},
      {[](Model& m) { m.Node("a = relu(b)").Node("b = relu(a)"); },
       "graph.nodes[1].inputs[0]:", "cycle"},
      {[](Model& m) { m.Node("a = relu(a)"); },
       "graph.nodes[1].inputs[0]:", "cycle"},
      {[](Model& m) { m.Node("a = rellu(y)"); }, "graph.nodes[1].op:", "relu"},
      {[](Model& m) { m.Node("a = matmul(y, w)"); }, "graph.nodes[1].inputs[1]",
       "in matmul('y', 'w') -> 'a'"},
      {[](Model& m) { m.Node("a, b = relu(y)"); },
       "graph.nodes[1].outputs:", "2 names"},
      {[](Model& m) { m.Node("a = replicated(y)"); },
       "graph.nodes[1].output_specs:", "cannot infer"},
      {[](Model& m) { m.Node("a = nonzero(y)"); },
       "graph.nodes[1].output_specs[0]", "known size"},
      {[](Model& m) { m.Node("a, b, _ = layer_norm(y)").Node("c = relu(_)"); },
       "graph.nodes[2].inputs[0]", "absent"},
      {[](Model& m) { m.Output("z"); }, "graph.outputs[0].name:", "'z'"},
      {[](Model& m) { m.Output("y", Placed({{0}})); },
       "graph.outputs[0].dist_attr.dims_mapping:", "'y' has 2 dims"},
      {[](Model& m) { m.Pin("z", {}); }, "graph.pins[0].tensor:", "'z'"},
      {[](Model& m) {
         m.Pin("y", Placed({{0}, {}}), {0});
       },
       "graph.pins[0].open_mesh_dims:", "'y'"},
      {[](Model& m) {
         m.At(Placed({{0}, {}})).Pin("w", {});
       },
       "graph.pins[0].dist_attr:", "graph.inputs[1] already pins it to [0,-]"},
      {[](Model& m) {
         m.Node("p = softmax(y)").Pin("p", Placed({{}, {0}}));
       },
       "graph.pins[0]: got [-,0] for 'p'", "graph.nodes[1], softmax('y')"},
      {[](Model& m) { m.query.relative_gap = NAN; }, "relative_gap:", "nan"},
      {[](Model& m) { m.query.graph.nodes.resize(kMaxGraphNodes.value + 1); },
       "graph.nodes:", "max_graph_nodes"},
      {[](Model& m) { m.Input("huge", {int64_t{1} << 62}).At(Placed({{}})); },
       "graph:", "2^63"},
  };
  for (const auto& c : kCases) {
    for (const Policy policy : {Policy::kCheapest, Policy::kPropagate}) {
      Model model = Linear();
      model.query.policy = policy;
      c.spoil(model);
      EXPECT_THAT(std::string(model.Try().status().message()),
                  AllOf(StartsWith(std::string(c.field)),
                        HasSubstr(std::string(c.detail))));
    }
  }
}

TEST(PlannerTest, PropagateReplicatesWhatIsNotPinnedAndResolvesOutputs) {
  Model model = Linear().At(Placed({{0}, {}})).Output("y");
  model.query.policy = Policy::kPropagate;
  const Plan plan = model.Try().value();
  EXPECT_EQ(plan.inputs[0].tensor.dist_attr, Placed({{}, {}}));
  EXPECT_EQ(Produced(plan, 0), Placed({{}, {}}, {0}));
  EXPECT_EQ(plan.outputs[0].tensor.dist_attr, Placed({{}, {}}));
  EXPECT_FALSE(plan.lower_bound_seconds.has_value());
}

TEST(PlannerTest, PinsHoldAlongTheirClosedMeshDims) {
  Model model = Linear()
                    .Pin("y", Placed({{}, {1}}), {0})
                    .Pin("w", Placed({{}, {1}}), {0});
  model.mesh = {2, 2};
  model.query.policy = Policy::kPropagate;
  EXPECT_EQ(Produced(model.Try().value(), 0), Placed({{}, {1}}));
  model.query.policy = Policy::kCheapest;
  // Of the ways to use the open dim, cutting w's rows leaves least to read.
  const Plan plan = model.Try().value();
  EXPECT_TRUE(model.Check().pins[0].Admits(Produced(plan, 0)));
  EXPECT_NE(Produced(plan, 0), Placed({{}, {1}}));
}

TEST(PlannerTest, PropagateChangesStrategyToMeetAPin) {
  Model model = Linear().Pin("y", Placed({{0}, {}}));
  model.query.policy = Policy::kPropagate;
  const Plan plan = model.Try().value();
  EXPECT_EQ(Produced(plan, 0), Placed({{0}, {}}));
  EXPECT_EQ(ReshardOf(plan, 0, 0).steps.at(0).kind, StepKind::kSlice);
}

TEST(PlannerTest, ReadersShareEachCopy) {
  Model model;
  model.Input("x", {4, 4}).At(Placed({{0}, {}}));
  for (int i = 0; i < 6; ++i) {
    const std::string name = absl::StrCat("y", i);
    model.Node(absl::StrCat(name, " = relu(x)"))
        .Pin(name, i % 2 == 0 ? Placed({{}, {}}) : Placed({{}, {0}}));
  }
  const Plan plan = model.Try().value();
  EXPECT_EQ(plan.cost.collectives, 2);
  for (int i = 0; i < 6; ++i) EXPECT_EQ(ReshardOf(plan, i, 0).reused, i >= 2);
}

TEST(PlannerTest, AViewTakesNoMemoryButKeepsItsBuffer) {
  Model model;
  model.mesh = {1};
  model.Input("x", {10, 10})
      .Node("a = relu(x)")
      .Node("v = transpose(a)", {{"perm", IntList{1, 0}}})
      .Node("b = relu(x)")
      .Node("c = add(v, b)");
  EXPECT_EQ(model.Try().value().peak_memory_bytes, 4 * 400);
}

TEST(PlannerTest, RepeatsAReshardOnlyIfTheBudgetDemands) {
  for (const Policy policy : {Policy::kCheapest, Policy::kPropagate}) {
    Model model;
    model.query.policy = policy;
    model.Input("x", {10, 10}).At(Placed({{0}, {}}));
    model.Input("big", {1000}).At(Placed({{}}));
    model.Node("_ = softmax(x)", {{"axis", 0.0}})
        .Node("b = relu(big)")
        .Pin("b", {})
        .Node("_ = softmax(x)", {{"axis", 0.0}});
    Plan plan = model.Try().value();
    EXPECT_TRUE(ReshardOf(plan, 2, 0).reused);

    model.cluster.memory_bytes = 200 + 2 * 4000;
    plan = model.Try().value();
    EXPECT_THAT(ReshardOf(plan, 2, 0).steps, SizeIs(1));
    EXPECT_EQ(plan.peak_memory_bytes, 8200);

    model.cluster.memory_bytes = 8199;
    EXPECT_EQ(
        model.Try().status(),
        absl::FailedPreconditionError(absl::StrCat(
            "cluster.memory_bytes: got 8199, but no plan was found that "
            "fits; the least memory reached is 8200 bytes. That peak is "
            "100% activations. What would help: ",
            model.query.policy == Policy::kPropagate ? "the policy CHEAPEST; "
                                                     : "",
            "a smaller batch; fewer pins; more processes")));
  }
}

TEST(PlannerTest, SearchesTheOrdersOfCutsThatPinsHave) {
  Model model = Model()
                    .Input("x", {64, 64})
                    .At(Placed({{1, 0}, {2, 3}}))
                    .Node("y = relu(x)");
  model.mesh = {2, 2, 2, 2};
  EXPECT_EQ(model.Try().value().cost.collectives, 0);
}

TEST(PlannerTest, MayLeaveASingleElementOnOneProcess) {
  Model model =
      Model().Input("x", {1, 1}).At(Placed({{}, {}}, {0})).Output("x");
  model.mesh = {4};
  EXPECT_EQ(model.Try().value().outputs[0].reshard.steps.at(0).kind,
            StepKind::kReduceScatter);
}

TEST(PlannerTest, FindsTheLeastMemoryWhenKernelsAreFree) {
  Model model = Linear().Node("z = softmax(y)").TrainOn("z");
  model.mesh = {2, 2};
  model.cluster.memory_bytes = 1;
  const absl::Status usual = model.Try().status();
  model.cluster.flops_per_second = model.cluster.memory_bytes_per_second = 1e30;
  EXPECT_EQ(model.Try().status(), usual);
}

TEST(PlannerTest, PlansAGraphWithoutNodes) {
  const Plan plan =
      Model().Input("x", {4}).At(Placed({{0}})).Output("x", {}).Try().value();
  EXPECT_EQ(plan.cost.collectives, 1);
  // The shard, the whole, and the gather's buffer.
  EXPECT_EQ(plan.peak_memory_bytes, 8 + 16 + 16);
}

TEST(PlannerTest, RefusesTablesPastTheLimitButPropagates) {
  Model model = Linear();
  model.mesh = Shape(12, 2);
  EXPECT_THAT(std::string(model.Try().status().message()),
              HasSubstr("max_search_entries"));
  model.query.policy = Policy::kPropagate;
  EXPECT_TRUE(model.Try().ok());
}

TEST(PlannerTest, StopsInEveryPhase) {
  Model model;
  model.mesh = {2, 2, 2};
  model.Input("h0", {8, 8});
  for (int i = 0; i < 300; ++i) {
    model.Parameter(absl::StrCat("w", i), {8, 8})
        .Node(absl::StrCat("h", i + 1, " = matmul(h", i, ", w", i, ")"));
  }
  model.TrainOn("h300").query.relative_gap = 0.1;
  int polls = 0;
  int last_poll = -1;
  model.stop = Stop([&] {
    return ++polls == last_poll ? absl::CancelledError() : absl::OkStatus();
  });
  ASSERT_TRUE(model.Try().ok());
  const int all_polls = polls;
  ASSERT_GT(all_polls, 8);
  for (last_poll = 1; last_poll <= all_polls; last_poll *= 2) {
    polls = 0;
    EXPECT_EQ(model.Try().status(), absl::CancelledError());
    EXPECT_EQ(polls, last_poll);
  }
}

}  // namespace
}  // namespace shardplan
