#ifndef SHARDPLAN_CORE_PLAN_SUMMARIZE_H_
#define SHARDPLAN_CORE_PLAN_SUMMARIZE_H_

#include "core/plan/ledger.h"
#include "core/plan/plan.h"

namespace shardplan {

// A plan, with all that it was assembled from.
struct Assembly {
  const Graph& graph;
  const Program& program;
  const Timeline& timeline;
  const Placements& placements;
  const Labeling& labeling;
  const Ledger& ledger;
  const Plan& plan;
  const ProcessMesh& mesh;
};

Summary Summarize(const Assembly& assembly);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_SUMMARIZE_H_
