// The policy PROPAGATE: each step in turn follows its operands' placements.
#ifndef SHARDPLAN_CORE_GRAPH_FOLLOW_H_
#define SHARDPLAN_CORE_GRAPH_FOLLOW_H_

#include "absl/status/statusor.h"
#include "core/graph/job.h"

namespace shardplan {

// Unpinned inputs are replicated, and copies are held throughout. A step whose
// results would miss their pins takes the cheapest strategy that meets them.
absl::StatusOr<Decisions> FollowPins(const PlanningJob& job);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_FOLLOW_H_
