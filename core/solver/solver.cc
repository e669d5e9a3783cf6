#include "core/solver/solver.h"

#include <algorithm>

#include "core/solver/branch_and_bound.h"
#include "core/solver/effort.h"

namespace shardplan::solver {
namespace {

// How close to the least peak is enough, once it is known that none fits.
constexpr double kPeakGap = 0.002;

// Searches for the least peak, until a choice fits. Its course does not depend
// on the limit, so with the peak that it reached as the limit, it gets there.
SamplePtr FindLeastPeak(Problem& problem, const Options& options,
                        Effort& effort) {
  // One unit of usage outweighs the cost, which only breaks ties.
  const double penalty = problem.most_cost > 0 ? 4 * problem.most_cost : 1;
  BranchAndBound search(problem, {.limit = 0, .penalty = penalty},
                        std::min(options.relative_gap, kPeakGap),
                        options.work_limit, effort);
  while (true) {
    search.Iterate();
    const SamplePtr& best = search.incumbent().best();
    const double least = search.lower_bound() / penalty;
    const bool settled = !options.wants_least_peak || search.within_gap() ||
                         least > best->peak - 0.5;
    if (best->peak <= problem.usage_limit || search.exhausted() ||
        (settled && least > problem.usage_limit + 0.5)) {
      return best;
    }
  }
}

}  // namespace

absl::StatusOr<Result> Solve(Problem& problem, const Options& options) {
  Effort effort(options.stop);
  BranchAndBound search(problem, {.limit = problem.usage_limit},
                        options.relative_gap, options.work_limit, effort);
  search.Iterate();
  SamplePtr best = search.incumbent().best();
  if (!best || best->peak > problem.usage_limit) {
    best = FindLeastPeak(problem, options, effort);
    search.RestartFrom(best->values);
  }
  const bool may_fit = best->peak <= problem.usage_limit;
  if (may_fit) {
    while (!search.within_gap() && !search.exhausted()) search.Iterate();
    best = search.incumbent().best();
  }
  if (effort.stopped()) return effort.status();
  return Result{.values = best->values,
                .cost = best->outcome.cost,
                .peak_usage = best->peak,
                .fits = may_fit && best->outcome.cost != kForbidden,
                .lower_bound = search.lower_bound(),
                .work = effort.spent()};
}

}  // namespace shardplan::solver
