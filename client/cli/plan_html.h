// The HTML report on a plan.
#ifndef SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_
#define SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_

#include <string>

#include "shardplan/v1/graph.pb.h"

namespace shardplan::cli {

// The Python package's template, with the same data as that package puts in.
std::string FormatPlanHtml(const v1::PlanGraphRequest& request,
                           const v1::PlanGraphResponse& plan);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PLAN_HTML_H_
