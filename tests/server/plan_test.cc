// PlanGraph on the wire. How good its plans are is tested in graph/ and plans/.
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using Request = v1::PlanGraphRequest;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

class PlanTest : public ServerFixture {
 protected:
  v1::PlanGraphResponse Plan(const std::string& request) const {
    return FromReply<v1::PlanGraphResponse>(Call(kPlanGraph, request));
  }
  // `text` is merged into a perceptron of two layers.
  static std::string Changed(absl::string_view text = "") {
    return Perceptron(2).SerializeAsString() +
           FromText<Request>(text).SerializeAsString();
  }
};

TEST_F(PlanTest, AnswersInFull) {
  v1::PlanGraphResponse plan = Plan(PlanBytes(R"(
      process_mesh { shape: 2 } policy: PROPAGATE
      cluster { links { bytes_per_second: 16 } memory_bytes_per_second: 16 }
      graph {
        inputs { name: "w" parameter: true frozen: true
                 tensor { shape: 4 dist_attr { dims_mapping: 0 } } }
        nodes { op: "relu" inputs: "w" outputs: "y" }
        outputs { name: "y" dist_attr {} } })"));
  EXPECT_THAT(plan.fingerprint(), testing::MatchesRegex("[0-9a-f]{64}"));
  plan.clear_fingerprint();
  const v1::PlanSummary summary = plan.summary();
  plan.clear_summary();
  constexpr char kTotal[] =
      "cost { seconds: 1.5 communication_seconds: 0.5 compute_seconds: 1 "
      "bytes_sent: 8 collectives: 1 }";
  constexpr char kCut[] =
      "{ shape: 4 dtype: 'float32' dist_attr { dims_mapping: 0 } }";
  constexpr char kGather[] =
      "cost { seconds: 0.5 communication_seconds: 0.5 bytes_sent: 8 "
      "collectives: 1 }";
  // At the peak, w, both copies of y and the gather's buffer are held.
  ExpectMessage(
      plan,
      absl::StrCat("inputs { name: 'w' parameter: true frozen: true tensor ",
                   kCut, R"(}
      nodes { node { op: "relu" inputs: "w" outputs: "y" }
              strategy { reshards { cost {} } cost { seconds: 1 compute_seconds: 1 }
                         inputs )",
                   kCut, " outputs ", kCut, R"(} role: FORWARD }
      outputs { name: "y" after_node: 0
                tensor { shape: 4 dtype: "float32" dist_attr { dims_mapping: -1 } }
                reshard { steps { kind: ALL_GATHER mesh_dims: 0 gathered_dim: 0
                                  result { dims_mapping: -1 } )",
                   kGather, "}", kGather, R"(} }
      description {
        model: "a model with 4 parameters"
        hardware: "2 devices of 400 TFLOP/s, priced by raw rates"
        parallelism: "2-way replication: the devices hold copies, and do the same work." }
      peak_memory_bytes: 48 )",
                   kTotal));
  ExpectMessage(
      summary,
      absl::StrCat(
          "traffic { kind: ALL_GATHER mesh_dims: 0 ", kGather, "}",
          R"(time { forward { seconds: 1 compute_seconds: 1 } backward {} gradients {} activations {}
                recomputation {} optimizer {} sends {}
                weights { seconds: 0.5 communication_seconds: 0.5 bytes_sent: 8 collectives: 1 } }
         memory { weights_bytes: 8 copies_bytes: 24 buffers_bytes: 16 node: 0 }
         memory_curve { weights_bytes: 8 copies_bytes: 24 buffers_bytes: 16 node: 0 }
         input_groups { names: "w" count: 1 }
         section_groups { name: "w" )",
          kTotal, R"(
                          sections { name: "w" node_count: 1 inputs: 0 )",
          kTotal, "} }"));
}

TEST_F(PlanTest, RepeatsEachNodeAsItWasGiven) {
  const std::vector<std::string> nodes = {
      R"(op: "sum" inputs: "x" outputs: "a" attrs {
           fields { key: "axis" value { list_value { values { number_value: -1 } } } }
           fields { key: "keepdim" value { bool_value: true } }
           fields { key: "dtype" value { string_value: "float64" } } })",
      R"(op: "cast" inputs: "a" outputs: "b" attrs {
           fields { key: "dtype" value { string_value: "float16" } } })",
      R"(op: "elu" inputs: "b" outputs: "c" attrs {
           fields { key: "alpha" value { number_value: 0.25 } } })",
      R"(op: "swiglu" inputs: ["x", ""] outputs: "")",
      R"(op: "mine" inputs: "c" outputs: "d" scope: "layers.3")",
      R"(op: "replicated" inputs: "d" outputs: "e"
         output_specs { shape: 3 dtype: "int8" dist_attr { dims_mapping: -1 } })"};
  const v1::PlanGraphResponse plan = Plan(PlanBytes(
      absl::StrCat("custom_rules { op: 'mine' signature: 'a b -> b a' } graph {"
                   "inputs { name: 'x' tensor { shape: [4, 6] } } outputs { "
                   "name: 'e' } nodes {",
                   absl::StrJoin(nodes, "} nodes {"), "} }")));
  ASSERT_EQ(plan.nodes_size(), std::ssize(nodes));
  for (int i = 0; i < plan.nodes_size(); ++i) {
    ExpectMessage(plan.nodes(i).node(), nodes[i]);
  }
}

