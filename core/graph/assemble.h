// Turns decisions into a plan, and prices it from its own steps.
#ifndef SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_
#define SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/job.h"
#include "core/graph/plan.h"

namespace shardplan {

// `job.program` was made of `graph`. The plan may exceed the budget.
absl::StatusOr<Plan> Assemble(const PlanningJob& job, const Graph& graph,
                              const Decisions& decisions);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_
