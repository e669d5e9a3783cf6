// Offers to run forward nodes again in the backward pass.
#ifndef SHARDPLAN_CORE_PROGRAM_REPLAYS_H_
#define SHARDPLAN_CORE_PROGRAM_REPLAYS_H_

#include "core/program/program.h"

namespace shardplan {

// Gives a replay to each node that may be recomputed, at the start of its
// segment's backward pass. Those are the nodes with a result that may be needed
// then, and none that another segment reads, so any set of the replays can run.
// Without `any_node`, only views and the nodes that are pinned so get one.
void AddReplays(bool any_node, Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_REPLAYS_H_
