#include "core/search/planner.h"

#include <algorithm>
#include <cmath>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/describe.h"
#include "core/program/check.h"
#include "core/search/autograd.h"
#include "core/search/over_budget.h"
#include "core/search/pipeline.h"
#include "core/search/stage_planner.h"

namespace shardplan {
namespace {

absl::Status CheckAutogradQuery(const ProcessMesh& mesh, RuleBook& rules,
                                const GraphQuery& query,
                                const Pricing& pricing) {
  if (query.policy == Policy::kPropagate) {
    return Invalid(
        "policy: got PROPAGATE, but autograd_compatible needs CHEAPEST");
  }
  // The whole graph, since a stage of a pipeline numbers its pins anew.
  ASSIGN_OR_RETURN(const Program program,
                   CheckGraph(query.graph, rules, pricing.text, pricing.stop,
                              query.training ? query.training->compute_dtype
                                             : std::nullopt));
  return CheckForAutograd(mesh, program);
}

absl::StatusOr<Plan> PlanInAnyMemory(const ProcessMesh& mesh, RuleBook& rules,
                                     const GraphQuery& query,
                                     const Pricing& pricing) {
  const StepOptions options = {query.training, query.fused};
  RETURN_IF_ERROR(CheckOptions(query.graph, options));
  if (query.training && query.training->conventions &&
      query.policy != Policy::kPropagate) {
    return Invalid(
        "policy: got CHEAPEST, but training.conventions needs PROPAGATE");
  }
  if (query.autograd_compatible) {
    RETURN_IF_ERROR(CheckAutogradQuery(mesh, rules, query, pricing));
  }
  if (query.training && query.training->pipeline) {
    return PlanPipeline(mesh, rules, query, pricing);
  }
  return StagePlanner(mesh, rules, query, pricing)
      .Run(query.graph, options,
           {query.training ? query.training->microbatches : 1},
           pricing.cluster.memory_bytes());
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
  if (query.graph.inputs.empty()) {
    return Invalid("graph.inputs: got none, but a graph needs at least one");
  }
  ASSIGN_OR_RETURN(Plan plan, PlanInAnyMemory(mesh, rules, query, pricing));
  if (!Fits(plan)) return OverBudget(query, plan);
  if (std::optional<double>& bound = plan.lower_bound_seconds) {
    bound = std::min(*bound, plan.seconds());
    plan.gap_missed =
        plan.seconds() > *bound * (1 + query.relative_gap + kPlanRounding);
  }
  plan.description = Describe(plan, query.graph, mesh, pricing.cluster);
  return plan;
}

}  // namespace shardplan
