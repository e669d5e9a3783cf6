// Turns decisions into a plan, and prices it from its own steps.
#ifndef SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_
#define SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/plan.h"
#include "core/graph/program.h"
#include "core/graph/timeline.h"
#include "core/inference/infer.h"

namespace shardplan {

// What a policy works from.
struct PlanningJob {
  const ProcessMesh& mesh;
  const Pricing& pricing;
  const Program& program;
  const Timeline& timeline;
};

// What a policy decides. All else follows.
struct Decisions {
  std::vector<DistAttr> inputs;
  std::vector<Strategy> strategies;  // By step.
  std::vector<DistAttr> results;
  std::vector<Holding> holdings;  // By tensor.
};

// `job.program` was made of `graph`. The plan may exceed the budget.
absl::StatusOr<Plan> Assemble(const PlanningJob& job, const Graph& graph,
                              const Decisions& decisions);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_ASSEMBLE_H_
