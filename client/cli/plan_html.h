// The HTML reports on a plan and on a job.
#ifndef SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_
#define SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_

#include <string>

#include "shardplan/v1/graph.pb.h"
#include "shardplan/v1/job.pb.h"

namespace shardplan::cli {

// Both are the Python package's template, with the data that it puts in.
std::string FormatPlanHtml(const v1::PlanGraphRequest& request,
                           const v1::PlanGraphResponse& plan);
std::string FormatJobHtml(v1::PlanJobRequest request, v1::PlanJobResponse job);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_
