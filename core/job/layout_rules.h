// Which layouts a job can have at all, whatever its trainer.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_RULES_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_RULES_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "core/job/job.h"

namespace shardplan {

// Applies each rule whose fields are set. Errors are about those fields.
absl::Status CheckLayout(const Job& job, const PartialLayout& layout);

// With every field set.
PartialLayout Fixed(const Layout& layout);

// Whether every field that makes a difference is set, or follows from others.
bool LeavesNothingOpen(const Job& job, const PartialLayout& layout);

// Each field that is not set has its plainest value, as job.proto says of a
// measurement. Errors are CheckLayout's.
absl::StatusOr<Layout> PlainestLayout(const Job& job,
                                      const PartialLayout& given);

// Counts that differ by at most one. The last stage has the head and the early
// ones hold the most microbatches, so those have fewer.
std::vector<int> EvenStageLayers(int layers, int chunks);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_RULES_H_
