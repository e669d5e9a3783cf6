// Where to divide a region of the search in two.
#ifndef SHARDPLAN_CORE_SOLVER_SPLIT_H_
#define SHARDPLAN_CORE_SOLVER_SPLIT_H_

#include <optional>
#include <utility>
#include <vector>

#include "core/solver/market.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

// Shares one variable's values between two halves, so that if possible neither
// holds all of `mixture`. Returns nothing if no variable has a choice left.
std::optional<std::pair<Domains, Domains>> SplitDomains(
    const Relaxation& relaxation, const Domains& domains,
    const std::vector<SamplePtr>& mixture);

// Each variable's first value within `domains`, or else 0.
Values FirstValues(const Relaxation& relaxation, const Domains& domains);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_SPLIT_H_
