#include "core/graph/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/graph/assemble.h"
#include "core/graph/backward.h"
#include "core/graph/cheapest.h"
#include "core/graph/check.h"
#include "core/graph/follow.h"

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
absl::StatusOr<Plan> PlanByFollowing(const PlanningJob& job,
                                     const Graph& graph) {
  ASSIGN_OR_RETURN(Decisions decisions, FollowPins(job));
  int64_t least_bytes = kSaturatedSize;
  for (const Holding holding :
       {Holding::kThroughout, Holding::kPerPass, Holding::kPerStep}) {
    absl::c_fill(decisions.holdings, holding);
    ASSIGN_OR_RETURN(Plan plan, Assemble(job, graph, decisions));
    if (Fits(plan, job.pricing.cluster)) return plan;
    least_bytes = std::min(least_bytes, plan.peak_memory_bytes);
  }
  return OverBudget(job.pricing.cluster, least_bytes);
}

absl::StatusOr<Plan> PlanBySearch(const PlanningJob& job,
                                  const GraphQuery& query) {
  ASSIGN_OR_RETURN(const Finding finding,
                   FindCheapest(job, query.relative_gap));
  ASSIGN_OR_RETURN(Plan plan, Assemble(job, query.graph, finding.decisions));
  if (!Fits(plan, job.pricing.cluster)) {
    return OverBudget(job.pricing.cluster, plan.peak_memory_bytes);
  }
  // The two are summed in different orders.
  plan.lower_bound_seconds =
      std::min(finding.lower_bound_seconds, plan.cost.seconds());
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
  const PlanningJob job = {mesh,     pricing, program,
                           timeline, meter,   counted_stop};
  return query.policy == Policy::kPropagate ? PlanByFollowing(job, query.graph)
                                            : PlanBySearch(job, query);
}

}  // namespace shardplan
