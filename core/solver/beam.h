// Finds a cheap choice at a relaxation's multipliers.
#ifndef SHARDPLAN_CORE_SOLVER_BEAM_H_
#define SHARDPLAN_CORE_SOLVER_BEAM_H_

#include "core/solver/effort.h"
#include "core/solver/problem.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

// Both figures are relative to the relaxation's bound.
struct BeamResult {
  Values values;
  double excess = 0;        // What `values` cost.
  double least_excess = 0;  // No choice within the domains costs less.
};

// Chooses the variables in order, right after a sweep with a finite bound. Of
// partial choices that look alike to the remaining terms it keeps the cheapest,
// and of those the `width` with the least bounds. So it is exact dynamic
// programming, as long as none that it drops could have won. Differences that
// rounding would hide in `cost_scale` are ties.
//
// It never drops a partial choice that follows one of the `guides`, of which
// there are at most 32. So the result is no worse than any of them that lies
// within the domains, and takes the better part wherever two choices meet.
BeamResult BeamSearch(const Relaxation& relaxation, int width,
                      double cost_scale, Effort& effort,
                      absl::Span<const Values* const> guides = {});

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_BEAM_H_
