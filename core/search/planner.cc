#include "core/search/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/assemble.h"
#include "core/plan/follow.h"
#include "core/program/backward.h"
#include "core/program/check.h"
#include "core/search/cheapest.h"

namespace shardplan {
namespace {

bool Fits(const Plan& plan, const Cluster& cluster) {
  return cluster.memory_bytes() == 0 ||
         plan.peak_memory_bytes <= cluster.memory_bytes();
}

absl::Status OverBudget(const Cluster& cluster, int64_t least_bytes) {
  return absl::FailedPreconditionError(absl::StrCat(
      "cluster.memory_bytes: got ", cluster.memory_bytes(),
      ", but no plan was found that fits; the least memory reached is ",
      least_bytes, " bytes"));
}

// Copies are held for as long as the budget allows.
absl::StatusOr<Plan> PlanByFollowing(const PlanContext& context,
                                     const Graph& graph) {
  ASSIGN_OR_RETURN(Decisions decisions, FollowPins(context));
  int64_t least_bytes = kSaturatedSize;
  for (const CopyReuse reuse :
       {CopyReuse::kAlways, CopyReuse::kWithinPass, CopyReuse::kNever}) {
    absl::c_fill(decisions.reuses, reuse);
    ASSIGN_OR_RETURN(Plan plan, Assemble(context, graph, decisions));
    if (Fits(plan, context.pricing.cluster)) return plan;
    least_bytes = std::min(least_bytes, plan.peak_memory_bytes);
  }
  return OverBudget(context.pricing.cluster, least_bytes);
}

absl::StatusOr<Plan> PlanBySearch(const PlanContext& context,
                                  const GraphQuery& query) {
  ASSIGN_OR_RETURN(const SearchResult found,
                   FindCheapest(context, query.relative_gap));
  ASSIGN_OR_RETURN(Plan plan, Assemble(context, query.graph, found.decisions));
  if (!Fits(plan, context.pricing.cluster)) {
    return OverBudget(context.pricing.cluster, plan.peak_memory_bytes);
  }
  // The two are summed in different orders.
  plan.lower_bound_seconds =
      std::min(found.lower_bound_seconds, plan.cost.seconds());
  return plan;
}

}  // namespace

absl::StatusOr<Plan> PlanGraph(const ProcessMesh& mesh, RuleBook& rules,
                               const GraphQuery& query,
                               const Pricing& pricing) {
  if (!std::isfinite(query.relative_gap) || query.relative_gap < 0) {
    return Invalid("relative_gap: got ", query.relative_gap,
                   ", but it is a finite fraction of at least 0");
  }
  if (std::ssize(query.graph.nodes) > kMaxGraphNodes.value) {
    return PastLimit("graph.nodes", std::ssize(query.graph.nodes), "nodes",
                     kMaxGraphNodes);
  }
  ASSIGN_OR_RETURN(Program program,
                   CheckGraph(query.graph, rules, pricing.text, pricing.stop));
  if (query.training) {
    RETURN_IF_ERROR(
        AddBackwardPass(query.graph, *query.training, rules, program));
  }
  const Timeline timeline(program);
  RETURN_IF_ERROR(pricing.stop.Check());
  WorkMeter meter("graph", kMaxGraphWork, pricing.stop);
  const Stop counted_stop([&meter] {
    meter.Add(WorkMeter::kUnitsPerPoll);
    return meter.Check();
  });
  const PlanContext context = {
      mesh,  pricing,     program, timeline, query.dtensor_compatible,
      meter, counted_stop};
  return query.policy == Policy::kPropagate
             ? PlanByFollowing(context, query.graph)
             : PlanBySearch(context, query);
}

}  // namespace shardplan
