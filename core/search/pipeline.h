// Plans a training step whose segments are divided among stages.
#ifndef SHARDPLAN_CORE_SEARCH_PIPELINE_H_
#define SHARDPLAN_CORE_SEARCH_PIPELINE_H_

#include "absl/status/statusor.h"
#include "core/plan/plan.h"
#include "core/rules/rule_book.h"
#include "core/search/query.h"

namespace shardplan {

// `query` has a pipeline. If no plan is found that fits, this one does not.
absl::StatusOr<Plan> PlanPipeline(const ProcessMesh& mesh, RuleBook& rules,
                                  const GraphQuery& query,
                                  const Pricing& pricing);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_PIPELINE_H_
