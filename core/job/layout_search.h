// The search among a job's named layouts. docs/internals/search.md gives the
// method.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_SEARCH_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_SEARCH_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/job/candidate.h"
#include "core/job/job.h"
#include "core/rules/registry.h"

namespace shardplan {

struct FoundLayouts {
  // From 1 to `limit`, as PriceLayout gives them, and in job.proto's order.
  std::vector<Candidate> candidates;
  bool cut_short = false;  // Its work ran out while others might still fit.
};

// `fixed` passes CheckLayout.
absl::StatusOr<FoundLayouts> SearchLayouts(const Job& job,
                                           const PartialLayout& fixed,
                                           int limit, const RuleRegistry& rules,
                                           const Stop& stop);

// A brief search, which ends with the first layout that fits. `fixed` need not
// suit the job.
absl::StatusOr<bool> FindsLayoutThatFits(const Job& job,
                                         const PartialLayout& fixed,
                                         const RuleRegistry& rules,
                                         const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_SEARCH_H_
