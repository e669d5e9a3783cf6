#include "core/search/pipeline.h"

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/follow.h"
#include "core/plan/join_stages.h"
#include "core/plan/labeling.h"
#include "core/program/backward.h"
#include "core/program/segments.h"
#include "core/search/boundaries.h"
#include "core/search/split_search.h"

namespace shardplan {
namespace {

// How far a boundary may be from where the kernels alone would put it.
constexpr int kReach = 16;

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

// By tensor: as the policy PROPAGATE produces it, and if it is sent, as its
// gradient can be.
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
      all.back() =
          ForGradient(whole.program.types[tensor.type].shape, all.back());
    }
  }
  return all;
}

// By segment: of the parameters that it is the first to read.
std::vector<double> WeightBytes(const Program& program) {
  std::vector<double> bytes(program.SegmentCount());
  const std::vector<Ids> first_reads = FirstReads(program);
  for (int node = 0; node < program.forward_nodes; ++node) {
    for (const int input : first_reads[node]) {
      if (program.tensors[input].kind != TensorKind::kWeight) continue;
      const TensorSpec& type = program.TypeOf(input);
      bytes[program.nodes[node].segment] +=
          static_cast<double>(ElementCount(type.shape)) *
          (ByteSize(type.dtype) +
           program.tensors[input].state_bytes_per_element);
    }
  }
  return bytes;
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
      const Split split,
      given ? GivenSplit(asked.chunk_segments, chunks, cutter.segments())
            : BalancedSplit(LeastKernelSeconds(whole), chunks));
  // `settle` plans the stages of a split.
  const auto join = [&](const Split& cuts, int64_t budget,
                        const auto& settle) -> absl::StatusOr<Plan> {
    std::vector<StageGraph> graphs;
    graphs.reserve(schedule.stages);
    for (int stage = 0; stage < schedule.stages; ++stage) {
      graphs.push_back(cutter.Cut(cuts, schedule.stages, stage));
    }
    Boundaries boundaries(whole.program, graphs, planner, schedule, budget);
    RETURN_IF_ERROR(settle(boundaries));
    return JoinStages(whole.program, cuts, schedule, asked.mesh_dim, graphs,
                      boundaries.TakePlans());
  };
  if (query.policy == Policy::kPropagate) {
    ASSIGN_OR_RETURN(const std::vector<DistAttr> placements, Propagated(whole));
    return join(split, whole.budget, [&](Boundaries& boundaries) {
      return boundaries.PlanInTurn(placements);
    });
  }

  ASSIGN_OR_RETURN(FoundSplit found,
                   FindSplit(whole, cutter, planner, schedule, split,
                             given ? 0 : kReach, query.relative_gap));
  // A stage's own search may leave it one gap above its bound, with any pins.
  for (double& goal : found.stage_bounds)
    goal *= 1 + 2 * query.relative_gap + kPlanRounding;
  std::optional<Plan> best;
  const auto consider = [&](Plan plan) {
    const auto rank = [](const Plan& of) {
      return std::pair(Fits(of) ? 0 : of.peak_memory_bytes, of.seconds());
    };
    if (!best || rank(plan) < rank(*best)) best = std::move(plan);
  };
  if (!found.stage_bounds.empty()) {
    ASSIGN_OR_RETURN(
        Plan plan, join(found.split, whole.budget, [&](Boundaries& boundaries) {
          RETURN_IF_ERROR(boundaries.PlanInTurn({}));
          return boundaries.Negotiate(found.stage_bounds);
        }));
    if (Fits(plan)) consider(std::move(plan));
  }
  // The bounds do not see how unequal chunks stall the schedule.
  if (best && found.split != split &&
      best->seconds() > found.lower_bound_seconds *
                            (1 + 2 * query.relative_gap + kPlanRounding)) {
    ASSIGN_OR_RETURN(Plan plan,
                     join(split, whole.budget, [&](Boundaries& boundaries) {
                       return boundaries.PlanInTurn({});
                     }));
    consider(std::move(plan));
  }
  // The least memory must not depend on the budget, or the figure that a
  // refusal names might be refused too.
  const std::set<Split> leanest = {
      split, given ? split : BalancedSplit(WeightBytes(whole.program), chunks)};
  for (const Split& lean : leanest) {
    if (best && Fits(*best)) break;
    ASSIGN_OR_RETURN(Plan plan,
                     join(lean, /*budget=*/1, [&](Boundaries& boundaries) {
                       RETURN_IF_ERROR(boundaries.PlanInTurn({}));
                       return boundaries.Relax(whole.budget);
                     }));
    consider(std::move(plan));
  }
  best->lower_bound_seconds = found.lower_bound_seconds;
  return *std::move(best);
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
