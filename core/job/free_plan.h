// What the search over every tensor's placement gains over the named layouts.
#ifndef SHARDPLAN_CORE_JOB_FREE_PLAN_H_
#define SHARDPLAN_CORE_JOB_FREE_PLAN_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/job/plan_job.h"

namespace shardplan {

struct FoundFreePlan {
  JobAnswer::FreePlan plan;
  bool cut_short;  // The search from the first candidate was given up.
};

// `candidates` fit, and are as SearchLayouts gives them. Where the search finds
// nothing quicker, the first of them is the plan. It comes with its request.
absl::StatusOr<FoundFreePlan> SearchFreely(
    const Job& job, absl::Span<const Candidate> candidates,
    const RuleRegistry& rules, const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_FREE_PLAN_H_
