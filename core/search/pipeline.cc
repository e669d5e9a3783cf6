#include "core/search/pipeline.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/follow.h"
#include "core/plan/join_stages.h"
#include "core/plan/labeling.h"
#include "core/search/boundaries.h"
#include "core/search/split_search.h"

namespace shardplan {
namespace {

// How far a boundary may be from where the kernels alone would put it.
constexpr int kReach = 16;
constexpr double kRounding = 1e-8;

absl::StatusOr<Schedule> ScheduleOf(const ProcessMesh& mesh,
                                    const Training& training) {
  const auto& [mesh_dim, chunks, chunk_segments] = *training.pipeline;
  if (mesh_dim < 0 || mesh_dim >= mesh.rank()) {
    return Invalid("training.pipeline.mesh_dim: got ", mesh_dim,
                   ", but the mesh has ", mesh.rank(), " dims");
  }
  if (chunks < 1) {
    return Invalid("training.pipeline.virtual_stages: got ", chunks,
                   ", but it is positive, or 0 for one");
  }
  const int64_t stages = mesh.size(mesh_dim);
  if (stages * chunks > kMaxPipelineChunks.value) {
    return PastLimit("training.pipeline", stages * chunks, "chunks",
                     kMaxPipelineChunks);
  }
  if (chunks > 1 && training.microbatches % stages != 0) {
    return Invalid("training.microbatches: got ", training.microbatches,
                   ", but with virtual stages it is a multiple of the ", stages,
                   " stages");
  }
  return Schedule{training.microbatches, static_cast<int>(stages), chunks};
}

absl::Status CheckPins(const Program& program, int mesh_dim) {
  const auto refuse = [&](absl::string_view field) {
    return Invalid(
        field, ": got a placement along mesh dim ", mesh_dim,
        ", but that is training.pipeline.mesh_dim, which cuts no tensor");
  };
  for (const Pin& pin : program.pins) {
    if (MeshDimsOf(pin.dist_attr).contains(mesh_dim)) return refuse(pin.field);
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const std::optional<DistAttr>& pin = program.outputs[i].pin;
    if (pin && MeshDimsOf(*pin).contains(mesh_dim))
      return refuse(Indexed("graph.outputs", i));
  }
  return absl::OkStatus();
}

absl::StatusOr<Split> GivenSplit(const std::vector<int>& counts, int chunks,
                                 int segments) {
  constexpr absl::string_view kField = "training.pipeline.chunk_segments";
  if (std::ssize(counts) != chunks) {
    return Invalid(kField, ": got ", counts.size(), " counts, but there are ",
                   chunks, " chunks: the stages times their virtual stages");
  }
  Split split;
  int64_t sum = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] < 1) {
      return Invalid(Indexed(kField, i), ": got ", counts[i],
                     ", but a chunk has at least one segment");
    }
    sum += counts[i];
    split.push_back(static_cast<int>(sum));
  }
  if (sum == segments) return split;
  return Invalid(kField, ": got ", sum, " segments in all, but the graph has ",
                 segments);
}

// By tensor: as the policy PROPAGATE produces it, and if it is sent, without
// its partials.
absl::StatusOr<std::vector<DistAttr>> Propagated(const PlanContext& whole) {
  ASSIGN_OR_RETURN(const Decisions decisions,
                   FollowPins(whole, CopyReuse::kAlways));
  Placements placements(whole.program, whole.mesh);
  const Labeling labeling = Label(whole, decisions, placements);
  std::vector<DistAttr> all;
  for (size_t i = 0; i < labeling.produced.size(); ++i) {
    const Tensor& tensor = whole.program.tensors[i];
    all.push_back(placements.all(tensor.type)[labeling.produced[i]]);
    if (tensor.producer != kNone || tensor.kind != TensorKind::kWeight) {
      all.back().partials = {};
    }
  }
  return all;
}

absl::StatusOr<Plan> PlanStages(const PlanContext& whole,
                                const GraphQuery& query,
                                const StepOptions& options,
                                const Schedule& schedule,
                                StagePlanner& planner) {
  const Training::Pipeline& asked = *query.training->pipeline;
  RETURN_IF_ERROR(CheckPins(whole.program, asked.mesh_dim));
  const StageCutter cutter(query.graph, options, whole.program);
  const int chunks = schedule.stages * schedule.chunks;
  if (chunks > cutter.segments()) {
    return Invalid("training.pipeline: got ", schedule.stages, " stages with ",
                   chunks, " chunks in all, but the graph has only ",
                   cutter.segments(),
                   " segments; the nodes' scopes divide it into layers");
  }
  const bool given = !asked.chunk_segments.empty();
  ASSIGN_OR_RETURN(
      Split split,
      given ? GivenSplit(asked.chunk_segments, chunks, cutter.segments())
            : BalancedSplit(LeastKernelSeconds(whole), chunks));
  FoundSplit found;
  std::vector<DistAttr> prescribed;
  if (query.policy == Policy::kPropagate) {
    ASSIGN_OR_RETURN(prescribed, Propagated(whole));
  } else {
    ASSIGN_OR_RETURN(found, FindSplit(whole, cutter, planner, schedule, split,
                                      given ? 0 : kReach, query.relative_gap));
    split = found.split;
  }
  std::vector<StageGraph> graphs;
  graphs.reserve(schedule.stages);
  for (int stage = 0; stage < schedule.stages; ++stage) {
    graphs.push_back(cutter.Cut(split, schedule.stages, stage));
  }

  Boundaries boundaries(whole.program, graphs, planner, schedule);
  RETURN_IF_ERROR(boundaries.PlanInTurn(prescribed));
  if (!found.stage_bounds.empty()) {
    // A stage's own search may leave it one gap above its bound, with any pins.
    for (double& goal : found.stage_bounds)
      goal *= 1 + 2 * query.relative_gap + kRounding;
    RETURN_IF_ERROR(boundaries.Negotiate(found.stage_bounds));
  }
  Plan plan = JoinStages(whole.program, split, schedule, asked.mesh_dim, graphs,
                         boundaries.TakePlans());
  if (query.policy != Policy::kPropagate)
    plan.lower_bound_seconds = found.lower_bound_seconds;
  return plan;
}

}  // namespace

absl::StatusOr<Plan> PlanPipeline(const ProcessMesh& mesh, RuleBook& rules,
                                  const GraphQuery& query,
                                  const Pricing& pricing) {
  ASSIGN_OR_RETURN(const Schedule schedule, ScheduleOf(mesh, *query.training));
  const int mesh_dim = query.training->pipeline->mesh_dim;
  Shape shape;
  for (int i = 0; i < mesh.rank(); ++i)
    shape.push_back(i == mesh_dim ? 1 : mesh.size(i));
  ASSIGN_OR_RETURN(const ProcessMesh stage_mesh, ProcessMesh::Create(shape));
  StagePlanner planner(stage_mesh, rules, query, pricing,
                       pricing.cluster.GroupOf(mesh, MeshDimSet{mesh_dim}));
  const StepOptions options = {query.training, query.fused};
  absl::StatusOr<Plan> plan;
  RETURN_IF_ERROR(planner.With(
      query.graph, options, Schedule(), pricing.cluster.memory_bytes(),
      [&](const PlanContext& whole) {
        plan = PlanStages(whole, query, options, schedule, planner);
        return plan.status();
      }));
  return plan;
}

}  // namespace shardplan
