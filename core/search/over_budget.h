// Says why nothing fits.
#ifndef SHARDPLAN_CORE_SEARCH_OVER_BUDGET_H_
#define SHARDPLAN_CORE_SEARCH_OVER_BUDGET_H_

#include "absl/status/status.h"
#include "core/plan/plan.h"
#include "core/search/query.h"

namespace shardplan {

// `least` is the plan with the least memory that was reached.
absl::Status OverBudget(const GraphQuery& query, const Plan& least);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_OVER_BUDGET_H_
