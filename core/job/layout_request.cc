#include "core/job/layout_request.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"
#include "core/job/accuracy.h"
#include "core/job/layout_mesh.h"
#include "core/job/trainers.h"
#include "core/job/transformer_writer.h"
#include "core/search/planner.h"

namespace shardplan {
namespace {

// Each of a stage's devices routes its own tokens, if the sequence allows.
int64_t RoutingGroups(const Job& job, const Layout& layout) {
  const int64_t pieces = int64_t{layout.context} * layout.tensor;
  return layout.data *
         (job.sequence_length % pieces == 0 ? pieces : layout.context);
}

// All but the mesh, the graph and how it is placed.
LayoutRequest StepOf(const Job& job, const Layout& layout) {
  Training training = {
      .loss = std::string(kLossName),
      .master_dtype = DType::kFloat32,
      .reduce_dtype = job.trainer.gradient_dtype,
      .microbatches = static_cast<int>(job.Microbatches(layout)),
      .overlap = job.trainer.overlap_data_parallel};
  if (layout.pipeline > 1) {
    std::vector<int> segments = layout.stage_layers;
    ++segments.front();
    ++segments.back();
    training.pipeline = {0, layout.virtual_stages, std::move(segments)};
  }
  LayoutRequest request = {
      .cluster = {.hardware = job.hardware, .sustained = job.sustained},
      .query = {.training = std::move(training), .fused = job.trainer.fused},
      .context_parallel = layout.context > 1};
  request.cluster.hardware->devices =
      int64_t{layout.data} * layout.tensor * layout.context * layout.pipeline;
  return request;
}

}  // namespace

LayoutRequest RequestFor(const Job& job, const Layout& layout) {
  LayoutRequest request = StepOf(job, layout);
  LayoutMesh mesh = LayoutMesh::Of(layout);
  GraphQuery& query = request.query;
  query.graph =
      TransformerWriter(job, layout, mesh, RoutingGroups(job, layout)).Write();
  query.policy = Policy::kPropagate;
  Training& training = query.training.value();
  const bool megatron = job.trainer.name == Trainer::Name::kMegatron;
  // Pipelines reduce gradients only after the last microbatch, unless
  // Megatron-FSDP shares out the weights.
  const bool flat =
      layout.zero <= 1
          ? megatron || job.trainer.name == Trainer::Name::kPaddleFormers
          : layout.pipeline > 1 && (layout.zero == 2 || !megatron);
  // Alone, context parallelism is a ring, which Megatron-LM overlaps too.
  const bool ring =
      megatron && layout.tensor == 1 && job.trainer.overlap_tensor_parallel;
  // FSDP casts the master weights as it gathers them, and stores no bfloat16
  // ones. Their 2 bytes come off Adam's 8.
  if (job.trainer.name == Trainer::Name::kTorchtitan &&
      layout.zero >= (flat ? 3 : 2)) {
    training.optimizer_bytes_per_element = 6;
  }
  training.conventions = {
      .zero = flat && layout.zero == 2 ? 1 : layout.zero,
      .flat_buffers = flat,
      .regather_activations = true,
      .overlap_activations = ring || OverlapsTensorParallelism(job, layout)};
  request.mesh_shape = std::move(mesh.shape);
  request.dim_names = std::move(mesh.dim_names);
  request.cluster.memory_bytes = std::numeric_limits<int64_t>::max();
  return request;
}

LayoutRequest FreeRequestFor(const Job& job, const Layout& layout) {
  LayoutRequest request = StepOf(job, layout);
  const Layout whole = {.data = layout.data, .micro_batch = layout.micro_batch};
  Graph& graph = request.query.graph;
  graph =
      TransformerWriter(job, whole, LayoutMesh{}, RoutingGroups(job, layout))
          .Write();
  graph.pins.clear();
  for (Graph::Input& input : graph.inputs) input.pinned = false;
  for (Graph::Node& node : graph.nodes) {
    if (node.recompute == Recompute::kNever) node.recompute = {};
  }
  request.query.training.value().recompute = true;
  request.cluster.memory_bytes = MemoryBudget(job);
  for (const auto& [name, size] :
       {std::pair("pp", layout.pipeline), std::pair("dp", layout.data),
        std::pair("mp", layout.tensor * layout.context)}) {
    if (size == 1) continue;
    request.mesh_shape.push_back(size);
    request.dim_names.emplace_back(name);
  }
  if (request.mesh_shape.empty()) {
    request.mesh_shape = {1};
    request.dim_names = {"dp"};
  }
  return request;
}

absl::StatusOr<Plan> PlanRequest(const LayoutRequest& request,
                                 const RuleRegistry& rules, const Stop& stop) {
  ASSIGN_OR_RETURN(const ProcessMesh mesh,
                   ProcessMesh::Create(request.mesh_shape));
  ASSIGN_OR_RETURN(Cluster cluster, Cluster::Create(mesh, request.cluster));
  RuleBook book(rules);
  if (request.context_parallel) book.Allow(ObligationKind::kBalanceQueries);
  return PlanGraph(
      mesh, book, request.query,
      {std::move(cluster), PlacementText(request.dim_names), stop});
}

}  // namespace shardplan
