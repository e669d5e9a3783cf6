// A plan in numbers: where each tensor lies, and where each read wants it.
#ifndef SHARDPLAN_CORE_PLAN_LABELING_H_
#define SHARDPLAN_CORE_PLAN_LABELING_H_

#include <vector>

#include "core/plan/context.h"
#include "core/plan/placements.h"
#include "core/program/timeline.h"

namespace shardplan {

struct Labeling {
  std::vector<int> produced;      // Labels, by tensor.
  std::vector<int> read;          // Labels, by read.
  std::vector<CopyReuse> reuses;  // By tensor.
  std::vector<bool> replayed;     // By forward node.
  std::vector<double> scratch;    // Bytes, by node.

  // Whether the plan runs the node.
  bool Runs(const Node& node) const {
    return node.role != Role::kReplay || replayed[node.backward_of];
  }
  // Whether the tensor is resharded only once in a step.
  bool Once(const Program& program, int tensor) const {
    return reuses[tensor] == CopyReuse::kAcrossMicrobatches ||
           program.tensors[tensor].is_accumulator();
  }
};

Labeling Label(const PlanContext& context, const Decisions& decisions,
               Placements& placements);

// Of the replays that are chosen or that must run, keeps those that something
// needs and that make a difference.
void SettleReplays(const Program& program, const Timeline& timeline,
                   Labeling& labeling);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_LABELING_H_
