// The policy PROPAGATE: each node in turn follows its operands' placements.
#ifndef SHARDPLAN_CORE_PLAN_FOLLOW_H_
#define SHARDPLAN_CORE_PLAN_FOLLOW_H_

#include "absl/status/statusor.h"
#include "core/plan/context.h"

namespace shardplan {

// Unpinned inputs are replicated. A node whose results would miss their pins
// takes the cheapest strategy that meets them. Copies are held as `reuse` says,
// where they may be. Unless that is across microbatches, memory is short, and
// accumulators are cut like their parameters. Only pinned replays run. A
// program's conventions take the place of `reuse`.
absl::StatusOr<Decisions> FollowPins(const PlanContext& context,
                                     CopyReuse reuse);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_FOLLOW_H_
