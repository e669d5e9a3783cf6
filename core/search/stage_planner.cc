#include "core/search/stage_planner.h"

#include <optional>
#include <utility>

#include "core/base/status_macros.h"
#include "core/plan/assemble.h"
#include "core/plan/follow.h"

namespace shardplan {
namespace {

// Copies are held for as long as the budget allows, and only if it allows none
// is anything recomputed.
absl::StatusOr<Plan> PlanByFollowing(const PlanContext& context,
                                     const Graph& graph, bool recompute) {
  std::optional<Plan> least;
  for (int replays = 0; replays <= (recompute ? 1 : 0); ++replays) {
    for (const CopyReuse reuse :
         {CopyReuse::kAcrossMicrobatches, CopyReuse::kAlways,
          CopyReuse::kWithinPass, CopyReuse::kNever}) {
      if (reuse == CopyReuse::kAcrossMicrobatches &&
          context.program.schedule.microbatches == 1) {
        continue;
      }
      ASSIGN_OR_RETURN(Decisions decisions, FollowPins(context, reuse));
      for (int node = 0; replays == 1 && node < context.program.forward_nodes;
           ++node) {
        decisions.replayed[node] = context.program.nodes[node].replay != kNone;
      }
      ASSIGN_OR_RETURN(Plan plan, Assemble(context, graph, decisions));
      if (Fits(plan) || context.program.conventions) return plan;
      if (!least || plan.peak_memory_bytes < least->peak_memory_bytes) {
        least = std::move(plan);
      }
    }
  }
  return *std::move(least);
}

}  // namespace

StagePlanner::StagePlanner(const ProcessMesh& mesh, RuleBook& rules,
                           const GraphQuery& query, const Pricing& pricing,
                           ProcessGroup stages)
    : mesh_(mesh),
      rules_(rules),
      query_(query),
      pricing_(pricing),
      stages_(stages),
      meter_("graph", kMaxGraphWork, pricing.stop),
      counted_stop_([this] {
        meter_.Add(WorkMeter::kUnitsPerPoll);
        return meter_.Check();
      }) {}

absl::Status StagePlanner::With(
    const Graph& graph, const StepOptions& options, const Schedule& schedule,
    int64_t budget, absl::FunctionRef<absl::Status(const PlanContext&)> use) {
  ASSIGN_OR_RETURN(
      const Program program,
      MakeStep(graph, options, schedule, rules_, pricing_.text, pricing_.stop));
  const Timeline timeline(program);
  RETURN_IF_ERROR(pricing_.stop.Check());
  return use({mesh_, pricing_, program, timeline, query_.dtensor_compatible,
              meter_, counted_stop_, budget, stages_,
              query_.autograd_compatible});
}

absl::StatusOr<SearchResult> StagePlanner::Search(const PlanContext& context,
                                                  bool wants_least_peak) {
  ASSIGN_OR_RETURN(
      SearchResult found,
      FindCheapest(context, query_.relative_gap, wants_least_peak));
  solver_work_ += found.work;
  return found;
}

absl::StatusOr<Plan> StagePlanner::PlanBySearch(const PlanContext& context,
                                                const Graph& graph) {
  ASSIGN_OR_RETURN(const SearchResult found,
                   Search(context, /*wants_least_peak=*/true));
  ASSIGN_OR_RETURN(Plan plan, Assemble(context, graph, found.decisions));
  plan.lower_bound_seconds =
      found.lower_bound * context.program.schedule.Length();
  return plan;
}

absl::StatusOr<Plan> StagePlanner::Run(const Graph& graph,
                                       const StepOptions& options,
                                       const Schedule& schedule,
                                       int64_t budget) {
  absl::StatusOr<Plan> plan;
  RETURN_IF_ERROR(
      With(graph, options, schedule, budget, [&](const PlanContext& context) {
        plan = query_.policy == Policy::kPropagate
                   ? PlanByFollowing(
                         context, graph,
                         options.training && options.training->recompute)
                   : PlanBySearch(context, graph);
        return plan.status();
      }));
  return plan;
}

}  // namespace shardplan
