// The policy PROPAGATE: each node in turn follows its operands' placements.
#ifndef SHARDPLAN_CORE_PLAN_FOLLOW_H_
#define SHARDPLAN_CORE_PLAN_FOLLOW_H_

#include "absl/status/statusor.h"
#include "core/plan/context.h"

namespace shardplan {

// Unpinned inputs are replicated, and copies are held throughout. A node whose
// results would miss their pins takes the cheapest strategy that meets them.
absl::StatusOr<Decisions> FollowPins(const PlanContext& context);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_FOLLOW_H_
