// Turns decisions into a plan, and prices it from its own reshards.
#ifndef SHARDPLAN_CORE_PLAN_ASSEMBLE_H_
#define SHARDPLAN_CORE_PLAN_ASSEMBLE_H_

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/plan/context.h"
#include "core/plan/plan.h"
#include "core/plan/summarize.h"
#include "core/plan/timing.h"
#include "core/program/graph.h"

namespace shardplan {

// `context.program` was made of `graph`. The plan may exceed the budget.
absl::StatusOr<Plan> Assemble(const PlanContext& context, const Graph& graph,
                              const Decisions& decisions);

// Prices the decisions in the same way, but in place of a summary, shows `use`
// all that the plan's time and memory are made of.
absl::Status Itemize(
    const PlanContext& context, const Graph& graph, const Decisions& decisions,
    absl::FunctionRef<void(const Assembly&, absl::Span<const Charge>)> use);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_ASSEMBLE_H_
