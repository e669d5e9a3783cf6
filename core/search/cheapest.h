// The policy CHEAPEST: a search for the quickest plan that fits the budget.
#ifndef SHARDPLAN_CORE_SEARCH_CHEAPEST_H_
#define SHARDPLAN_CORE_SEARCH_CHEAPEST_H_

#include "absl/status/statusor.h"
#include "core/plan/context.h"

namespace shardplan {

struct SearchResult {
  // If none was found that fit the budget, those that take the least memory.
  Decisions decisions;
  bool fits;
  double peak_bytes;
  double lower_bound;  // On the amortized time.
  int64_t work;        // The solver's.
};

// Without `wants_least_peak`, a result that does not fit says nothing else.
absl::StatusOr<SearchResult> FindCheapest(const PlanContext& context,
                                          double relative_gap,
                                          bool wants_least_peak);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_CHEAPEST_H_
