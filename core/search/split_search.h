// Finds where to cut a pipeline's chunks, and a bound over all such splits.
//
// A step's time rises with each stage's, so the split with the least time at
// the stages' bounds gives a bound itself. Each stage that a split could have
// starts with a rough bound, from its kernels alone. Dynamic programming finds
// the best split at the bounds so far, and the stages of that split then get
// better ones: first from a search without the budget, which equal stages
// share, and then from one with it. That ends when a split whose bounds are all
// final is near enough to the best.
#ifndef SHARDPLAN_CORE_SEARCH_SPLIT_SEARCH_H_
#define SHARDPLAN_CORE_SEARCH_SPLIT_SEARCH_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/program/stage_graph.h"
#include "core/search/stage_planner.h"

namespace shardplan {

// By segment: a time that no plan's kernels beat, for one microbatch.
std::vector<double> LeastKernelSeconds(const PlanContext& whole);

// The split whose boundaries are nearest to equal shares of `seconds`.
Split BalancedSplit(const std::vector<double>& seconds, int chunks);

struct FoundSplit {
  Split split;
  double lower_bound_seconds;
  // On its stages' amortized times. Empty if no split was found that fits.
  std::vector<double> stage_bounds;
};

// Considers the splits that differ from `start` only in the boundaries among
// each stage's last chunks, by at most `reach` segments each. If none is found
// that fits, it returns `start`.
absl::StatusOr<FoundSplit> FindSplit(const PlanContext& whole,
                                     const StageCutter& cutter,
                                     StagePlanner& planner,
                                     const Schedule& schedule,
                                     const Split& start, int reach,
                                     double relative_gap);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_SPLIT_SEARCH_H_