TEST_F(PlanTest, TrainingAddsBackwardNodesAndGradients) {
  const v1::PlanGraphResponse plan = Plan(Changed());
  constexpr int kForwardNodes = 5;
  ASSERT_GT(plan.nodes_size(), kForwardNodes);
  std::set<int> served;
  for (int i = 0; i < plan.nodes_size(); ++i) {
    EXPECT_EQ(plan.nodes(i).has_backward_of(), i >= kForwardNodes) << i;
    if (i >= kForwardNodes) served.insert(plan.nodes(i).backward_of());
  }
  EXPECT_THAT(served, testing::ElementsAre(0, 1, 2, 3, 4));
  std::vector<std::string> gradients;
  for (const auto& output : plan.outputs())
    gradients.push_back(output.gradient_of());
  EXPECT_THAT(gradients, testing::ElementsAre("", "w0", "w1"));
}

TEST_F(PlanTest, HonoursThePolicyAndTheGap) {
  const v1::PlanGraphResponse followed = Plan(Changed("policy: PROPAGATE"));
  const v1::PlanGraphResponse searched = Plan(Changed());
  EXPECT_FALSE(followed.has_lower_bound_seconds());
  EXPECT_LT(searched.cost().seconds(), followed.cost().seconds());
  EXPECT_EQ(Plan(Changed("policy: CHEAPEST")).fingerprint(),
            searched.fingerprint());
  const v1::PlanGraphResponse exact = Plan(Changed("relative_gap: 0"));
  EXPECT_NEAR(exact.lower_bound_seconds() / exact.cost().seconds(), 1, 1e-6);
}

TEST_F(PlanTest, CountsOptimizerStateAndKeepsToTheBudget) {
  const auto peak = [this](const std::string& training) {
    return Plan(Changed("policy: PROPAGATE training {" + training + "}"))
        .peak_memory_bytes();
  };
  constexpr int kTrainedElements = 2 * 8 * 8;
  EXPECT_EQ(peak("") - peak("optimizer_bytes_per_element: 0"),
            12 * kTrainedElements);

  const int64_t budget = peak("") / 2;
  EXPECT_LE(Plan(Changed(absl::StrCat("cluster { memory_bytes: ", budget, "}")))
                .peak_memory_bytes(),
            budget);
  ExpectError(Call(kPlanGraph, Changed("cluster { memory_bytes: 1 }")).status(),
              absl::StatusCode::kFailedPrecondition, "cluster.memory_bytes",
              "");
}

TEST_F(PlanTest, APinLeavesItsOpenMeshDimsToThePlanner) {
  const auto placement = [this](const std::string& open) {
    const auto plan =
        Plan(Changed("graph { pins { tensor: 'y0' " + open + "} }"));
    return plan.nodes().empty() ? ""
                                : plan.nodes(0)
                                      .strategy()
                                      .outputs(0)
                                      .dist_attr()
                                      .ShortDebugString();
  };
  const std::string whole = "dims_mapping: -1 dims_mapping: -1";
  EXPECT_EQ(placement(""), whole);
  EXPECT_NE(placement("open_mesh_dims: 1"), whole);
}

