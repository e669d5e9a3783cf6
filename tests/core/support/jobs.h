// Small jobs, and every layout of one.
#ifndef SHARDPLAN_TESTS_CORE_SUPPORT_JOBS_H_
#define SHARDPLAN_TESTS_CORE_SUPPORT_JOBS_H_

#include <string>
#include <vector>

#include "core/job/plan_job.h"

namespace shardplan {

// A model of that type with 3 layers and 4 heads, on 4 devices in 2 nodes. Its
// kernels are large enough for their size to matter, and not only their number.
JobQuery SmallJob(const std::string& model_type,
                  const std::string& trainer = "megatron");

// All that pass CheckLayout and agree with `fixed`, with all their splits.
std::vector<Layout> EveryLayout(const Job& job,
                                const PartialLayout& fixed = {});

// Whether `layout` has each value that `fixed` sets.
bool Agrees(const Layout& layout, const PartialLayout& fixed);

// With its stage_layers.
std::string FullText(const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SUPPORT_JOBS_H_
