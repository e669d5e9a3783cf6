// Where to divide a region of the search in two.
#ifndef SHARDPLAN_CORE_SOLVER_BRANCHING_H_
#define SHARDPLAN_CORE_SOLVER_BRANCHING_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

// Shares one variable's values between two halves, so that if possible neither
// holds all of `mixture`. Some variable has more than one value left.
std::pair<Domains, Domains> SplitDomains(const Relaxation& relaxation,
                                         const Domains& domains,
                                         const std::vector<SamplePtr>& mixture);

// Shows `visit` every choice within `domains`, unless there are more than
// `most`. Returns whether it did.
bool VisitIfFew(const Relaxation& relaxation, const Domains& domains,
                int64_t most, absl::FunctionRef<void(const Values&)> visit);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_BRANCHING_H_
