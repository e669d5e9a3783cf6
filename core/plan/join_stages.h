// Makes a pipeline's plan of those of its stages.
#ifndef SHARDPLAN_CORE_PLAN_JOIN_STAGES_H_
#define SHARDPLAN_CORE_PLAN_JOIN_STAGES_H_

#include <vector>

#include "core/plan/plan.h"
#include "core/program/schedule.h"
#include "core/program/stage_graph.h"

namespace shardplan {

// `whole` is the program that the stages were cut from, by `split`. `plans`
// agree on the placements of what they exchange.
Plan JoinStages(const Program& whole, const Split& split, Schedule schedule,
                int mesh_dim, const std::vector<StageGraph>& stages,
                std::vector<Plan> plans);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_JOIN_STAGES_H_
