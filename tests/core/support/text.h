// Programs and plans as text, for golden files and for failures to show.
#ifndef SHARDPLAN_TESTS_CORE_SUPPORT_TEXT_H_
#define SHARDPLAN_TESTS_CORE_SUPPORT_TEXT_H_

#include <string>

#include "core/placement/text.h"
#include "core/plan/plan.h"
#include "core/program/program.h"

namespace shardplan {

// A line for each input, node and output, with types, roles and moments.
std::string FormatProgram(const Program& program);

// The same lines with placements, each after the reshards that it needs. Then
// come the plan's totals.
std::string FormatPlan(const Plan& plan, const PlacementText& text);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SUPPORT_TEXT_H_
