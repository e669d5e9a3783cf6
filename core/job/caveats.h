// What to doubt in one job's answer, beyond the error that every job is told.
#ifndef SHARDPLAN_CORE_JOB_CAVEATS_H_
#define SHARDPLAN_CORE_JOB_CAVEATS_H_

#include <string>
#include <vector>

#include "core/job/plan_job.h"

namespace shardplan {

// A sentence if the batch looks like a count of tokens, and otherwise empty.
// The sequence length is positive.
std::string BatchHint(const JobQuery& query);

// Sentences, of which a usual job gets none. `first` has its config.
std::vector<std::string> Caveats(const JobQuery& query, const Job& job,
                                 const Candidate& first);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CAVEATS_H_
