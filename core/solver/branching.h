// Where to divide a region of the search in two.
#ifndef SHARDPLAN_CORE_SOLVER_BRANCHING_H_
#define SHARDPLAN_CORE_SOLVER_BRANCHING_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

struct Split {
  int variable;
  Domains first;
  Domains second;
};

// Shares one variable's values between two halves, so that if possible neither
// holds all of `mixture`. Some variable has more than one value left.
//
// *Hubs*, which share terms with much of the problem, come first. While a hub
// has several values, the relaxation lets each of those terms pair them up with
// its other variables in another way, and no other split raises the bound.
Split SplitDomains(const Relaxation& relaxation, const Domains& domains,
                   const std::vector<SamplePtr>& mixture);

// Shows `visit` every choice within `domains`, unless there are more than
// `most`. Returns whether it did.
bool VisitIfFew(const Relaxation& relaxation, const Domains& domains,
                int64_t most, absl::FunctionRef<void(const Values&)> visit);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_BRANCHING_H_
