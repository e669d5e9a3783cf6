#ifndef SHARDPLAN_CORE_PLAN_FIND_USES_H_
#define SHARDPLAN_CORE_PLAN_FIND_USES_H_

#include <vector>

#include "absl/types/span.h"
#include "core/plan/mesh_dim_use.h"
#include "core/plan/summarize.h"

namespace shardplan {

// What each mesh dim divides, going by signatures and placements alone.
// `zero_levels` is by input, with kNone for one that has no accumulator.
std::vector<MeshDimUse> FindUses(const Assembly& assembly,
                                 absl::Span<const int> zero_levels);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_FIND_USES_H_
