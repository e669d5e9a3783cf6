// Turns a path of placements into steps that a caller can issue.
#ifndef SHARDPLAN_CORE_RESHARD_STEPS_H_
#define SHARDPLAN_CORE_RESHARD_STEPS_H_

#include "absl/container/inlined_vector.h"
#include "core/base/stop.h"
#include "core/reshard/reshard.h"
#include "core/reshard/step_graph.h"

namespace shardplan {

using Path = absl::InlinedVector<DistAttr, 6>;

// `path` follows `graph` from `source` to `target`, so it may lack their mesh
// dims of size 1. Those ride along with its steps where that costs nothing, and
// else get free steps of their own.
Reshard StepsAlong(const StepGraph& graph, const DistAttr& source,
                   const Path& path, const DistAttr& target, WorkMeter& meter);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_STEPS_H_
