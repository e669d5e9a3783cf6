// Plans a whole model. docs/guides/planning.md describes the result, and
// docs/internals/search.md the way to it.
#ifndef SHARDPLAN_CORE_SEARCH_PLANNER_H_
#define SHARDPLAN_CORE_SEARCH_PLANNER_H_

#include <optional>

#include "absl/status/statusor.h"
#include "core/inference/infer.h"
#include "core/plan/plan.h"
#include "core/program/graph.h"
#include "core/rules/rule_book.h"
#include "core/search/query.h"

namespace shardplan {

// Each TensorSpec in the query is valid on its own, and all else is checked
// here. Errors name the request's fields, such as "graph.nodes[3].inputs[0]".
// The plan borrows the attributes' text that the query borrows.
absl::StatusOr<Plan> PlanGraph(const ProcessMesh& mesh, RuleBook& rules,
                               const GraphQuery& query, const Pricing& pricing);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_PLANNER_H_