TEST_F(PlanTest, FingerprintTellsPlansApartAndNotTheirSpelling) {
  const std::string base = Plan(Changed()).fingerprint();
  for (const char* same :
       {"process_mesh { dim_names: ['dp', 'tp'] }",
        "process_mesh { process_ids: [0, 1, 2, 3] }", "relative_gap: 0.01"}) {
    EXPECT_EQ(Plan(Changed(same)).fingerprint(), base) << same;
  }
  for (const char* other :
       {"process_mesh { process_ids: [0, 1, 3, 2] }", "policy: PROPAGATE",
        "graph { inputs { name: 'unread' tensor {} } }",
        "graph { nodes { op: 'relu' inputs: 'x0' outputs: '' } }",
        "graph { outputs { name: 'y0' } }"}) {
    EXPECT_NE(Plan(Changed(other)).fingerprint(), base) << other;
  }
}

TEST_F(PlanTest, SameBytesWithAnyNumberOfThreads) {
  // A map's order differs from process to process.
  const std::string request =
      Perceptron(20).SerializeAsString() + FromText<Request>(R"(
      cluster { memory_bytes: 15000 }
      graph { nodes { op: "sum" inputs: "x1" outputs: "" attrs {
        fields { key: "axis" value { list_value {} } }
        fields { key: "keepdim" value { bool_value: true } }
        fields { key: "dtype" value { string_value: "float64" } } } } })")
                                               .SerializeAsString();
  const absl::StatusOr<std::string> first = Call(kPlanGraph, request);
  ASSERT_TRUE(first.ok()) << first.status();
  for (const char* flag : {"--plan_workers=1", "--plan_workers=7"}) {
    Start({flag});
    std::vector<std::unique_ptr<OpenCall>> calls(7);
    // An empty graph adds nothing, but keeps the calls from sharing a search.
    std::string spelling = request;
    for (auto& call : calls) {
      spelling += BytesField(Request::kGraphFieldNumber, "");
      call = channel().Open(kPlanGraph, spelling);
    }
    for (const auto& call : calls) EXPECT_TRUE(call->Finish() == first) << flag;
  }
}

TEST_F(PlanTest, PlansTheTrainingOfAHundredThousandNodes) {
  constexpr int kLayers = 50'000;
  const v1::PlanGraphResponse plan =
      Plan(Perceptron(kLayers).SerializeAsString());
  EXPECT_GT(plan.nodes_size(), 4 * kLayers);
  EXPECT_EQ(plan.outputs_size(), 1 + kLayers);
  EXPECT_LE(plan.cost().seconds(), 1.01 * plan.lower_bound_seconds());
}

TEST_F(PlanTest, HasMetrics) {
  const v1::PlanGraphResponse plan = Plan(Changed());
  Plan(Changed("policy: PROPAGATE"));
  ASSERT_FALSE(Call(kPlanGraph).ok());
  const Samples samples = Scrape();
  const auto value = [&](const std::string& name) {
    return samples.by_series.at("shardplan_plan_" + name);
  };
  EXPECT_EQ(value("duration_seconds_count"), 2);
  EXPECT_GT(value("duration_seconds_sum"), 0);
  EXPECT_EQ(value("graph_nodes_sum"), 10);
  EXPECT_EQ(value("gap_ratio_count"), 1);
  EXPECT_NEAR(value("gap_ratio_sum"),
              plan.cost().seconds() / plan.lower_bound_seconds() - 1, 1e-9);
}

struct Refusal {
  std::string why, given, field, detail;
  absl::StatusCode code = kInvalid;
};

TEST_F(PlanTest, RefusesBadOptions) {
  const Refusal kCases[] = {
      {"an unknown policy", "policy: 3", "policy", "got 3"},
      {"a negative gap", "relative_gap: -0.5", "relative_gap", "got -0.5"},
      {"a gap of NaN", "relative_gap: nan", "relative_gap", "got nan"},
      {"an infinite gap", "relative_gap: inf", "relative_gap", "got inf"},
      {"negative state", "training { optimizer_bytes_per_element: -1 }",
       "training.optimizer_bytes_per_element", "got -1"},
      {"state of NaN", "training { optimizer_bytes_per_element: nan }",
       "training.optimizer_bytes_per_element", "got nan"},
      {"an unknown loss", "training { loss: 'cost' }", "training.loss",
       "'cost'"},
      {"a loss that is no scalar", "training { loss: 'x1' }", "training.loss",
       "'x1'"},
      {"a bad mesh", "process_mesh { shape: 0 }", "process_mesh.shape[2]",
       "got 0"},
      {"a bad cluster", "cluster { links {} }", "cluster.links", "2 dims"},
      {"a bad rule", "custom_rules { op: 'relu' }", "custom_rules[0].op",
       "built-in"},
  };
  for (const Refusal& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectError(Call(kPlanGraph, Changed(c.given)).status(), c.code, c.field,
                c.detail);
  }
  ExpectError(Call(kPlanGraph, PlanBytes("")).status(), kInvalid, "graph",
              "required");
}

