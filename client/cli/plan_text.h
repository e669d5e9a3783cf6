// A plan of a graph, summed up for people.
#ifndef SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_

#include <string>

#include "shardplan/v1/graph.pb.h"

namespace shardplan::cli {

// Step time, memory and gap; traffic by collective and mesh dims; and where the
// inputs and parameters lie, with those that are alike folded into one row.
std::string FormatPlan(const v1::PlanGraphRequest& request,
                       const v1::PlanGraphResponse& plan);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_
