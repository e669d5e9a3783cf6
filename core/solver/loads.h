// What the variables' own loads rule out, whatever the terms add.
#ifndef SHARDPLAN_CORE_SOLVER_LOADS_H_
#define SHARDPLAN_CORE_SOLVER_LOADS_H_

#include "core/solver/problem.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

// Drops values that would exceed `limit` even if all other variables were as
// light as they can be. Multipliers cannot see that, since they let a heavy
// choice be mixed with a light one. Returns false if no choice stays within the
// limit.
bool DropOverloads(const Relaxation& relaxation, double limit,
                   Domains& domains);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_LOADS_H_
