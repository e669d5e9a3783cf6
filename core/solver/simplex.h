// Small dense linear programs.
#ifndef SHARDPLAN_CORE_SOLVER_SIMPLEX_H_
#define SHARDPLAN_CORE_SOLVER_SIMPLEX_H_

#include <vector>

#include "core/solver/effort.h"

namespace shardplan::solver {

// coefficients . x <= limit, where `limit` is not negative.
struct Constraint {
  std::vector<double> coefficients;
  double limit;
};

struct LinearOptimum {
  std::vector<double> x;
  std::vector<double> duals;  // By constraint.
};

// Maximizes x[0] over x >= 0. There is a constraint, they bound x[0], and their
// numbers are scaled to about 1.
LinearOptimum MaximizeFirst(std::vector<Constraint> constraints,
                            Effort& effort);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_SIMPLEX_H_
