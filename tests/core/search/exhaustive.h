// Tries every plan in the search space that docs/internals/search.md states. It
// shares no code with the search, only the way to tally a finished plan.
#ifndef SHARDPLAN_TESTS_CORE_SEARCH_EXHAUSTIVE_H_
#define SHARDPLAN_TESTS_CORE_SEARCH_EXHAUSTIVE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/plan/context.h"
#include "tests/core/support/model.h"

namespace shardplan {

struct Optima {
  struct Point {
    int64_t peak_bytes;
    double seconds;
  };
  // Each peak at which a quicker plan becomes possible, by ascending peak.
  // Empty if the pins cannot be met.
  std::vector<Point> frontier;
  // With no budget, also over the strategies that the space leaves out because
  // they cannot be quicker.
  double least_seconds;
};

// Returns nothing if there are more than about `most_plans`.
std::optional<Optima> SearchExhaustively(const Model& model, double most_plans);
// For a stage, the seconds are its amortized time over the schedule's length.
std::optional<Optima> SearchExhaustively(const PlanContext& context,
                                         double most_plans);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SEARCH_EXHAUSTIVE_H_
