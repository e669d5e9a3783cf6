// PlanGraph.
#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "server/codec/sort_maps.h"
#include "shardplan/v1/graph.pb.h"
#include "tests/fuzz/promises.h"
#include "tests/fuzz/rpc.h"
#include "tests/server/support/request_walk.h"

namespace shardplan::fuzz {
namespace {

using Request = v1::PlanGraphRequest;
using Plan = v1::PlanGraphResponse;
using Produced = std::map<std::string, const v1::TensorSpec*>;

// Each tensor is produced once, but for replays, and every reader gets it
// placed as it needs. The plan costs the sum of these steps in each microbatch.
Produced CheckSteps(const Plan& plan, const ProcessMesh& mesh) {
  Produced produced;
  const auto produce = [&](const std::string& name,
                           const v1::TensorSpec& tensor) {
    ValidTensor(tensor, mesh);
    REQUIRE(name.empty() || produced.emplace(name, &tensor).second);
  };
  const int microbatches = std::max(plan.microbatches(), 1);
  double seconds = 0;
  double once_seconds = 0;
  const auto read = [&](const std::string& name, const v1::Reshard& reshard,
                        const v1::TensorSpec& needed) {
    if (reshard.once()) once_seconds += reshard.cost().seconds();
    if (name.empty() || reshard.reused() || reshard.shape_only()) return;
    CheckReshard(reshard, *produced.at(name), ValidTensor(needed, mesh), mesh);
  };
  for (const auto& input : plan.inputs()) produce(input.name(), input.tensor());
  for (const Plan::Node& step : plan.nodes()) {
    const v1::Strategy& strategy = step.strategy();
    for (int i = 0; i < step.node().inputs_size(); ++i) {
      read(step.node().inputs(i), strategy.reshards(i), strategy.inputs(i));
    }
    for (int i = 0; i < step.node().outputs_size(); ++i) {
      const std::string& name = step.node().outputs(i);
      if (step.role() != Plan::REPLAY) {
        produce(name, strategy.outputs(i));
      } else if (!name.empty()) {
        REQUIRE(Bytes(*produced.at(name)) == Bytes(strategy.outputs(i)));
      }
    }
    CheckCost(strategy.cost());
    seconds += microbatches * strategy.cost().seconds();
  }
  for (const Plan::Output& output : plan.outputs()) {
    read(output.name(), output.reshard(), output.tensor());
    const bool is_tied = output.optimizer_seconds() > 0;
    seconds += microbatches * output.reshard().cost().seconds() +
               (is_tied ? 1 : microbatches) * output.send().seconds() +
               output.optimizer_seconds();
  }
  REQUIRE(AboutEqual(seconds, plan.cost().seconds() +
                                  plan.cost().hidden_seconds() +
                                  (microbatches - 1) * once_seconds));
  return produced;
}

void CheckPins(const v1::Graph& graph, const Plan& plan,
               const Produced& produced, const ProcessMesh& mesh) {
  const auto require = [&](const v1::TensorSpec& tensor,
                           const v1::TensorDistAttr& pin) {
    REQUIRE(ValidTensor(tensor, mesh) == ValidTensor(tensor, pin, mesh));
  };
  for (const v1::Graph::Input& input : graph.inputs()) {
    if (!input.tensor().has_dist_attr()) continue;
    require(*produced.at(input.name()), input.tensor().dist_attr());
  }
  for (const v1::Graph::Pin& pin : graph.pins()) {
    if (!pin.open_mesh_dims().empty()) continue;
    require(*produced.at(pin.tensor()), pin.dist_attr());
  }
  for (int i = 0; i < graph.outputs_size(); ++i) {
    if (!graph.outputs(i).has_dist_attr()) continue;
    require(plan.outputs(i).tensor(), graph.outputs(i).dist_attr());
  }
}

void CheckAlone(const Request& request, const Plan& plan) {
  const ProcessMesh mesh = server::DecodeMesh(request.process_mesh()).value();
  CheckCost(plan.cost());
  if (!plan.has_pipeline()) {
    CheckPins(request.graph(), plan, CheckSteps(plan, mesh), mesh);
  }
  for (const Plan::Pipeline::Stage& stage : plan.pipeline().stages()) {
    CheckSteps(stage.plan(), mesh);
    REQUIRE(AtMost(stage.plan().cost().seconds(), plan.cost().seconds()));
    REQUIRE(stage.plan().peak_memory_bytes() <= plan.peak_memory_bytes());
  }
  const int64_t budget = request.cluster().memory_bytes();
  REQUIRE(plan.peak_memory_bytes() >= 0);
  REQUIRE(budget == 0 || plan.peak_memory_bytes() <= budget);
  REQUIRE(plan.has_lower_bound_seconds() ==
          (request.policy() != v1::PROPAGATE));
  REQUIRE(plan.lower_bound_seconds() >= 0);
  REQUIRE(plan.lower_bound_seconds() <= plan.cost().seconds());
}

// A plan within less memory is one that the first plan's bound speaks of.
// Asking for it also takes the search to tight budgets, which mutation would
// seldom hit.
void CheckPlan(const Request& request, const Plan& plan) {
  CheckAlone(request, plan);
  if (!request.has_cluster() || plan.peak_memory_bytes() < 2) return;
  Request tighter = request;
  tighter.mutable_cluster()->set_memory_bytes(plan.peak_memory_bytes() - 1);
  Plan leaner;
  if (!Call(server::HandlePlanGraph, Bytes(tighter), leaner).ok()) return;
  CheckAlone(tighter, leaner);
  REQUIRE(AtMost(plan.lower_bound_seconds(), leaner.cost().seconds()));
}

bool RunSorted(absl::string_view bytes) {
  return kRpc<Request, Plan, server::HandlePlanGraph, CheckPlan>.run(
      Sorted<Request>(bytes, server::SortGraphMaps));
}

constexpr Rpc kRpcs[] = {{TypeOf<Request>, RunSorted}};

// Its tensors are square, so that most rewirings leave it valid.
constexpr absl::string_view kLayer = R"pb(
  process_mesh { shape: 2 }
  cluster {
    links { bytes_per_second: 1e3 }
    flops_per_second: 1e3
  }
  graph {
    inputs {
      name: "x"
      tensor {
        shape: [ 8, 8 ]
        dist_attr { dims_mapping: [ 0, -1 ] }
      }
    }
    inputs {
      name: "w"
      tensor { shape: [ 8, 8 ] }
      parameter: true
    }
    inputs {
      name: "v"
      tensor { shape: [ 8, 8 ] }
      parameter: true
      frozen: true
    }
    nodes {
      op: "matmul"
      inputs: [ "x", "w" ]
      outputs: "h"
    }
    nodes { op: "gelu" inputs: "h" outputs: "a" }
    nodes {
      op: "mix"
      inputs: [ "a", "v" ]
      outputs: "m"
    }
    nodes { op: "assign" inputs: "m" outputs: "y" }
    nodes {
      op: "add"
      inputs: [ "y", "h" ]
      outputs: "z"
    }
    nodes { op: "mean" inputs: "z" outputs: "loss" }
    outputs { name: "loss" }
  }
  custom_rules { op: "mix" signature: "... k, k n -> ... n" summed: "k" }
)pb";

// Any of these may be merged into it.
constexpr absl::string_view kVariations[] = {
    "training { loss: 'loss' optimizer_bytes_per_element: 4 }",
    "policy: PROPAGATE",
    "process_mesh { shape: 2 } cluster { links { latency_seconds: 0.1 } }",
    R"pb(graph {
           pins {
             tensor: "a"
             dist_attr { dims_mapping: [ -1, 0 ] }
           }
           pins { tensor: "y" open_mesh_dims: 0 }
           outputs {
             name: "z"
             dist_attr { partial { mesh_dim: 0 } }
           }
         })pb",
    "relative_gap: 0 cluster { memory_bytes: 100000 }"};

