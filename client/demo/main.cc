// Places a Llama-3-8B decoder layer, given only its weights' placements, and
// then plans the whole model's training step, given none.
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/time/clock.h"
#include "client/cli/connect.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/plan_text.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"
#include "client/demo/llama.h"
#include "client/demo/tracer.h"
#include "core/base/status_macros.h"

namespace shardplan::demo {
namespace {

constexpr char kMesh[] = "dp=4,tp=8";

constexpr char kLayerIntroduction[] = R"(
Only the tokens and the weights are placed by hand, as Megatron places them.
[dp,-] cuts dim 0 over dp and keeps dim 1 whole; sum(tp) is a pending sum.
Local shapes are those of process 0.

)";

constexpr char kPlanIntroduction[] = R"(
Nothing is placed by hand. A process has 80 GB and 700 Tflop/s; dp crosses a
network of 50 GB/s, and tp stays on links of 450 GB/s. The batch is 16 x 2048.
)";

constexpr char kCluster[] = R"({
  "links": [{"bytes_per_second": 50e9, "latency_seconds": 20e-6},
            {"bytes_per_second": 450e9, "latency_seconds": 5e-6}],
  "flops_per_second": 700e12,
  "memory_bytes_per_second": 3e12,
  "memory_bytes": 80e9
})";

absl::Status TraceLayer(const Client& client, const v1::ProcessMesh& mesh) {
  Tracer tracer(client, mesh);
  for (const Operation& operation : LlamaLayer()) {
    const absl::Status status = tracer.Run(operation);
    if (!status.ok()) return cli::At(operation.name, status);
  }
  std::cout
      << "Llama-3-8B in bfloat16: the embedding and one decoder layer, on "
      << kMesh << "." << kLayerIntroduction << tracer.Report();
  return absl::OkStatus();
}

// Drops a given tensor's placement, which leaves it to the planner.
absl::Status AddToGraph(const Operation& operation, const v1::ProcessMesh& mesh,
                        v1::Graph& graph) {
  if (operation.op.empty()) {
    v1::Graph::Input& input = *graph.add_inputs();
    input.set_name(operation.name);
    input.set_parameter(operation.is_weight);
    ASSIGN_OR_RETURN(*input.mutable_tensor(),
                     cli::ParseTensor(operation.given, mesh));
    input.mutable_tensor()->clear_dist_attr();
    return absl::OkStatus();
  }
  v1::Graph::Node& node = *graph.add_nodes();
  node.set_op(operation.op);
  node.mutable_inputs()->Assign(operation.inputs.begin(),
                                operation.inputs.end());
  for (int i = 0; i < operation.results; ++i) {
    node.add_outputs(i == operation.named_result ? operation.name : "");
  }
  return cli::ParseJson(
      operation.attrs_json, [&](size_t) { return operation.name; },
      *node.mutable_attrs());
}

absl::Status PlanTraining(const Client& client, const v1::ProcessMesh& mesh) {
  v1::PlanGraphRequest request;
  *request.mutable_process_mesh() = mesh;
  RETURN_IF_ERROR(cli::ParseJson(
      kCluster, [](size_t) { return "cluster"; }, *request.mutable_cluster()));
  const std::vector<Operation> model = Llama();
  for (const Operation& operation : model) {
    RETURN_IF_ERROR(AddToGraph(operation, mesh, *request.mutable_graph()));
  }
  request.mutable_graph()->add_outputs()->set_name(model.back().name);
  request.mutable_training()->set_loss(model.back().name);

  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const v1::PlanGraphResponse plan, client.PlanGraph(request));
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
  std::cout << "\n\nLlama-3-8B's training step: all " << kLlamaLayers
            << " layers, planned in one call of " << cli::FormatSeconds(seconds)
            << "." << kPlanIntroduction << "\n"
            << cli::FormatPlan(request, plan);
  return absl::OkStatus();
}

absl::Status Run(const Client& client) {
  ASSIGN_OR_RETURN(const v1::ProcessMesh mesh, cli::ParseMesh(kMesh));
  RETURN_IF_ERROR(TraceLayer(client, mesh));
  return PlanTraining(client, mesh);
}

}  // namespace
}  // namespace shardplan::demo

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "places a Llama-3-8B decoder layer op by op, then plans its training "
      "step");
  if (absl::ParseCommandLine(argc, argv).size() > 1) {
    std::cerr << "usage: shardplan-demo [--server=HOST:PORT] [TLS flags]\n";
    return 1;
  }
  const absl::Status status = shardplan::cli::WithClient(shardplan::demo::Run);
  if (status.ok()) return 0;
  shardplan::cli::ReportError(status);
  return 1;
}
