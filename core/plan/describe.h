// A plan in words.
#ifndef SHARDPLAN_CORE_PLAN_DESCRIBE_H_
#define SHARDPLAN_CORE_PLAN_DESCRIBE_H_

#include <string>

#include "core/cost/cluster.h"
#include "core/plan/plan.h"

namespace shardplan {

// As in "70.6B", "125M" and "640".
std::string FormatCount(double count);

// A sentence does not name its mesh dim, and starts as "8-way tensor
// parallelism: " does.
Plan::Description Describe(const Plan& plan, const Graph& graph,
                           const ProcessMesh& mesh, const Cluster& cluster);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_DESCRIBE_H_
