// What the summaries of plans and of jobs have in common.
#ifndef SHARDPLAN_CLIENT_CLI_SUMMARY_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_SUMMARY_TEXT_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "shardplan/v1/summary.pb.h"

namespace shardplan::cli {

// Each kind that takes any time, by name.
std::vector<std::pair<const char*, v1::Cost>> TimeByKind(
    const v1::PlanSummary::Time& time);

// Every kind, by name.
std::vector<std::pair<const char*, int64_t>> MemoryByKind(
    const v1::PlanSummary::Memory& memory);

// A blank line, the title and the body, or nothing if the body is empty.
std::string Section(absl::string_view title, absl::string_view body);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_SUMMARY_TEXT_H_
