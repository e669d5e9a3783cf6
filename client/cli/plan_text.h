// A plan of a graph, summed up for people.
#ifndef SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_

#include <cstdint>
#include <string>

#include "shardplan/v1/graph.pb.h"

namespace shardplan::cli {

// What the plan was held to, or 0 for no budget. An older server does not say,
// and then it is the request's.
int64_t BudgetBytes(const v1::PlanGraphRequest& request,
                    const v1::PlanGraphResponse& plan);

// Step time, memory and gap; traffic by collective and mesh dims; and where the
// inputs and parameters lie, with those that are alike folded into one row.
// A pipeline gets a table of its stages, and the details of the busiest.
std::string FormatPlan(const v1::PlanGraphRequest& request,
                       const v1::PlanGraphResponse& plan);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PLAN_TEXT_H_