// Or one of these.
constexpr absl::string_view kSteps[] = {
    R"pb(training {
           loss: "loss"
           compute_dtype: "bfloat16"
           microbatches: 4
           recompute: true
           overlap: true
         }
         fused: true)pb",
    R"pb(process_mesh { shape: 2 }
         cluster { links { latency_seconds: 0.1 } }
         training {
           output_gradients: "loss"
           microbatches: 2
           pipeline { mesh_dim: 1 }
         })pb"};

Texts Seeds() {
  Texts seeds;
  for (int chosen = 0; chosen < 1 << std::size(kVariations); ++chosen) {
    auto request = FromText<Request>(kLayer);
    for (size_t i = 0; i < std::size(kVariations); ++i) {
      if (chosen >> i & 1) request.MergeFrom(FromText<Request>(kVariations[i]));
    }
    seeds.push_back(Seed(kRpcs, request));
  }
  for (const absl::string_view step : kSteps) {
    auto request = FromText<Request>(kLayer);
    request.MergeFrom(FromText<Request>(step));
    for (int i = 0; i < request.graph().nodes_size(); ++i) {
      request.mutable_graph()->mutable_nodes(i)->set_scope(i < 2 ? "layer.0"
                                                                 : "layer.1");
    }
    seeds.push_back(Seed(kRpcs, request));
  }
  for (const auto& [call, answer] : CallsOfEveryOp()) {
    if (absl::EndsWith(call.op(), "_grad")) continue;
    Request request = AsTrainingStep(call, answer);
    Plan plan;
    if (!Call(server::HandlePlanGraph, Bytes(request), plan).ok()) {
      request.clear_training();  // Not every op has a gradient.
    }
    seeds.push_back(Seed(kRpcs, request));
  }
  return seeds;
}

}  // namespace

const Target kPlanGraph = RpcTarget<kRpcs>(Seeds, RequestWords);

}  // namespace shardplan::fuzz
