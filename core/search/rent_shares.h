#ifndef SHARDPLAN_CORE_SEARCH_RENT_SHARES_H_
#define SHARDPLAN_CORE_SEARCH_RENT_SHARES_H_

#include <map>

#include "absl/types/span.h"
#include "core/program/timeline.h"
#include "core/solver/problem.h"

namespace shardplan {

// Divides the rent of a tensor's copies among the terms that share its cost.
//
// A term sees only its own readers, so it charges for a copy only from the
// first of their reads to the last. With equal shares, most of the rent would
// go unpaid near the ends of the copy's life. So each moment's rent is divided
// among just those terms that can charge for it.
//
// For example, of two terms one holds a copy over moments 0 to 9, and the other
// over 4 and 5. Each pays half at 4 and 5, and the first pays all at the rest.
class RentShares {
 public:
  // Each of the `terms` terms can charge only during some of the `holds`.
  RentShares(int terms, absl::Span<const Moments> holds);

  // What a term pays per byte beyond an equal share, within one of its holds.
  double Extra(const solver::Multipliers& multipliers, Moments held) const;

 private:
  // From each of these moments until the next. The last is 0.
  std::map<int, double> extra_shares_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_RENT_SHARES_H_
