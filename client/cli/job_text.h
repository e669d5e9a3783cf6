// The layouts for a job, summed up for people.
#ifndef SHARDPLAN_CLIENT_CLI_JOB_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_JOB_TEXT_H_

#include <string>

#include "shardplan/v1/job.pb.h"

namespace shardplan::cli {

// The question, a table of the candidates, and the details of the one at the
// index `shown`.
std::string FormatJob(const v1::PlanJobRequest& request,
                      const v1::PlanJobResponse& answer, int shown);

// Whole lines, as the trainer takes them.
std::string FormatConfig(const v1::PlanJobResponse::Candidate& candidate);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_JOB_TEXT_H_
