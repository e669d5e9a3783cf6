// Chooses how many layers each stage of a layout has.
#ifndef SHARDPLAN_CORE_JOB_STAGE_LAYERS_H_
#define SHARDPLAN_CORE_JOB_STAGE_LAYERS_H_

#include <vector>

#include "core/job/estimate.h"
#include "core/job/score.h"

namespace shardplan {

struct ScoredSplit {
  std::vector<int> stage_layers;
  Score score;
  // The most that ImproveSplit is taken to save, as a share of the time or of
  // the memory. 0: the split is final.
  double gain = 0;
};

struct SplitProblem {
  Estimator& estimator;
  double budget_bytes;
};

Score ScoreSplit(const SplitProblem& problem,
                 const std::vector<int>& stage_layers);

// The best of all splits if they are few. Otherwise a good one, by moving
// layers from the slowest or fullest stage.
ScoredSplit FindStageLayers(const SplitProblem& problem);

// Tries many more moves. The result is final, and no worse.
ScoredSplit ImproveSplit(const SplitProblem& problem,
                         const std::vector<int>& stage_layers);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_STAGE_LAYERS_H_
