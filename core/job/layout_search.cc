#include "core/job/layout_search.h"

#include "core/base/status_macros.h"
#include "core/job/layout_rules.h"

namespace shardplan {

absl::StatusOr<std::vector<Candidate>> SearchLayouts(const Job& job,
                                                     const PartialLayout& fixed,
                                                     int,
                                                     const RuleRegistry& rules,
                                                     const Stop& stop) {
  ASSIGN_OR_RETURN(const Layout layout, PlainestLayout(job, fixed));
  ASSIGN_OR_RETURN(Candidate candidate, PriceLayout(job, layout, rules, stop));
  return std::vector<Candidate>{std::move(candidate)};
}

}  // namespace shardplan
