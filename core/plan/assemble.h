// Turns decisions into a plan, and prices it from its own reshards.
#ifndef SHARDPLAN_CORE_PLAN_ASSEMBLE_H_
#define SHARDPLAN_CORE_PLAN_ASSEMBLE_H_

#include "absl/status/statusor.h"
#include "core/plan/context.h"
#include "core/plan/plan.h"
#include "core/program/graph.h"

namespace shardplan {

// `context.program` was made of `graph`. The plan may exceed the budget.
absl::StatusOr<Plan> Assemble(const PlanContext& context, const Graph& graph,
                              const Decisions& decisions);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_ASSEMBLE_H_