TEST_F(PlanTest, AGraphsErrorNamesTheNodeOrTensor) {
  const Refusal kCases[] = {
      {"a cycle",
       "nodes { op: 'relu' inputs: 'b' outputs: 'a' } nodes { op: 'relu' "
       "inputs: 'a' outputs: 'b' }",
       "nodes[5].inputs[0]", "'b'"},
      {"an unknown operand", "nodes { op: 'relu' inputs: 'z' outputs: 'a' }",
       "nodes[5].inputs[0]", "'z'"},
      {"an unknown output", "outputs { name: 'z' }", "outputs[1].name", "'z'"},
      {"a pin on nothing", "pins { tensor: 'z' }", "pins[0].tensor", "'z'"},
      {"an input's name twice", "inputs { name: 'w0' tensor {} }",
       "inputs[3].name", "'w0'"},
      {"a result's name twice",
       "nodes { op: 'relu' inputs: 'x0' outputs: 'y1' }", "nodes[5].outputs[0]",
       "'y1'"},
      {"an unknown op", "nodes { op: 'rellu' inputs: 'x0' outputs: 'a' }",
       "nodes[5].op", "relu", absl::StatusCode::kNotFound},
      {"a wrong shape",
       "nodes { op: 'matmul' inputs: ['x0', 'x1'] outputs: 'a' }",
       "nodes[5].inputs[1].shape", "[16, 8]"},
      {"no tensor", "inputs { name: 'z' }", "inputs[3].tensor", "'z'"},
      {"a negative size", "inputs { name: 'z' tensor { shape: -2 } }",
       "inputs[3].tensor.shape[0]", "'z'"},
      {"an unknown size", "inputs { name: 'z' tensor { shape: -1 } }",
       "inputs[3].tensor.shape[0]", "'z'"},
      {"an attribute without a value",
       "nodes { op: 'elu' outputs: 'a' attrs { fields { key: 'alpha' value {} "
       "} } }",
       "nodes[5].attrs['alpha']", "'a'"},
      {"a bad spec",
       "nodes { op: 'replicated' output_specs { dtype: 'real' } }",
       "nodes[5].output_specs[0].dtype", "'replicated'"},
      {"an output off the mesh",
       "outputs { name: 'y0' dist_attr { dims_mapping: [2, -1] } }",
       "outputs[1].dist_attr.dims_mapping[0]", "'y0'"},
      {"an output of another rank",
       "outputs { name: 'y0' dist_attr { multi_dims_mapping {} } }",
       "outputs[1].dist_attr.multi_dims_mapping", "'y0'"},
      {"a pin of another rank",
       "pins { tensor: 'y0' dist_attr { dims_mapping: 0 } }",
       "pins[0].dist_attr.dims_mapping", "'y0'"},
      {"a pin of no tensor's rank",
       "pins { dist_attr {" + Repeat(" dims_mapping: -1", 33) + "} }",
       "pins[0].dist_attr.dims_mapping", "max_tensor_rank"},
      {"a partial that the dtype cannot hold",
       "pins { tensor: 'y0' dist_attr { partial { reduce: ANY } } }",
       "pins[0].dist_attr.partial", "'y0'"},
      {"an open mesh dim off the mesh",
       "pins { tensor: 'y0' open_mesh_dims: 2 }", "pins[0].open_mesh_dims[0]",
       "2 dims"},
      {"an open mesh dim twice", "pins { tensor: 'y0' open_mesh_dims: [1, 1] }",
       "pins[0].open_mesh_dims[1]", "twice"},
      {"an open mesh dim that is used",
       "pins { tensor: 'y0' dist_attr { dims_mapping: [0, -1] } "
       "open_mesh_dims: 0 }",
       "pins[0].open_mesh_dims", "'y0'"},
      {"a pin that cannot be met",
       "pins { tensor: 'x1' dist_attr { partial {} } }", "pins[0]", "'x1'",
       absl::StatusCode::kFailedPrecondition},
  };
  for (const Refusal& c : kCases) {
    SCOPED_TRACE(c.why);
    ExpectError(Call(kPlanGraph, Changed("graph {" + c.given + "}")).status(),
                c.code, "graph." + c.field, c.detail);
  }
}

}  // namespace
}  // namespace shardplan
