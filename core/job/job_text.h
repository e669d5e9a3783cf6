// What an answer about a job says in words.
#ifndef SHARDPLAN_CORE_JOB_JOB_TEXT_H_
#define SHARDPLAN_CORE_JOB_JOB_TEXT_H_

#include <string>
#include <vector>

#include "core/job/job.h"

namespace shardplan {

// As in "data 8, tensor 4, pipeline 2, micro_batch 1, zero 1".
std::string LayoutText(const Layout& layout);

// A sentence for each kind of parallelism that the layout has.
std::vector<std::string> DescribeLayout(const Job& job, const Layout& layout);

// Sentences on what every price of the job assumes or leaves out.
std::vector<std::string> Assumptions(const Job& job);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_JOB_TEXT_H_
